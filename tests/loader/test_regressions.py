"""Pipelines that hang the stock loader, crash it, or silently give wrong results in it."""

import warnings

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from ffcv.loader import OrderOption
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from support.loading import (
    MEAN,
    STD,
    apply_to_pil,
    assert_same,
    collect,
    first_batch,
    make_loader,
    to_nchw,
)
from timm.data import create_transform
from torchvision.transforms import v2

from ffcv_bridge.adapters.calling.generators import Generators
from ffcv_bridge.loading.sampling.keys import derive_sample_keys, derive_step_keys
from ffcv_bridge.utils.hashing import hash_name

MEAN_255, STD_255 = np.array(MEAN) * 255, np.array(STD) * 255


def find_shift_and_hole(image, original):
    """Return how `original` was flipped and shifted, if the only other change is a black square."""
    for flipped in (False, True):
        padded = np.pad(original[:, ::-1] if flipped else original, ((2, 2), (2, 2), (0, 0)))
        for top, left in np.ndindex(5, 5):
            wrong = (image != padded[top : top + 32, left : left + 32]).any(axis=2)
            rows, columns = np.nonzero(wrong)
            if wrong.any() and max(np.ptp(rows), np.ptp(columns)) < 4 and not image[wrong].any():
                return flipped, top, left
    return None


def test_albumentations_then_ffcv_then_torchvision(data):
    steps = [
        SimpleRGBImageDecoder(),
        A.HorizontalFlip(),
        F.RandomTranslate(2),
        F.Cutout(4),
        F.ToTensor(),
        F.ToDevice(torch.device("cpu")),
        F.ToTorchImage(),
        F.Convert(torch.float16),
        T.Normalize(MEAN_255, STD_255),
    ]

    images = first_batch(data.copies, steps, 64)

    assert (images.dtype, images.shape) == (torch.float16, (64, 3, 32, 32))
    assert images.is_contiguous(memory_format=torch.channels_last)
    pixels = np.rint(images.permute(0, 2, 3, 1).float().numpy() * STD_255 + MEAN_255)
    assert_same(images, steps[-1](to_nchw(pixels).half()))
    draws = [find_shift_and_hole(image, data.copies.images[0]) for image in pixels]
    assert None not in draws
    assert 20 < sum(flipped for flipped, _, _ in draws) < 44
    assert len(set(draws)) > 25


@pytest.mark.filterwarnings("ignore:ShiftScaleRotate is a special case")
@pytest.mark.parametrize("compile", [True, False])
def test_albumentations_in_a_row(data, compile):
    flip = A.HorizontalFlip(p=1)
    turn = A.ShiftScaleRotate((0, 0), (0, 0), (30, 30), p=1)
    drop = A.CoarseDropout((1, 1), (6, 6), (6, 6), fill=7, p=1)

    images = first_batch(data.small, [SimpleRGBImageDecoder(), flip, turn, drop], compile=compile)

    corners = set()
    for image, original in zip(images, data.small.images, strict=False):
        expected = turn(**flip(image=original))["image"]
        top, left = np.argwhere(sliding_window_view(image == 7, (6, 6, 3)).all(axis=(2, 3, 4, 5)))[
            0
        ]
        expected[top : top + 6, left : left + 6] = 7
        np.testing.assert_allclose(image, expected.astype(int), rtol=0, atol=int(compile))
        corners.add((top, left))
    assert len(corners) > 4


def test_normalize_image_after_to_torch_image_gives_real_float16(data):
    before = [SimpleRGBImageDecoder(), F.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4)]
    before += [F.ToTensor(), F.ToTorchImage()]

    pixels = first_batch(data.copies, before, 16)
    images = first_batch(
        data.copies, [*before, F.NormalizeImage(MEAN_255, STD_255, np.float16)], 16
    )

    expected = (pixels.permute(0, 2, 3, 1).numpy() - MEAN_255) / STD_255
    assert_same(images, to_nchw(expected.astype(np.float16)))
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert len(set(pixels.sum(dim=(1, 2, 3)).tolist())) == 16  # A flip alone keeps the sum.


@pytest.mark.parametrize("library", [T, v2])
def test_random_transform_after_to_torch_image_draws_for_each_sample(data, library):
    steps = [SimpleRGBImageDecoder(), F.ToTensor(), F.ToTorchImage(), library.RandomGrayscale(0.5)]

    images = first_batch(data.copies, steps, 64)

    original = to_nchw(data.copies.images)[0]
    grey = sum(image.equal(library.Grayscale(3)(original)) for image in images)
    assert 20 <= grey <= 44
    assert sum(image.equal(original) for image in images) == 64 - grey


class Holder(torch.nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def forward(self, image):
        return self.transform(image)


def make_timm_recipe(as_modules, scale=1):
    recipe = create_transform(
        224,
        is_training=True,
        color_jitter=0.4,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
        re_count=False,
        mean=[scale * value for value in MEAN],
        std=[scale * value for value in STD],
    )
    return torch.nn.Sequential(*map(Holder, recipe.transforms)) if as_modules else recipe


def replay(recipe, image, index):
    """Call the recipe as a Dataset would, from the seed that the loader gives its first step."""
    key = derive_sample_keys(0, 0, np.array([index]), np.array([0]))
    Generators(recipe).seed(derive_step_keys(key, hash_name("image", 1)).item())
    return recipe(Image.fromarray(image)).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("as_modules", [False, True])
def test_timm_recipe_gives_timm_pixels(data, as_modules):
    """Compiled, the recipe has a different random stream: see test_kernel_recipes.py."""
    steps = [SimpleRGBImageDecoder(), make_timm_recipe(as_modules)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        loader = make_loader(data.small, steps, 20, order=OrderOption.QUASI_RANDOM, compile=False)

    images = collect(loader)

    for index, original in enumerate(data.small.images):
        assert_same(images[index], replay(make_timm_recipe(False), original, index))


@pytest.mark.parametrize("as_modules", [False, True])
def test_statistics_times_256_run_with_a_warning(data, as_modules):
    with pytest.warns(UserWarning, match="scales do not match.*Divide mean and std") as caught:
        images = first_batch(data.small, [make_timm_recipe(as_modules, scale=256)])

    assert len(caught) == 1
    assert images.median().item() == pytest.approx(-2, abs=0.2)


def test_uint8_values_into_a_unit_normalisation_warn(data):
    steps = [F.ToTensor(), F.ToTorchImage(), F.Convert(torch.float32), T.Normalize(MEAN, STD)]

    with pytest.warns(UserWarning, match="scales do not match.*Multiply mean and std"):
        first_batch(data.small, steps)


@pytest.mark.parametrize("library", [T, v2])
def test_resize_after_to_torch_image_gives_tensor_values(data, library):
    resize, convert = library.Resize(224), library.ConvertImageDtype(torch.float32)
    steps = [SimpleRGBImageDecoder(), F.ToTensor(), F.ToTorchImage(), resize, convert]

    images = first_batch(data.small, steps)

    originals = to_nchw(data.small.images[:8])
    assert_same(images, torch.stack([convert(resize(image.contiguous())) for image in originals]))


def test_ffcv_crops_take_lists(data):
    def load(sequence):
        steps = [
            CenterCropRGBImageDecoder((64, 64), 0.875),
            F.RandomResizedCrop(sequence([0.2, 1.0]), sequence([0.75, 1.33]), 32),
            F.RandomHorizontalFlip(),
            F.ToTensor(),
            F.ToTorchImage(),
            F.Convert(torch.float16),
            T.Normalize(MEAN_255, STD_255),
        ]
        return first_batch(data.photos, steps)

    assert load(list).shape == (8, 3, 32, 32)
    assert_same(load(list), load(tuple))


def test_whole_image_crops_given_as_lists_keep_the_pixels(data):
    decoder = RandomResizedCropRGBImageDecoder((32, 32), scale=[1, 1], ratio=[1, 1])

    images = first_batch(data.small, [decoder, F.RandomResizedCrop([1.0, 1.0], [1.0, 1.0], 32)])

    assert_same(images, np.stack(data.small.images[:8]))


@pytest.mark.parametrize("identity", [torch.nn.Identity(), Holder(lambda image: image)])
def test_identity_module_after_the_decoder(data, identity):
    images = first_batch(data.small, [SimpleRGBImageDecoder(), identity, F.ToTensor()])

    assert_same(images, torch.from_numpy(np.stack(data.small.images[:8])))


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize(20)],
        [A.NoOp(), v2.Resize(20)],
        [A.NoOp(), Holder(v2.Resize(20))],
        [v2.Compose([np.array, v2.Resize(20)])],
    ],
)
def test_v2_never_silently_ignores_an_array(data, steps, compile):
    images = first_batch(data.small, [SimpleRGBImageDecoder(), *steps], compile=compile)

    assert_same(images, np.stack(apply_to_pil(v2.Resize(20), data.small.images[:8])))


def test_each_to_tensor_keeps_its_own_scale(data):
    originals = np.stack(data.small.images)
    assert originals.max() == 255

    assert_same(first_batch(data.small, [F.ToTensor()], 100), torch.from_numpy(originals))
    assert_same(first_batch(data.small, [T.ToTensor()], 100), to_nchw(originals) / 255)
