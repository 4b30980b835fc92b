"""`ffcv-bridge write`, on tables, mask folders, COCO's JSON and tar shards."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.datasets import encode, make_noise
from support.stored import list_types, read_bytes, read_values

from ffcv_bridge.cli import main

OUT = Path("out.beton")
JPEGS = [encode(make_noise(8, 8 + number)) for number in range(3)]
NAMES = "001.jpg", "b.1.JPG", "sub/é.jpeg"
TABLE = "image,label\n001.jpg,dog\nb.1.JPG,007\nsub/é.jpeg,NA\n"


@pytest.fixture
def write(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("photos/sub", "masks/sub"):
        Path(folder).mkdir(parents=True)
    for number, name in enumerate(NAMES):
        Path("photos", name).write_bytes(JPEGS[number])
        Image.new("L", (8, 8), number).save(Path("masks", name).with_suffix(".png"))

    def write(arguments, fails=False):
        """Return the warnings, or the one line of the error."""
        assert main(["write", *arguments.split(), str(OUT)]) == fails
        errors = capsys.readouterr().err
        assert not fails or (len(errors.splitlines()) == 1 and not OUT.exists())
        return errors

    return write


def read_classes():
    return json.loads(Path("out.classes.json").read_bytes())


def save_table(text):
    Path("photos/t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "photos/t.csv"


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace("image,label", ' Image , "LABEL"'),
        TABLE.replace("\n", ",,\n\n,,,\n"),
        'Labels; "final", 2024\n\n' + TABLE,
        "label;image\ndog;001\n007;b.1\nNA;sub\\é",
    ],
    ids=["plain", "mark", "semicolons", "tabs", "header", "empty rows", "title", "ids"],
)
def test_spreadsheet_variants_give_the_same_dataset(write, text):
    assert write(save_table(text)) == ""

    assert read_bytes(OUT) == JPEGS
    assert (read_values(OUT, "label"), read_classes()) == ([2, 0, 1], ["007", "NA", "dog"])


@pytest.mark.parametrize(
    ("options", "labels", "classes"),
    [
        ("--label-column cat", [10, 2], None),
        ("--label-column big_dog", [0.5, 1.0], None),
        ("--label-column CAT --label-column big_dog", [[10, 0.5], [2, 1]], ["Cat", "Big Dog"]),
        ("--label-column tags --label-separator |", [[1, 1], [0, 0]], ["a", "b"]),
    ],
)
def test_options_choose_a_tables_columns(write, options, labels, classes):
    Path("t.csv").write_text("id,Cat,Big Dog,tags,note\n001,10,0.5,b|a,t.jpg\nb.1,2,1,,7\n")
    fields = "--field image --field label --field note"

    write(f"t.csv --images photos --image-column id {fields} {options}")

    assert np.array(read_values(OUT, "label")).tolist() == labels
    assert (read_bytes(OUT), read_values(OUT, "note")) == (JPEGS[:2], ["t.jpg", "7"])
    assert read_classes() == classes if classes else not Path("out.classes.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "\ngone.jpg,cat", "Row 6 of photos/t.csv cannot be read: FileNotFoundError"),
        (TABLE + "gone,cat", "Row 5 of photos/t.csv cannot be read: FileNotFoundError: there is"),
        (TABLE + "001.jpg", "Row 5 of photos/t.csv has no 'label'"),
        (TABLE + "001.jpg,a,b", "Row 5 of photos/t.csv has more cells"),
        (TABLE + '001.jpg,"a\n001.jpg,b', "Row 5 of photos/t.csv is not valid CSV"),
        (TABLE.encode("cp1252"), "is not UTF-8"),
        ("image;label\n001.jpg;0,5", "Row 2 of photos/t.csv has '0,5'"),
        ("file;label\n001.jpg;a", "has no column 'image', only ['file', 'label']"),
        ("image,label,Label\n001.jpg,a,b", "two columns named 'label'"),
        ("", "has no column 'image'"),
    ],
)
def test_a_bad_table_gets_one_line_with_the_cause(write, text, message):
    assert message in write(save_table(text), fails=True)


def test_masks_are_matched_by_name(write):
    write("photos --masks masks")

    assert read_bytes(OUT) == JPEGS
    masks = [(it.mode, it.getpixel((0, 0))) for it in read_values(OUT, "mask")]
    assert masks == [("L", 0), ("L", 1), ("L", 2)]

    OUT.unlink()
    Path("masks/b.1.png").unlink()
    assert "there is no masks/b.1 with" in write("photos --masks masks", fails=True)


def test_coco_gives_each_image_its_annotations(write):
    notes = [{"image_id": key, "category_id": 3, "bbox": [key, 1, 2, 3.5]} for key in (9, 4, 9, 1)]
    images = [{"id": key, "file_name": name} for key, name in zip((9, 4, 5), NAMES, strict=True)]
    categories = [{"id": 3, "name": "car"}, {"id": 1, "name": "person"}]
    coco = {"images": images, "annotations": notes, "categories": categories}
    Path("coco.json").write_text(json.dumps(coco))

    assert "left out: 1, such as one of image 1" in write("coco.json --images photos")

    assert list(list_types(OUT)) == ["image", "target"]
    assert read_bytes(OUT) == [JPEGS[1], JPEGS[2], JPEGS[0]]
    assert read_values(OUT, "target") == [[notes[1]], [], [notes[0], notes[2]]]
    assert read_classes() == ["N/A", "person", "N/A", "car"]

    write("coco.json --images photos --field image --field image_id")
    assert read_values(OUT, "image_id") == [4, 5, 9]


def save_shard(name, numbers, without=None):
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for number in numbers:
            members = {"txt": b"photos/001.jpg", "cls": b"%d\n" % number, "JPG": JPEGS[number]}
            members |= {"json": b'{"a": %d}' % number, "seg.jpg": JPEGS[0]}
            for extension in members.keys() - {without}:
                info = tarfile.TarInfo(f"../v1.0/{number}.{extension}")
                info.size = len(members[extension])
                archive.addfile(info, io.BytesIO(members[extension]))


def test_shards_are_read_without_unpacking(write):
    save_shard("0.tar", [0, 1])
    save_shard("1.tar.gz", [2])

    assert write("0.tar 1.tar.gz") == ""

    assert (read_bytes(OUT), read_bytes(OUT, "seg")) == (JPEGS, JPEGS[:1] * 3)
    assert read_values(OUT, "label") == [0, 1, 2]
    assert read_values(OUT, "caption") == ["photos/001.jpg"] * 3
    assert read_values(OUT, "json")[2] == {"a": 2}
    assert not Path("../v1.0").exists()


@pytest.mark.parametrize("cut", [0, 100, 513])
def test_a_truncated_shard_is_reported(write, cut):
    save_shard("0.tar", [0, 1])
    with tarfile.open("0.tar") as archive:
        second_sample = archive.getmembers()[5].offset
    Path("0.tar").write_bytes(Path("0.tar").read_bytes()[: second_sample + cut])

    assert "0.tar is not a complete tar file" in write("0.tar", fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("0.tar 1.tar", "Sample ../v1.0/1 of 1.tar has the fields"),
        ("0.tar --field nothing", "has no 'nothing', only"),
        ("0.tar photos", "Only .tar shards can be combined"),
        ("list.json", "not in COCO's format"),
        ("list.json --max-side 5", "--max-side is not for COCO annotations"),
        ("photos --label-column a", "--label-column is not for class folders"),
        (". --masks masks", "would be taken for images"),
        ("photos/001.jpg", "Pass a folder, or a .csv"),
        ("nothing.csv", "There is no file or folder nothing.csv"),
    ],
)
def test_a_bad_source_gets_one_line_with_the_cause(write, arguments, message):
    save_shard("0.tar", [0])
    save_shard("1.tar", [1], without="txt")
    Path("list.json").write_text("[]")

    assert message in write(arguments, fails=True)


@pytest.mark.parametrize(("other", "is_split"), [("val", True), ("bus", False)])
def test_splits_that_are_taken_for_classes_are_reported(write, other, is_split):
    Path("photos").rename(Path("masks", other))
    Path("masks/sub").rename("masks/train")

    assert ("look like splits" in write("masks --shuffle --seed 3")) == is_split

    labels = read_values(OUT, "label")
    assert labels != sorted(labels)
