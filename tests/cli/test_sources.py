"""`ffcv-bridge write`, on folders of classes, of masks and with metadata."""

import json
import os
from pathlib import Path

import pytest
from PIL import Image
from source_files import JPEGS, OUT, read_classes, save_shard
from support.stored import list_types, read_bytes, read_values

import ffcv_bridge
from ffcv_bridge import Dataset


def test_masks_are_matched_by_name(write):
    write("photos --masks masks")

    assert read_bytes(OUT) == JPEGS
    masks = [(mask.mode, mask.getpixel((0, 0))) for mask in read_values(OUT, "mask")]
    assert masks == [("L", 0), ("L", 1), ("L", 2)]

    OUT.unlink()
    Path("masks/b.1.png").write_bytes(Path("masks/b.1.png").read_bytes()[:45])
    assert "in its mask, masks/b.1.png" in write("photos --masks masks", fails=True)
    Path("masks/b.1.png").unlink()
    assert "there is no mask masks/b.1" in write("photos --masks masks", fails=True)


def save_files(names):
    """Each file's pixels are its number. Return the contents."""
    for number, name in enumerate(names.split()):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(name)
    return [Path(name).read_bytes() for name in names.split()]


def read_pairs():
    return [(image.getpixel((0, 0))[0], mask.getpixel((0, 0))) for image, mask in Dataset(OUT)]


@pytest.mark.parametrize(
    ("names", "masks"),
    [
        ("i/a.jpg m/a_mask.png i/a_1.jpg m/a_1_mask.png", "m"),
        ("i/a.jpg m/a.jpg.png i/b.jpg m/b.jpg.png", "m"),
        ("i/a.jpg m/a.png i/b.jpg m/b.png m/b_color.png", "m"),
        ("i/x/a.jpg m/a.png i/y/b.jpg m/b.png", "m"),
        ("i/x/a.jpg m/x/a-seg.png i/y/a.jpg m/y/a-seg.png", "m"),
        ("i/1_sat.jpg m/1_mask.png i/2_sat.jpg m/2_mask.png", "m"),
        ("i/a.jpg i/m/a.png i/b.jpg i/m/b.png", "i/m"),
        ("i/a.png i/a_mask.png i/a_1.png i/a_1_mask.png", "i"),
        ("i/a.jpg i/a.png i/b.jpg i/b.png", "i"),
        ("i/1_sat.jpg i/1_gt.png i/2_sat.jpg i/2_gt.png", "i --mask-suffix _gt.png"),
    ],
)
def test_masks_may_have_a_suffix_and_lie_anywhere(write, names, masks):
    save_files(names)

    write(f"i --masks {masks}")

    assert read_pairs() == [(0, 1), (2, 3)]


@pytest.mark.parametrize("suffix", ["_gtFine_labelIds", "labelIds.png"])
def test_one_of_several_kinds_of_mask_must_be_chosen(write, suffix):
    kinds = ("labelIds", "color", "instanceIds")
    masks = " ".join(f"gt/ulm/ulm_00_19_gtFine_{kind}.png" for kind in kinds)
    save_files(f"left/ulm/ulm_00_19_leftImg8bit.png {masks}")

    message = write("left --masks gt", fails=True)
    assert "_gtFine_color, _gtFine_instanceIds, _gtFine_labelIds. Choose one with" in message

    write(f"left --masks gt --mask-suffix {suffix}")
    assert read_pairs() == [(0, 1)]


@pytest.mark.parametrize(
    "names",
    ["i/a.jpg i/a_1.jpg m/a_1.png", "i/x/a.jpg i/y/a.jpg m/a.png", "i/x/a.jpg m/y/a.png"],
)
def test_an_image_does_not_take_anothers_mask(write, names):
    save_files(names)

    assert "there is no mask" in write("i --masks m", fails=True)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("in/train/a/0.jpg in/val/a/0.jpg", "look like splits"),
        ("in/train2017/0.jpg", "look like splits"),
        ("in/images/0.jpg in/masks/0.png", "look like images and their annotations"),
        ("in/a/0.jpg in/a/0_mask.png", "looks like the mask"),
    ],
)
def test_folders_that_do_not_look_like_classes_must_be_confirmed(write, names, message):
    save_files(names)
    Path("names.json").write_text(json.dumps(sorted(os.listdir("in"))))

    assert message in write("in", fails=True)

    assert write("in --classes names.json") == ""
    assert len(read_bytes(OUT)) == len(names.split())


def test_a_train_may_be_a_class(write):
    save_files(" ".join(f"in/{name}/{n}.jpg" for name in ("bus", "train") for n in range(3)))

    assert write("in --shuffle --seed 3") == ""

    labels = read_values(OUT, "label")
    assert labels != sorted(labels) == [0, 0, 0, 1, 1, 1]


def test_images_outside_the_class_folders_are_left_out_only_on_request(write):
    assert "photos/001.jpg is in no class folder" in write("photos", fails=True)

    assert write("photos --skip-unreadable").count("left out") == 2
    assert read_bytes(OUT) == JPEGS[2:]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", '{"file_name": "0.jpg", "text": "a.jpg"}\n\n{"file_name": "x/1.jpg"}'),
        ("metadata.csv", "file_name,text\n0.jpg,a.jpg\nx/1.jpg,"),
    ],
)
def test_a_folders_metadata_is_stored(write, name, text):
    contents = save_files("in/0.jpg in/x/1.jpg")
    Path("in", name).write_text(text)

    ffcv_bridge.write("in", OUT)

    assert (list(list_types(OUT)), read_bytes(OUT)) == (["image", "text"], contents)
    assert read_values(OUT, "text") == ["a.jpg", "" if name.endswith("csv") else None]

    OUT.unlink()
    save_files("in/2.jpg")
    assert "does not list in/2.jpg" in write("in", fails=True)
    write("in --skip-unreadable")
    assert read_bytes(OUT) == contents


def test_metadata_may_name_more_images_and_lie_beside_classes(write):
    *_, depth = save_files("in/cat/0.jpg in/dog/0.jpg in/dog/d.png")
    rows = [{"file_name": f"{pet}/0.jpg", "depth_file_name": "dog/d.png"} for pet in ("dog", "cat")]
    Path("in/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))

    write("in")
    assert (read_values(OUT, "label"), read_classes()) == ([1, 0], ["cat", "dog"])
    assert read_bytes(OUT, "depth") == [depth] * 2

    write("in/metadata.jsonl")
    assert list(list_types(OUT)) == ["image", "depth"]

    write("in --field image --field label")
    assert read_values(OUT, "label") == [0, 1, 1]


def test_captions_beside_the_images_are_stored(write):
    save_files("in/0.jpg in/1.jpg in/2.jpg")
    for number in (0, 2):
        Path(f"in/{number}.txt").write_text(f"photo {number}")

    assert "1.txt" in write("in", fails=True)

    write("in --skip-unreadable")
    assert [caption for _, caption in Dataset(OUT)] == ["photo 0", "photo 2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("0.tar 1.tar", "1 of 1.tar cannot be read: ValueError: it has no 'caption'"),
        ("shards", "as in `ffcv-bridge write shards/*.tar OUT.beton`"),
        ("photos --classes list.json", "no JSON list of class names in list.json"),
        ("0.tar --field nothing", "has no 'nothing', only"),
        ("0.tar photos", "Only .tar shards can be combined"),
        ("list.json", "not in COCO's format"),
        ("list.json --mask-suffix a", "--mask-suffix is not for COCO annotations"),
        ("photos --masks masks --max-side 5", "Leave --max-side out"),
        ("photos --masks shards", "No file in shards is named like an image's mask"),
        ("photos --label-column a", "--label-column is not for a folder"),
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
