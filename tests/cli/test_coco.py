"""`ffcv-bridge write`, on COCO's JSON."""

import json
from pathlib import Path

import pytest
from PIL import Image
from source_files import JPEGS, NAMES, OUT, read_classes
from support.stored import list_types, read_bytes, read_values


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


IMAGE = {"id": 1, "file_name": "001.jpg"}
NOTE = {"image_id": 1, "category_id": 3, "bbox": [1, 2, 3, 4]}


def save_coco(**lists):
    Path("coco.json").write_text(json.dumps(lists))
    return "coco.json --images photos"


@pytest.mark.parametrize(
    ("size", "orientation", "remedy"),
    [
        ((8, 10), 6, ""),
        ((10, 8), 6, "--no-exif"),
        ((10, 8), 3, "--exif"),
        ((20.0, "16"), 1, "--scale-invariant target"),
    ],
)
def test_stated_sizes_must_agree_with_the_files(write, size, orientation, remedy):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (10, 8)).save("photos/sub/a.jpg", exif=exif)
    image = {"id": 1, "file_name": "sub\\a.jpg", "width": size[0], "height": size[1]}
    coco = save_coco(images=[image], annotations=[NOTE])

    if remedy:
        assert remedy.split()[0] in write(coco, fails=True)
    assert write(f"{coco} {remedy}") == ""


def test_boxes_are_not_left_behind_by_shrinking(write):
    coco = save_coco(images=[IMAGE], annotations=[NOTE])

    assert "Leave --max-side out" in write(f"{coco} --max-side 4", fails=True)


@pytest.mark.parametrize(
    "image",
    [
        {"id": 1, "coco_url": "http://example.com/val2017/001.jpg"},
        {"id": 1.0, "file_name": "001"},
        {"id": "1", "file_name": "C:\\export\\001.jpg"},
    ],
)
def test_images_and_annotations_are_found_as_the_file_names_them(write, image):
    write(save_coco(images=[image], annotations=[NOTE]))

    assert (read_bytes(OUT), read_values(OUT, "target")) == (JPEGS[:1], [[NOTE]])


def test_a_test_set_needs_no_annotations(write):
    write(save_coco(images=[IMAGE], info={}, categories=[]))

    assert read_values(OUT, "target") == [[]]


def test_panoptic_annotations_come_with_their_masks(write):
    segments = [{"id": 7, "category_id": 3, "bbox": [1, 2, 3, 4]}]
    note = {"image_id": 1, "file_name": "001.png", "segments_info": segments}
    coco = save_coco(images=[IMAGE], annotations=[note])

    assert "to --masks" in write(coco, fails=True)
    write(f"{coco} --masks masks")
    Path("masks").rename("coco")
    write(coco)

    assert read_bytes(OUT, "mask") == [Path("coco/001.png").read_bytes()]
    assert read_values(OUT, "target") == [segments]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"Annotations": [NOTE]}, "no 'annotations', only ['images', 'Annotations']"),
        ({"images": [IMAGE | {"objects": [NOTE]}]}, "no 'annotations'"),
        ({"annotations": {"1": NOTE}}, "'annotations' is a dict, not a list"),
        ({"annotations": [[1]]}, "not all of its 'annotations' are objects"),
        ({"annotations": [NOTE | {"image_id": "001.jpg"}]}, "no 'image_id' is an image's 'id'"),
        ({"images": [{"id": 1}], "annotations": []}, "KeyError: 'file_name'"),
    ],
)
def test_annotations_in_another_form_are_refused(write, lists, message):
    assert message in write(save_coco(**{"images": [IMAGE], **lists}), fails=True)


@pytest.mark.parametrize("name", ["deep.json", "deep.jsonl"])
def test_deep_json_is_refused(write, name):
    Path(name).write_text("[" * 1_000_000)

    assert "nested too deeply" in write(name, fails=True)
    assert "no JSON list" in write(f"photos --classes {name}", fails=True)
