"""A sample that does not fit a program goes through the program's transforms in their library."""

import random

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import fields
from ffcv import transforms as F
from PIL import Image
from support.datasets import make_noise, write
from support.loading import assert_same, load_only
from support.releases import COMPILED_DISTORTIONS
from support.scenes import to_file
from torchvision.transforms import v2

from ffcv_bridge import Decode, Joint, TransformError, Views, wrap

COLOUR = make_noise(12, 14)
GREY = COLOUR[..., 0].copy()
DEEP = GREY.astype(np.uint16) * 251
ODD = [4, 6, 7, 8, 9, 10, 11]  # Of the batches of four, one is mixed and one has only these.


def write_mixed(folder, usual, odd):
    files = [to_file(Image.fromarray(odd if row in ODD else usual)) for row in range(12)]
    columns = {"file": fields.BytesField(), "mask": fields.BytesField()}
    mask = to_file(Image.fromarray(GREY))
    return write(folder / "mixed.beton", [(file, mask) for file in files], **columns)


def to_rgb(image, **_):
    return np.float32(np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)))


def unchanged(image, **_):
    return image


def load(path, steps, batch_size=4, **options):
    loader = load_only(path, {"file": [Decode(), *steps]}, batch_size, **options)
    return [batch for (batch,) in loader]


def concatenate(batches):
    return np.concatenate(list(map(np.asarray, batches)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("usual", "odd", "make_steps"),
    [
        (COLOUR, GREY, lambda: [A.Blur((3, 9), p=1), A.CenterCrop(8, 8), A.Lambda(to_rgb)]),
        (
            GREY,
            COLOUR,
            lambda: [T.RandomCrop(8), T.GaussianBlur(3), lambda image: image.convert("RGB")],
        ),
    ],
    ids=["on the pool", "torchvision"],
)
def test_a_sample_of_another_kind_gets_the_draws_and_pixels_of_its_library(
    tmp_path, usual, odd, make_steps
):
    path = write_mixed(tmp_path, usual, odd)
    states = random.getstate(), torch.get_rng_state()

    images = concatenate(load(path, make_steps(), seed=1))

    assert random.getstate() == states[0]
    assert torch.equal(torch.get_rng_state(), states[1])
    expected = concatenate(load(path, make_steps(), seed=1, compile=False))
    assert_same(images[ODD], expected[ODD])
    assert not np.array_equal(images[:4], expected[:4])  # Kernels draw from another stream.
    assert len({image.tobytes() for image in expected[ODD]}) > 1


@pytest.mark.slow
def test_other_samples_and_picks_do_not_depend_on_a_sample_of_another_kind(tmp_path):
    def load_with(odd):
        (folder := tmp_path / str(odd.ndim)).mkdir()
        flips = A.OneOf([A.VerticalFlip(), A.HorizontalFlip(), A.Lambda(unchanged)], p=1)
        steps = [flips, A.Lambda(to_rgb)]
        return concatenate(load(write_mixed(folder, COLOUR, odd), steps, seed=1))

    mixed, alike = load_with(GREY), load_with(COLOUR)

    assert_same(mixed[..., 0], alike[..., 0])
    assert_same(np.delete(mixed, ODD, 0), np.delete(alike, ODD, 0))
    assert len({image.tobytes() for image in mixed[ODD]}) > 1


def test_views_share_the_draws_of_the_steps_before_them(tmp_path):
    steps = [A.RandomCrop(8, 8), Views([], [A.HorizontalFlip(p=1)])]

    batches = load(write_mixed(tmp_path, GREY, DEEP), steps, 1)

    for row, (plain, flipped) in enumerate(batches):
        assert plain.dtype == (np.uint16 if row in ODD else np.uint8)
        assert_same(flipped, plain[:, :, ::-1])


def load_jointly(path, transform):
    joint = Joint(transform)
    pipelines = {"file": [Decode(), joint.image], "mask": [Decode(), joint.mask]}
    return list(load_only(path, pipelines, 1))


def test_a_joint_falls_back_for_a_blur_but_not_for_a_flip(tmp_path):
    path = write_mixed(tmp_path, GREY, DEEP)

    image, _ = load_jointly(path, A.Compose([A.Blur((3, 3), p=1)]))[4]

    assert_same(np.squeeze(image), A.Blur((3, 3), p=1)(image=DEEP)["image"])
    with pytest.raises(TransformError, match=r"sample 4 is I;16.*compiled for uint8"):
        load_jointly(path, A.Compose([A.Blur(), A.HorizontalFlip()]))


WARPS = {
    "elastic": lambda: A.ElasticTransform(40, 4, cv2.INTER_NEAREST, p=1),
    "choice": lambda: A.OneOf([A.GridDistortion(3, 0.5, cv2.INTER_NEAREST), A.VerticalFlip()], p=1),
    "torchvision": lambda: v2.RandomPerspective(0.3, 1, T.InterpolationMode.NEAREST),
}


@pytest.mark.parametrize(
    ("usual", "odd", "steps"),
    [
        (GREY, DEEP, [A.Lambda(unchanged), A.Blur((5, 5), p=1), A.Lambda(to_rgb)]),
        (COLOUR, GREY, [lambda image: image, T.CenterCrop(8), T.Grayscale(3), T.ToTensor()]),
    ],
    ids=["between calls", "after traced code"],
)
def test_a_sample_of_another_kind_may_come_from_a_call(tmp_path, usual, odd, steps):
    path = write_mixed(tmp_path, usual, odd)

    images, expected = (concatenate(load(path, steps, compile=flag)) for flag in (True, False))

    assert_same(images[ODD], expected[ODD])


@pytest.mark.parametrize(
    ("warp", "images", "masks"),
    [
        pytest.param("elastic", (COLOUR, GREY), (GREY, GREY), marks=COMPILED_DISTORTIONS),
        pytest.param("elastic", (GREY, GREY), (GREY, DEEP), marks=COMPILED_DISTORTIONS),
        pytest.param("choice", (GREY, DEEP), (GREY, GREY), marks=COMPILED_DISTORTIONS),
        ("torchvision", (COLOUR, GREY), (GREY, GREY)),
    ],
    ids=["grey image", "16-bit mask", "16-bit image", "torchvision"],
)
def test_a_sample_of_another_kind_is_warped_in_its_library_with_its_mask(
    tmp_path, warp, images, masks
):
    def load_warped(name, odd_rows, **options):
        rows = [[pair[row in odd_rows] for pair in (images, masks)] for row in range(12)]
        files = [tuple(to_file(Image.fromarray(pixels)) for pixels in row) for row in rows]
        path = write(tmp_path / name, files, file=fields.BytesField(), mask=fields.BytesField())
        joint, as_list = Joint(WARPS[warp]()), wrap(list, per_sample=False)
        members = {"file": joint.image, "mask": joint.mask}
        pipelines = {field: [Decode(), member, as_list] for field, member in members.items()}
        loader = load_only(path, pipelines, 4, **options)
        return np.array(
            [list(map(to_plane, pair)) for batch in loader for pair in zip(*batch, strict=True)]
        )

    mixed, alike = load_warped("mixed.beton", ODD), load_warped("alike.beton", [])

    in_library = load_warped("library.beton", ODD, compile=False)
    # torchvision warps the image with Pillow and the mask with torch, which round ties differently.
    assert np.mean(mixed[ODD, 0] != mixed[ODD, 1]) <= (0.02 if warp == "torchvision" else 0)
    assert_same(mixed[ODD], in_library[ODD])
    assert_same(np.delete(mixed, ODD, 0), np.delete(alike, ODD, 0))
    assert not np.array_equal(mixed[:4], in_library[:4])  # Kernels draw from another stream.
    assert len({image.tobytes() for image in mixed[ODD]}) > 1


def to_plane(image):
    """The values that `GREY` had at the pixels of any of the images made from it."""
    plane = np.atleast_3d(image)[..., 0]
    return np.uint8(plane // 251) if plane.dtype == np.uint16 else plane


def test_a_program_with_an_ffcv_operation_has_no_fallback(tmp_path):
    with pytest.raises(TransformError, match=r"sample 4 is .*compiled for uint8 images with 3"):
        load(write_mixed(tmp_path, COLOUR, GREY), [A.Blur(), F.RandomHorizontalFlip()])


def test_a_failure_in_the_library_names_the_sample_and_the_step(tmp_path):
    steps = [T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3)]

    with pytest.raises(TransformError, match=r"sample 4 is .*step 2 \(Normalize\) also failed"):
        load(write_mixed(tmp_path, COLOUR, GREY), steps)
