"""Compiled steps draw from their library's distributions."""

import random

import albumentations as A
import numpy as np
import pytest
import timm.data.transforms as timm
import torch
import torchvision.transforms as T
from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
from ffcv.fields.rgb_image import get_random_crop
from scipy import stats
from support.loading import apply_to_pil, list_runs, make_loader
from support.releases import COMPILED_BLUR_AND_HSV, COMPILED_WARPS, list_parameters
from timm.data import auto_augment_transform, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import v2

DRAWS = 2000


def draw(dataset, step):
    loader = make_loader(dataset, [step], 500, indices=[0] * DRAWS)
    assert "python" not in list_runs(loader)
    return np.concatenate([images for images, _ in loader])


def measure(images):
    """Where the corners and the middle come from, and how much of the source shows."""
    images = np.stack(images).astype(int)
    first, last = images[:, 0, 0], images[:, -1, -1]
    middle = images[:, images.shape[1] // 2, images.shape[2] // 2]
    shown = (images[..., 2] == 255).sum(axis=(1, 2))
    area = (last - first)[:, :2].prod(axis=1)
    return np.column_stack([first, last, middle, last - first, shown, area]).T


def assert_alike(ours, theirs):
    for our_values, their_values in zip(ours, theirs, strict=True):
        assert stats.ks_2samp(our_values, their_values, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("library", [T, v2])
@pytest.mark.parametrize(
    "build",
    [
        lambda t: t.RandomResizedCrop(48),
        lambda t: t.RandomResizedCrop(48, scale=(0.7, 1), ratio=(0.4, 1.1)),  # Often falls back.
        lambda t: t.RandomCrop((58, 87)),
        lambda t: t.RandomCrop((60, 90), padding=(1, 2, 3, 4)),
        lambda t: t.RandomCrop((66, 80), padding=(0, 1), pad_if_needed=True),
        lambda t: t.Compose([t.RandomHorizontalFlip(0.3), t.RandomVerticalFlip(0.6)]),
    ],
)
def test_draws_follow_the_library(data, library, build):
    torch.manual_seed(0)
    theirs = apply_to_pil(build(library), data.coordinates.images * DRAWS)

    assert_alike(measure(draw(data.coordinates, build(library))), measure(theirs))


def test_ffcv_crop_decoder_draws_as_in_ffcv(data):
    np.random.seed(0)
    theirs = [get_random_crop(60, 90, (0.08, 1), (0.75, 4 / 3)) for _ in range(DRAWS)]

    images = draw(data.coordinates, RandomResizedCropRGBImageDecoder((90, 90))).astype(int)

    corner = images[:, 0, 0, :2]
    assert_alike(np.hstack([corner, images[:, -1, -1, :2] + 1 - corner]).T, np.array(theirs).T)


def erase(eraser):
    return T.Compose([T.ToTensor(), eraser])


OTHERS = {
    "jitter": T.ColorJitter(0.8, 0.8, 0.8, 0.2),
    "affine": v2.RandomAffine(30, (0.1, 0.3), (0.5, 1.2), (-20, 5, 0, 30)),
    "blur": T.RandomApply([T.GaussianBlur(7, (0.3, 3))], 0.7),
    "choice": v2.RandomChoice(
        [T.Grayscale(3), T.RandomInvert(0.8), T.RandomSolarize(99)], [1, 5, 2]
    ),
    "order": T.RandomOrder([T.RandomSolarize(99, 1), T.RandomInvert(1), T.RandomEqualize(1)]),
    "rand-augment": T.RandAugment(3, 15),
    "trivial-augment": v2.TrivialAugmentWide(),
    "auto-augment": T.AutoAugment(T.AutoAugmentPolicy.CIFAR10),
    "erasing": erase(T.RandomErasing(0.8, (0.1, 0.9), (0.2, 2), value="random")),
    "timm-rand": rand_augment_transform("rand-m6-mstd3-inc1", {}),
    "timm-weighted": rand_augment_transform("rand-m9-n3-p1-mstd101-tweights", {}),
    "timm-3a": auto_augment_transform("3a", {}),
    "timm-pixel": erase(RandomErasing(0.8, mode="pixel", max_count=3, device="cpu")),
    "timm-colour": erase(RandomErasing(1, mode="rand", device="cpu")),
    "timm-keep-ratio": T.Compose(
        [
            timm.ResizeKeepRatio(32, 0.5, "random", 0.6, (0.5, 2), True, 0.5, (0.5, 1.5)),
            timm.RandomCropOrPad(30),
        ]
    ),
    "a-affine": A.Affine(
        (0.5, 1.5), (-0.2, 0.1), rotate=(0, 40), shear=(-20, 9), balanced_scale=True
    ),
    "a-jitter": A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.9),
    "a-one-of": A.OneOf([A.HueSaturationValue(p=0.2), A.GaussianBlur((0, 5), p=0.6)], p=0.8),
    "a-some-of": A.SomeOf(
        [A.RandomRotate90(), A.ToGray(), A.RandomBrightnessContrast(0.8)], 2, True
    ),
    "a-dropout": A.CoarseDropout((1, 4), (0.1, 0.6), (0.2, 0.3), fill="random", p=0.9),
    "a-pad": A.PadIfNeeded(40, 44, position="random"),
}


def summarise(images, seed):
    """Statistics of each image, dithered so that a level of rounding does not count."""
    images = np.stack(images).astype(float)
    images = images.transpose(0, 2, 3, 1) * 255 if images.shape[1] == 3 else images
    parts = [images[:, y : y + 8, x : x + 8].mean(axis=(1, 2)) for y in (0, 20) for x in (0, 20)]
    parts += [images.mean(axis=(1, 2)), images.std(axis=(1, 2)), images[:, 15, 15]]
    parts += [abs(np.diff(images, axis=axis)).mean(axis=(1, 2, 3)) * 4 for axis in (1, 2)]
    table = np.column_stack(
        [*parts, images[..., 0].mean(axis=(1, 2)) - images[..., 1].mean(axis=(1, 2))]
    )
    return (table + np.random.default_rng(seed).normal(size=table.shape)).T


MARKS = {"a-affine": COMPILED_WARPS, "a-one-of": COMPILED_BLUR_AND_HSV}


@pytest.mark.parametrize("transform", list_parameters(OTHERS, MARKS))
def test_results_are_distributed_as_the_librarys(data, transform):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    originals = data.copies.images[:1] * DRAWS
    if hasattr(transform, "set_random_state"):
        transform.set_random_state(np.random.default_rng(0), random.Random(1))
        theirs = [transform(image=image)["image"] for image in originals]
    else:
        theirs = apply_to_pil(transform, originals)

    assert_alike(summarise(draw(data.copies, transform), 0), summarise(theirs, 1))
