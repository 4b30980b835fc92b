"""Decoding, crops, resizes and conversions give exactly their library's pixels, in the loader."""

import itertools

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageOps
from support.loading import (
    MEAN,
    STD,
    apply_to_pil,
    assert_same,
    collect,
    list_runs,
    make_loader,
)
from support.releases import is_older, list_parameters, needs
from timm.data import create_transform
from timm.data.transforms import MaybePILToTensor
from torchvision.transforms import functional, v2

BICUBIC = T.InterpolationMode.BICUBIC

# Each entry takes a torchvision module, v1 or v2, and returns deterministic steps.
CATALOGUE = {
    "decode": lambda t: [torch.nn.Identity()],
    "resize": lambda t: [t.Resize((48, 37))],
    "resize-bicubic": lambda t: [t.Resize((37, 48), BICUBIC)],
    "resize-up": lambda t: [t.Resize((260, 300), BICUBIC)],
    "resize-to-a-pixel": lambda t: [t.Resize((1, 1))],
    "resize-short-side": lambda t: [t.Resize(41)],
    "resize-max-size": lambda t: [t.Resize([41], Image.BICUBIC, max_size=60)],
    "center-crop": lambda t: [t.CenterCrop((31, 50))],
    "center-crop-padding": lambda t: [t.CenterCrop(201)],
    "evaluation": lambda t: [t.Resize(64, BICUBIC), t.CenterCrop(56)],
    "resize-then-pad": lambda t: [t.Resize(20), t.CenterCrop(33)],
    "pad-then-resize": lambda t: [t.CenterCrop(70), t.Resize(32)],
    "crop-then-pad": lambda t: [t.CenterCrop(10), t.CenterCrop(15)],
    "resize-twice": lambda t: [t.Resize((50, 60)), t.Resize((70, 20), BICUBIC)],
    "flip": lambda t: [t.RandomHorizontalFlip(1)],
    "flip-vertical": lambda t: [t.RandomVerticalFlip(1), t.RandomHorizontalFlip(0)],
    "flip-then-crop": lambda t: [
        t.RandomHorizontalFlip(1),
        t.RandomVerticalFlip(1),
        t.CenterCrop(45),
    ],
    "flip-then-resize": lambda t: [t.RandomHorizontalFlip(1), t.Resize((45, 45))],
    "flips-in-resize": lambda t: [
        t.Resize(30),
        t.RandomHorizontalFlip(1),
        t.CenterCrop(35),
        t.RandomVerticalFlip(1),
    ],
    "crop-fallback": lambda t: [t.RandomResizedCrop(24, scale=(9, 9))],
    "to-tensor": lambda t: [t.ToTensor()],
    "normalize": lambda t: [t.ToTensor(), t.Normalize(MEAN, STD)],
    "normalize-one-mean": lambda t: [t.ToTensor(), t.Normalize([0.5], [0.2], inplace=True)],
    "flip-floats": lambda t: [t.ToTensor(), t.RandomHorizontalFlip(1), t.Normalize(MEAN, STD)],
    "float16": lambda t: [t.PILToTensor(), t.ConvertImageDtype(torch.half), t.Normalize(MEAN, STD)],
    "doubles": lambda t: [t.PILToTensor(), t.CenterCrop(40), t.ConvertImageDtype(torch.double)],
    "round-trip": lambda t: [t.ToTensor(), t.ToPILImage(), t.Resize((20, 20))],
}
CASES = {
    f"{name}-{version}": lambda build=build, library=library: build(library)
    for (name, build), (version, library) in itertools.product(
        CATALOGUE.items(), [("v1", T), ("v2", v2)]
    )
} | {
    "long-side-v2": lambda: [v2.Resize(None, max_size=300)],
    "tensor-resize-v2": lambda: [v2.ToImage(), v2.Resize((48, 37))],
    "tensor-bicubic-v2": lambda: [v2.ToImage(), v2.Resize(70, BICUBIC), v2.CenterCrop(64)],
    "to-dtype-v2": lambda: [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.ToPureTensor(),
    ],
    "timm-evaluation": lambda: create_transform(56, interpolation="bicubic").transforms,
    "timm-uint8": lambda: [MaybePILToTensor()],
}


def load_compiled(dataset, steps, **arguments):
    loader = make_loader(dataset, [T.Compose(steps)], batch_size=1, **arguments)
    assert set(list_runs(loader)) == {"compiled"}, loader.explain()
    return loader


MARKS = {
    "long-side-v2": needs("torchvision", "0.19", "Resize(size=None)"),
    "tensor-resize-v2": pytest.mark.skipif(
        is_older("torchvision", "0.29") and torch.backends.cpu.get_cpu_capability() != "AVX2",
        reason="an older torchvision has an exact uint8 resize only for AVX2",
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("build", list_parameters(CASES, MARKS))
def test_kernels_match_the_library(data, build):
    loader = load_compiled(data.mixed, build())
    expected = apply_to_pil(T.Compose(build()), data.mixed.images)

    for _ in range(2):  # The first epoch reads each JPEG to its end, and the second does not.
        actual = collect(loader)
        for index, image in enumerate(expected):
            assert_same(actual[index], image)


@pytest.mark.parametrize("mode", [T.InterpolationMode.BILINEAR, BICUBIC])
@pytest.mark.parametrize("library", [T, v2])
def test_random_resized_crop_matches_the_library_given_its_window(data, library, mode):
    crop = library.RandomResizedCrop((40, 56), scale=(0.01, 1), interpolation=mode)
    loader = load_compiled(data.mixed, [crop, library.RandomHorizontalFlip(1)])
    # The same draws, with the crop enlarged so much that its corner pixels identify the window.
    probe = library.RandomResizedCrop((600, 600), scale=(0.01, 1))
    windows = load_compiled(data.mixed_coordinates, [probe])

    for _ in range(6):
        actual = collect(loader)
        for index, window in collect(windows).items():
            (top, left), (bottom, right) = window[0, 0, :2].tolist(), window[-1, -1, :2].tolist()
            box = top, left, bottom + 1 - top, right + 1 - left
            original = Image.fromarray(data.mixed.images[index])
            expected = functional.resized_crop(original, *box, [40, 56], mode)
            assert_same(actual[index], np.asarray(expected)[:, ::-1])


@pytest.mark.parametrize("library", [T, v2])
@pytest.mark.parametrize(
    ("padding", "fill"), [(None, 0), (3, 9), ((1, 4), (1, 2, 3)), ((1, 2, 3, 4), 0), (30, 200)]
)
def test_random_crop_is_a_window_of_the_padded_image(data, library, padding, fill):
    crop = library.RandomCrop((12, 20), padding, pad_if_needed=True, fill=fill)
    actual = collect(load_compiled(data.mixed, [crop]))
    windows = collect(load_compiled(data.mixed_coordinates, [crop]))

    for index, window in windows.items():
        is_inside = window[:, :, 2] == 255
        expected = np.empty_like(window)
        expected[:] = fill
        expected[is_inside] = data.mixed.images[index][tuple(window[is_inside][:, :2].T)]
        assert_same(actual[index], expected)
        offsets = window[is_inside][:, :2] - np.argwhere(is_inside)
        assert len(np.unique(offsets, axis=0)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_chains_of_geometry_match_the_library(data, seed):
    random = np.random.default_rng(seed)
    makers = [
        lambda size: T.Resize(size),
        lambda size: T.Resize(size, BICUBIC),
        lambda size: T.CenterCrop(size),
        lambda size: T.RandomHorizontalFlip(1),
        lambda size: T.RandomVerticalFlip(1),
    ]
    for _ in range(6):
        steps = [random.choice(makers)(random.integers(1, 90, 2).tolist()) for _ in range(5)]

        actual = collect(load_compiled(data.mixed, steps))

        for index, image in enumerate(apply_to_pil(T.Compose(steps), data.mixed.images)):
            np.testing.assert_array_equal(actual[index], image, err_msg=str(steps))


def test_kernels_take_grey_images_from_a_python_step(data):
    steps = [ImageOps.grayscale, T.Resize((50, 41)), T.RandomHorizontalFlip(1), T.ToTensor()]
    loader = make_loader(data.mixed, steps, batch_size=16)

    ((images, _),) = loader

    assert list_runs(loader) == ["compiled", "python", "compiled", "compiled", "compiled"]
    assert_same(images.numpy(), np.stack(apply_to_pil(T.Compose(steps), data.mixed.images)))


@pytest.mark.parametrize("convert", [A.NoOp(), A.ToFloat(), A.ToFloat(100), A.Normalize()])
def test_albumentations_conversions_match_the_library(data, convert):
    transform = A.Compose([convert, ToTensorV2()])

    actual = collect(load_compiled(data.mixed, [transform]))

    for index, image in enumerate(data.mixed.images):
        assert_same(actual[index], transform(image=image)["image"].numpy())
