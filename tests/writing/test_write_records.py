"""`write`, on records with any fields."""

import json
import os
from pathlib import Path

import ffcv
import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import encode, make_noise
from support.stored import list_types, read_bytes, read_values

from ffcv_bridge import DataError, write
from ffcv_bridge.writing.indexing import write_index

PIXELS = make_noise(9, 14)
JPEG = encode(PIXELS)
MASK = Image.fromarray(PIXELS[..., 0])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jpg").write_bytes(JPEG)
    MASK.save("a.png")
    return Path("out.beton")


def make_record(number):
    return {
        "image": [JPEG, "a.jpg", Path("a.jpg")][number % 3],
        "mask": ["a.png", MASK, JPEG][number % 3],
        "label": ["zebra", "Émeu", "007"][number % 3],
        "count": np.int16(number),
        "score": number and number / 4,
        "caption": f"Zoë's {number}.\0",
        "target": {"boxes": [[0, 1.5, 2, 3]] * number, "crowd": np.bool_(number), "id": None},
        "sixteen_letters_": torch.full((2, 3), number / 2).T,
        "instances": np.ones((number % 4, 40, 50), bool),
        "blob": bytes(range(number)),
    }


@pytest.fixture
def everything(path):
    write(map(make_record, range(6)), path, fields=list(make_record(0)))
    return path


def test_every_kind_of_value_comes_back(everything):
    records = [make_record(number) for number in range(6)]

    assert list(list_types(everything).values()) == [
        *("RGBImage", "Bytes", "Int", "Int", "Float", "JSON", "JSON", "NDArray", "Bytes", "Bytes")
    ]
    assert read_bytes(everything, "image") == [JPEG] * 6
    assert read_bytes(everything, "mask")[2:4] == [JPEG, Path("a.png").read_bytes()]
    assert read_values(everything, "mask")[1].tobytes() == MASK.tobytes()
    assert read_values(everything, "label") == [1, 2, 0] * 2
    assert json.loads(Path("out.classes.json").read_bytes()) == ["007", "zebra", "Émeu"]
    assert read_bytes(everything, "blob") == [it["blob"] for it in records]
    for name in ("count", "score", "caption", "target"):
        assert read_values(everything, name) == [it[name] for it in records]
    for name in ("sixteen_letters_", "instances"):
        for value, record in zip(read_values(everything, name), records, strict=True):
            np.testing.assert_array_equal(value, np.asarray(record[name]), strict=True)
    assert len(read_bytes(everything, "instances")[3]) < 400


def test_the_index_is_the_one_that_the_index_command_makes(everything):
    written = Path("out.beton.index").read_bytes()

    assert write_index(everything).path.read_bytes() == written


@pytest.mark.slow
def test_stock_ffcv_reads_every_field(everything):
    (batch,) = ffcv.Loader(str(everything), 6, 1)

    values = dict(zip(make_record(0), batch, strict=True))
    assert values["image"].shape == (6, *PIXELS.shape)
    assert values["score"].flatten().tolist() == [number / 4 for number in range(6)]
    assert ffcv.fields.JSONField.unpack(values["target"])[5] == make_record(5)["target"]
    assert values["sixteen_letters_"][3].tolist() == [[1.5, 1.5]] * 3
    assert values["blob"][5].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "LAB", "I", "I;16", "I;16B", "F"]
)
def test_other_images_keep_their_mode_and_values(path, mode):
    image = Image.frombytes(mode, (8, 5), bytes(range(256)))
    if mode == "P":
        image.putpalette([0, 0, 0, 255, 0, 0])  # Shorter than its indices need.

    write([(JPEG, image)], path)

    (stored,) = read_values(path, "mask")
    assert (stored.mode, stored.tobytes()) == (mode, image.tobytes())


@pytest.mark.parametrize(
    ("record", "options", "types"),
    [
        ((JPEG, "cat"), {}, {"label": "Int"}),
        ((JPEG, "a.png"), {}, {"mask": "Bytes"}),
        ((JPEG, PIXELS[..., 0]), {}, {"mask": "NDArray"}),
        ((JPEG, np.ones(3)), {}, {"label": "NDArray"}),
        ((JPEG, [{"id": 1}]), {}, {"target": "JSON"}),
        ((JPEG, "a.png", True), {"fields": ["image", "a", "b"]}, {"a": "Bytes", "b": "JSON"}),
        ({"file": "a.jpg", "image": "a.jpg"}, {}, {"file": "JSON"}),
        ({"image": JPEG, "label": 1, "a": 0.5}, {"fields": ["image", "a"]}, {"a": "Float"}),
    ],
)
def test_fields_are_named_and_typed_by_the_first_record(path, record, options, types):
    write([record], path, **options)

    assert list(list_types(path).items()) == [("image", "RGBImage"), *types.items()]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"image": JPEG, "label": 1, "id": 2}, {}, r"pass fields=\['image', 'label', 'id'\]"),
        ({"image": JPEG, "depth": "b.png"}, {}, "stored as text, as there is no file b.png"),
        ((JPEG, MASK), {"max_side": 4}, "masks and boxes may not fit"),
    ],
)
def test_a_possible_loss_is_reported_once(path, record, options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        write([record] * 3, path, **options)

    assert (len(caught), len(list_types(path))) == (1, 2)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([(JPEG, "cat"), (JPEG, 1)], "Sample 1 has the label 1. Make it a class name"),
        ([(JPEG, 1), (JPEG, MASK)], r"Sample 1 has the fields \['image', 'mask'\], but the first"),
        ([{"a": 1}, {"a": None}], "Sample 1 has the a None. Make it a number"),
        ([(JPEG, {"boxes": torch.ones(2, 4)})], "a field of its own"),
        ([{"seventeen_letters": 1}], "cannot name a field"),
        ([{}], "distinct names"),
    ],
)
def test_a_record_that_does_not_fit_is_named_and_never_skipped(path, records, message):
    with pytest.raises(ValueError, match=message):
        write(iter(records), path, on_error="skip")

    assert sorted(os.listdir()) == ["a.jpg", "a.png"]


def test_unreadable_records_decide_nothing(path):
    records = [None, (b"", "cat"), (JPEG, "gone.png"), (JPEG, "a.png"), (JPEG, JPEG[:-99])]

    with pytest.raises(DataError, match=r"Sample 0 cannot be read.*gone\.png"):
        write(records[2:], path)
    with pytest.warns(UserWarning, match="left out"):
        written = write(iter(records), path, on_error="skip")

    assert (written.samples, written.skipped, written.classes) == (1, 4, None)
    assert read_bytes(path, "mask") == [Path("a.png").read_bytes()]


def test_a_stream_may_have_more_metadata_than_the_room_left_for_it(path):
    numbers = {f"n{it}": it for it in range(7700)}  # Their descriptors nearly fill the first page.
    rows = np.arange(8 << 19, dtype=np.int32).reshape(8, -1)  # These fill more than the next.

    write(({"row": row, **numbers} for row in rows), path)

    assert ffcv.reader.Reader(str(path)).alloc_table["ptr"].argmin() > 0
    np.testing.assert_array_equal(read_values(path, "row"), rows)
    assert read_values(path, "n7699") == [7699] * 8


def test_the_seed_decides_the_shuffled_order(path):
    def shuffle(seed):
        write(({"a": it, "b": str(it)} for it in range(50)), path, shuffle=True, seed=seed)
        order = read_values(path, "a")
        assert read_values(path, "b") == list(map(str, order))
        return order

    assert shuffle(1) == shuffle(1) != shuffle(2) != sorted(shuffle(2)) == list(range(50))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_hugging_face_datasets_keep_their_files_and_classes(path, is_streamed):
    import datasets

    features = {"image": datasets.Image(), "labels": datasets.ClassLabel(names=["z", "a"])}
    features |= {"file": datasets.Value("string"), "depth": datasets.Image()}
    columns = {"image": [{"bytes": JPEG, "path": None}, {"bytes": None, "path": "a.jpg"}]}
    columns |= {"labels": [1, 0], "file": ["a.png"] * 2, "depth": ["a.png"] * 2}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))

    written = write(dataset.to_iterable_dataset() if is_streamed else dataset, path)

    assert (read_bytes(path, "image"), written.classes) == ([JPEG] * 2, ["z", "a"])
    assert read_bytes(path, "depth") == [Path("a.png").read_bytes()] * 2
    assert (read_values(path, "labels"), read_values(path, "file")) == ([1, 0], ["a.png"] * 2)
