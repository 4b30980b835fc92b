"""Masks, other images and coordinates fit the image that `write` turns or shrinks."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import decode, encode, make_noise
from support.stored import read_bytes

from ffcv_bridge import Dataset, write

PIXELS = make_noise(9, 14)
MASK = Image.fromarray(PIXELS[..., 0])
UPRIGHT = MASK.transpose(Image.Transpose.ROTATE_270)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.beton"


def orient(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(PIXELS, exif=exif)


POSITIONS = {
    "mask": {"mask": MASK},
    "array mask": {"mask": PIXELS[..., 0]},
    "second image": {"depth": encode(PIXELS)},
    "list": {"label": [1, 2, 3, 4]},
    "vector": {"label": np.array([3.0, 2])},
    "boxes": {"target": {"boxes": torch.tensor([[1, 2, 3, 4]])}},
    "json": {"target": [{"bbox": [1, 2, 3, 4]}]},
    "numbers": {"nose_u": 3, "nose_v": 4},
    "one number": {"center_x": 3},
    "text": {"box": "3 4"},
    "words": {"caption": "a large brown dog that sits <box>1,2,3,4</box> near the door"},
    "markup": {"voc": "<object><xmin>3</xmin><ymin>4</ymin></object>"},
    "bytes": {"packed": b"\3\4"},
}


@pytest.mark.parametrize("orientation", [2, 3, 6])
@pytest.mark.parametrize("others", POSITIONS.values(), ids=POSITIONS)
def test_a_turn_that_may_leave_positions_behind_is_refused(path, others, orientation):
    record = {"image": orient(orientation), **others}

    with pytest.raises(ValueError, match=r"turns its image.*apply_exif=False.*apply_exif=True"):
        write([record], path, on_error="skip")

    write([record], path, apply_exif=False)
    assert read_bytes(path) == [record["image"]]


@pytest.mark.parametrize("others", POSITIONS.values(), ids=POSITIONS)
def test_shrinking_beside_positions_is_refused_unless_they_are_vouched_for(path, others):
    record = {"image": orient(1), **others}

    with pytest.raises(ValueError, match=r"would be shrunk.*scale_invariant=") as caught:
        write([record], path, max_side=7)

    names = caught.value.problem.split("'")[1::2]
    assert write([record], path, max_side=7, scale_invariant=names).kept == 0
    assert write([record], path, max_side=14).kept == 1


@pytest.mark.parametrize(
    "others",
    [
        {"label": 7, "weight": 2.5, "is_crowd": True, "note": None},
        {"label": np.float32([1, 0, 1]), "tags": ["a", "b"]},
        {"label": torch.tensor([5]), "file": "IMG_2020_01.tmp", "day": "2020-01-02"},
        {"caption": "2 dogs and 3 cats in 1999", "target": []},
    ],
)
def test_other_fields_do_not_stop_turning_and_shrinking(path, others):
    write([{"image": orient(6), **others}], path, max_side=7)

    assert Dataset(path)[0]["image"].size == (5, 7)


def test_relative_coordinates_survive_shrinking_but_not_turning(path):
    record = {"image": orient(6), "box": "0 0.5 0.5 0.2 0.1"}

    with pytest.raises(ValueError, match="turns its image"):
        write([record], path)
    assert write([record], path, max_side=7, apply_exif=False).samples == 1


@pytest.mark.parametrize(
    ("others", "options"),
    [
        ({"mask": UPRIGHT, "boxes": [[1, 2, 3, 4]]}, {}),
        ({"mask": np.ones((14, 9, 3))}, {}),
        ({"boxes": [[1, 2, 3, 4]]}, {"apply_exif": True}),
    ],
)
def test_an_image_is_turned_to_fit_upright_annotations(path, others, options):
    write([{"image": orient(6), **others}], path, **options)

    assert read_bytes(path) == [np.rot90(decode(orient(6)), -1).tobytes()]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_image_is_turned_by_its_own_orientation(path, orientation):
    write([{"image": orient(orientation), "second": orient(orientation)}], path)

    image, second = Dataset(path)[0]
    np.testing.assert_array_equal(image, second)
    assert not second.getexif()


@pytest.mark.parametrize("mask", [MASK.resize((7, 4)), np.ones((2, 4, 7)), np.ones((4, 7, 1), int)])
def test_a_mask_of_another_size_is_refused(path, mask):
    records = [(orient(1), mask)]

    with pytest.raises(ValueError, match="a mask for 7 x 4 pixels, but its image is 14 x 9"):
        write(records, path)

    assert write(records, path, scale_invariant=["mask"]).samples == 1


def test_a_pair_whose_sizes_differ_can_be_skipped(path):
    with pytest.warns(UserWarning, match="Sample 0 has a mask for 9 x 14.*left out"):
        written = write([(orient(1), UPRIGHT), (orient(1), MASK)], path, on_error="skip")

    assert (written.samples, written.skipped) == (1, 1)


@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (2, 17, 3)])
def test_rows_of_coordinates_are_not_taken_for_a_mask_of_another_size(path, shape):
    assert write([(orient(1), np.ones(shape))], path).samples == 1
