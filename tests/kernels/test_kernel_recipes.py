"""Compares whole pipelines in the loader with a Dataset's results, using fixed-quantile RNGs."""

import random
from functools import partial

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from PIL import Image
from support.catalogue import CATALOGUE
from support.loading import MEAN, STD, collect, list_runs, make_loader
from support.releases import COMPILED_BLUR_AND_HSV, COMPILED_WARPS, list_parameters
from timm.data import create_transform
from torchvision.transforms import v2

from ffcv_bridge.adapters.calling.fixed_quantile import (
    FixedQuantileGenerator,
    FixedQuantileRandom,
    fixing_quantile,
)
from ffcv_bridge.adapters.registry import ADAPTERS
from ffcv_bridge.compiler.codegen.executable import Launch
from ffcv_bridge.loading.runtime.tasks import program

pytestmark = pytest.mark.slow

MODULES = [name for adapter in ADAPTERS for name in adapter.drawing_modules]
QUANTILES = (0.0713, 0.2371, 0.4391, 0.7717)
PHOTOS = [0, 1, 2, 3, 4, 5, 6, 9, 14, 15]  # Indices in `mixed`, except narrow and tiny images.


@pytest.fixture
def compare(data, monkeypatch):
    """Returns a function that gives the differences between the loader and the library."""

    def find_differences(recipe, quantile):
        monkeypatch.setattr(program, "Launch", partial(Launch, quantile=quantile))
        loader = make_loader(data.mixed, [recipe], 1, indices=PHOTOS)
        assert set(list_runs(loader)) == {"compiled"}, loader.explain()
        for index, actual in collect(loader).items():
            image = data.mixed.images[index]
            with fixing_quantile(quantile, MODULES):
                if isinstance(recipe, A.Compose):
                    recipe.set_random_state(
                        FixedQuantileGenerator(quantile), FixedQuantileRandom(quantile)
                    )
                    expected = np.asarray(recipe(image=image)["image"])
                else:
                    expected = np.atleast_3d(np.asarray(recipe(Image.fromarray(image))))
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            yield np.abs(actual.astype(float) - expected).ravel()

    return lambda *arguments: np.concatenate(list(find_differences(*arguments)))


def train(**options):
    return create_transform(48, is_training=True, **options)


TIMM = {
    "plain": lambda: train(),
    "deit": lambda: train(
        auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25, re_mode="pixel"
    ),
    "weighted": lambda: train(auto_augment="rand-m7-n3-p0.9-tweights", interpolation="random"),
    "original": lambda: train(auto_augment="original-mstd0.5", re_prob=0.5, re_count=3),
    "v0": lambda: train(auto_augment="v0", vflip=0.5, re_prob=0.5, re_mode="rand"),
    "3a": lambda: train(auto_augment="3a", color_jitter=0.3),
    "extras": lambda: train(color_jitter_prob=0.8, grayscale_prob=0.2, gaussian_blur_prob=0.5),
    "rkrc": lambda: train(train_crop_mode="rkrc"),
    "rkrr": lambda: train(train_crop_mode="rkrr"),
    "prefetcher": lambda: train(auto_augment="rand-m9", use_prefetcher=True),
    "no-aug": lambda: train(no_aug=True, normalize=False),
    "squash": lambda: create_transform(48, crop_mode="squash", crop_border_pixels=2),
    "border": lambda: create_transform(48, crop_mode="border", crop_pct=1),
    "oblong": lambda: create_transform((3, 40, 56), use_prefetcher=True),
}
OTHERS = {
    "simclr": lambda: v2.Compose(
        [
            v2.RandomResizedCrop(48, scale=(0.2, 1)),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9)]),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
            v2.RandomErasing(),
            v2.ToPureTensor(),
        ]
    ),
    "floats-first": lambda: T.Compose(
        [
            T.ToTensor(),
            T.RandomCrop(40, padding=4, pad_if_needed=True),
            T.RandomErasing(value=0.5),
            T.RandomResizedCrop(33),
            T.RandomOrder([T.ColorJitter(0.3, 0.3, 0.3, 0.1), T.GaussianBlur(3)]),
            T.Normalize(MEAN, STD),
        ]
    ),
    "float16": lambda: T.Compose(
        [
            T.PILToTensor(),
            T.ConvertImageDtype(torch.half),
            T.CenterCrop(40),
            T.RandomErasing(value="random"),
        ]
    ),
    "albumentations": lambda: A.Compose(
        [
            A.SmallestMaxSize(56),
            A.SomeOf([A.VerticalFlip(), A.Transpose(), A.ToGray(p=0.1), A.RandomRotate90()], 3),
            A.RandomCrop(48, 48),
            A.Sequential([A.Affine(scale=(0.9, 1.1), rotate=(-15, 15))], p=0.6),
            A.OneOf(
                [A.GaussianBlur(p=0.2), A.Compose([A.RandomBrightnessContrast()], p=0.1)], p=0.8
            ),
            A.RandomOrder([A.CoarseDropout(), A.HorizontalFlip()], 2),
            A.Normalize(MEAN, STD),
            A.HorizontalFlip(),
            A.CoarseDropout(fill=0.5),
            ToTensorV2(),
        ]
    ),
    "albumentations-on-floats": lambda: A.Compose(
        [
            A.CenterCrop(40, 40, pad_if_needed=True),
            A.Normalize(MEAN, STD),
            A.Erasing(fill=-2.5, p=1),
            A.GridDropout(0.3, fill=(0.25, -1, 3), p=1),
            A.D4(),
        ]
    ),
}
PREFETCHES_TENSORS = pytest.mark.skipif(
    "ToNumpy" in repr(create_transform(48, use_prefetcher=True)),
    reason="this timm gives its prefetcher CHW arrays, for which there is no kernel",
)
MARKS = {
    "prefetcher": PREFETCHES_TENSORS,
    "oblong": PREFETCHES_TENSORS,
    "albumentations": [COMPILED_WARPS, COMPILED_BLUR_AND_HSV],
}


@pytest.mark.parametrize("build", list_parameters(TIMM | OTHERS, MARKS))
def test_recipes_are_compiled_whole_and_match_the_library(compare, build):
    is_uint8 = "Normalize" not in repr(build()) and "Dtype" not in repr(build())
    unit = 1 if is_uint8 else 1 / 255 / min(STD)

    for quantile in QUANTILES:
        differences = compare(build(), quantile) / unit

        # A threshold, as in solarize, can amplify the 1/255 by which a warp may differ.
        assert np.mean(differences > 2.01) < 1e-3
        assert differences.mean() < 0.3


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("form", ["pil", "float", "array"])
def test_random_chains_of_exact_transforms_are_exact(compare, form, seed):
    chance = random.Random(seed)
    cases = [case for case in CATALOGUE if (case.form, case.levels, case.strays) == (form, 0, 0)]
    # These transforms leave too few pixels or channels for the next step.
    cases = [
        case for case in cases if "Grayscale(1" not in case.name and "Crop((20" not in case.name
    ]
    steps = [case.make() for case in chance.sample(cases, 6)]
    if form == "array":
        steps[2:4] = [A.OneOf(steps[2:4], p=0.7)]
        steps = [part for step in steps for part in (A.PadIfNeeded(24, 24), step)]
        recipe = A.Compose([*steps, A.Normalize(), ToTensorV2()])
    else:
        steps[1:5] = [T.RandomChoice(steps[1:3]), T.RandomApply(steps[3:5], 0.6)]
        recipe = T.Compose([T.ToTensor(), *steps] if form == "float" else steps)

    for quantile in QUANTILES[seed % 2 :: 2]:
        assert not compare(recipe, quantile).any(), recipe
