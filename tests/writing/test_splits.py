"""The splits of a dataset number their classes alike, although one lacks a class."""

from pathlib import Path

import numpy as np
import pytest
from support.datasets import encode, make_noise
from support.stored import read_values
from torchvision.datasets import ImageFolder

from ffcv_bridge import DataError, Dataset, write
from ffcv_bridge.cli import main

JPEG = encode(make_noise(8, 8))


@pytest.fixture(autouse=True)
def work_in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_folder(root, classes):
    for name in classes:
        Path(root, name).mkdir(parents=True)
        Path(root, name, "0.jpg").write_bytes(JPEG)
    return root


def make_records(classes):
    return [(JPEG, name) for name in classes]


@pytest.mark.parametrize("open_folder", [str, ImageFolder])
@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("train", "val"),
        ("seg_train", "seg_test"),
        ("Train/images", "Valid/images"),
        ("train", "test1"),
    ],
)
def test_a_folder_takes_the_numbers_of_the_training_folder(open_folder, train, other):
    make_folder(train, "abcd")

    with pytest.warns(UserWarning, match=f"numbered as in .*{train}"):
        written = write(open_folder(make_folder(other, "acz")), "out.beton")

    assert (read_values("out.beton", "label"), written.classes) == ([0, 2, 4], list("abcdz"))


@pytest.mark.parametrize("order", [("train", "val"), ("val", "train")])
def test_records_take_the_numbers_of_the_split_written_before(order):
    labels = {"train": "abc", "val": "ac"}
    write(make_records(labels[order[0]]), f"{order[0]}_500.beton")

    with pytest.warns(UserWarning, match=f"numbered as in .*{order[0]}_500.beton"):
        write(make_records(labels[order[1]]), f"{order[1]}_500.beton")

    assert read_values("val_500.beton", "label") == read_values("train_500.beton", "label")[::2]


def test_the_written_training_split_counts_for_more_than_its_folder():
    write(make_folder("train", "abc"), "train.beton", classes=list("cba"))

    with pytest.warns(UserWarning, match=r"train\.beton"):
        write(make_folder("val", "ac"), "val.beton")

    assert read_values("val.beton", "label") == [2, 0]


def test_a_training_folder_is_refused_beside_a_split_that_disagrees():
    write(make_folder("x", "ac"), "val.beton")

    with pytest.raises(ValueError, match=r"val\.beton numbers its classes differently.*Delete it"):
        write(make_folder("y", "abc"), "train.beton")

    Path("val.beton").unlink()
    write("y", "train.beton")
    with pytest.warns(UserWarning, match="numbered as in"):
        write("x", "val.beton")
    assert read_values("val.beton", "label") == [0, 2]


@pytest.mark.parametrize("text", ['{"a": 0}', "[0, 1]", "["])
def test_a_file_of_classes_must_hold_a_list_of_names(text):
    write(make_records("ab"), "train.beton")
    Path("train.classes.json").write_text(text)

    with pytest.raises(DataError, match=r"train\.classes\.json is not a JSON list of names"):
        write(make_records("a"), "val.beton")
    with pytest.raises(DataError, match="is not a JSON list of names"):
        _ = Dataset("train.beton").classes


@pytest.mark.filterwarnings("error")
def test_other_data_keeps_its_own_numbers():
    write(make_folder("train", "abc"), "train.beton")
    mapped = ImageFolder(make_folder("val", "ac"), target_transform=[0, 2].__getitem__)

    assert write(make_folder("test", "xy"), "test.beton").classes == ["x", "y"]
    assert write(make_folder("subset", "ac"), "subset.beton").classes == ["a", "c"]
    assert write("val", "val.beton", classes=["a", "c"]).classes == ["a", "c"]
    write(mapped, "val.beton")
    assert read_values("val.beton", "label") == [0, 2]


@pytest.mark.parametrize(
    ("train", "val", "option", "labels"),
    [
        ("a b c", "c a", "", [2, 0]),
        ("3 5 x y", "5 3", "", [1, 0]),
        ("a|b c", "c a", "--label-separator |", [[0, 0, 1], [1, 0, 0]]),
        ("0|3 1", "1", "--label-separator |", [[0, 1, 0, 0]]),
    ],
)
def test_the_command_numbers_a_table_as_the_training_table(capsys, train, val, option, labels):
    Path("0.jpg").write_bytes(JPEG)
    for name, cells in {"train": train, "val": val}.items():
        rows = (f"0.jpg,{cell}\n" for cell in cells.split())
        Path(f"{name}.csv").write_text("image,label\n" + "".join(rows))

    assert main(f"write val.csv out.beton {option}".split()) == 0

    assert "train.csv" in capsys.readouterr().err
    np.testing.assert_equal(read_values("out.beton", "label"), labels)
