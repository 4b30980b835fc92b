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
        Image.new("L", (8 + number, 8), number).save(Path("masks", name).with_suffix(".png"))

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
        ("image,caption\n001.jpg,a dog", "pass --field image --field caption"),
        ("file;label\n001.jpg;a", "has no column 'image', only ['file', 'label']"),
        ("image,label,Label\n001.jpg,a,b", "two columns named 'label'"),
        ("", "has no column 'image'"),
    ],
)
def test_a_bad_table_gets_one_line_with_the_cause(write, text, message):
    assert message in write(save_table(text), fails=True)


@pytest.mark.parametrize("option", ["", "--label-separator |"])
def test_columns_of_true_and_false_are_flags(write, option):
    table = save_table("image,a,b\n001,TRUE,FALSE\nb.1,False,1\n")

    assert write(f"{table} --label-column a --label-column b {option}") == ""

    assert np.array(read_values(OUT, "label")).tolist() == [[1, 0], [0, 1]]


def test_columns_that_a_separator_merges_are_reported(write):
    table = save_table("image,a,b\n001,yes,no\nb.1,no,yes\n") + " --label-column a --label-column b"

    assert "must hold TRUE, FALSE or numbers" in write(table, fails=True)
    assert "'no' is in several label columns" in write(f"{table} --label-separator |")


@pytest.mark.parametrize(
    ("arguments", "text", "labels"),
    [
        ("photos/t.csv", "image,label\n001,sub\nb.1,7", [2, 1]),
        ("photos/t.csv", "image,label\n001,7", [1]),
        ("photos/t.csv", "image,label\n001,2", [2]),
        ("photos/t.csv --label-separator |", "image,label\n001,sub\nb.1,", [[0, 0, 1], [0, 0, 0]]),
        ("photos/t.csv --label-column sub --label-column 7", "image,sub,7\n001,3,4", [[0, 4, 3]]),
        ("photos", "", [2]),
    ],
)
def test_classes_are_numbered_as_in_another_split(write, arguments, text, labels):
    write(save_table("image,label\n001,7\n001,007\n001,sub"))
    save_table(text)

    write(f"{arguments} --classes {OUT}")

    assert np.array(read_values(OUT, "label")).tolist() == labels
    assert read_classes() == ["007", "7", "sub"]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ("", [1, 1, 0]),
        ("--label-separator ;", [[0, 1], [0, 1], [1, 0]]),
        ("--classes decomposed.json", [0, 0, 1]),
    ],
)
def test_a_class_may_have_composed_and_decomposed_accents(write, options, labels):
    rows = map(",".join, zip(NAMES, ["\xe9", "e\u0301", "f"], strict=True))
    Path("photos/t.csv").write_text("\n".join(["image,label", *rows]), "utf-8")
    Path("decomposed.json").write_text(json.dumps(["e\u0301", "f"]))

    assert write(f"photos/t.csv {options}") == ""

    np.testing.assert_equal(read_values(OUT, "label"), labels)


def test_masks_are_matched_by_name(write):
    write("photos --masks masks")

    assert read_bytes(OUT) == JPEGS
    masks = [(it.mode, it.getpixel((0, 0))) for it in read_values(OUT, "mask")]
    assert masks == [("L", 0), ("L", 1), ("L", 2)]

    OUT.unlink()
    Path("masks/b.1.png").write_bytes(Path("masks/b.1.png").read_bytes()[:45])
    assert "in its mask, masks/b.1.png" in write("photos --masks masks", fails=True)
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

    Path("names.json").write_text('["N/A", "car", "N/A"]')
    write("coco.json --images photos --classes names.json")
    assert read_values(OUT, "target")[0] == [notes[1] | {"category_id": 1}]


@pytest.mark.parametrize(
    ("size", "message"), [((8, 10), ""), ((10, 8), "--no-exif"), ((16, 20), "size of 16 x 20")]
)
def test_cocos_sizes_are_compared_with_the_files(write, size, message):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (10, 8)).save("photos/sub/a.jpg", exif=exif)
    image = {"id": 1, "file_name": "sub\\a.jpg", "width": size[0], "height": size[1]}
    notes = [{"image_id": 1, "bbox": [1, 2, 3, 4]}]
    Path("coco.json").write_text(json.dumps({"images": [image], "annotations": notes}))

    warnings = write("coco.json --images photos")

    assert message in warnings if message else not warnings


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


def save_tar(names):
    with tarfile.open("0.tar", "w") as archive:
        for name in names.split():
            content = JPEGS[0] if name.endswith("jpg") else name.encode()
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return "0.tar"


@pytest.mark.parametrize("option", ["", "--field image --field caption"])
def test_a_sample_that_lacks_a_member_can_be_skipped(write, option):
    shard = save_tar("README.md 0.jpg 1.jpg 1.txt 2.txt 3.jpg 3.txt LICENSE.txt")

    assert "Sample 0 of 0.tar cannot be read" in write(f"{shard} {option}", fails=True)
    assert write(f"{shard} {option} --skip-unreadable").count("left out") == 2

    assert read_values(OUT, "caption") == ["1.txt", "3.txt"]


@pytest.mark.parametrize(
    ("names", "fails", "message"),
    [
        ("cat.0.jpg cat.1.jpg dog.0.jpg dog.1.jpg", True, "up to the first dot"),
        ("cat.a.jpg cat.b.jpg", False, "up to the first dot"),
        ("cat/0.jpg dog/1.jpg", False, "unpack it and write the folder"),
        ("0.jpg 1.jpg 0.txt 1.txt", True, "tar --sort=name"),
        ("0.jpg 0.txt 1.jpg 2.jpg 2.txt 1.txt", True, "tar --sort=name"),
    ],
)
def test_a_tar_outside_the_convention_is_reported(write, names, fails, message):
    assert message in write(f"{save_tar(names)} --skip-unreadable", fails)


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
        ("0.tar 1.tar", "1 of 1.tar cannot be read: ValueError: it has no 'caption'"),
        ("shards", "as in `ffcv-bridge write shards/*.tar OUT.beton`"),
        ("photos --classes list.json", "no JSON list of class names in list.json"),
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
    Path("shards").mkdir()
    save_shard("shards/0.tar", [0])

    assert message in write(arguments, fails=True)


@pytest.mark.parametrize(("other", "is_split"), [("val", True), ("bus", False)])
def test_splits_that_are_taken_for_classes_are_reported(write, other, is_split):
    Path("photos").rename(Path("masks", other))
    Path("masks/sub").rename("masks/train")

    assert ("look like splits" in write("masks --shuffle --seed 3")) == is_split

    labels = read_values(OUT, "label")
    assert labels != sorted(labels)
