"""Compiled steps draw from their library's joint distribution.

The parity check fixes all draws to one quantile, so it cannot tell a shared draw from two
independent ones. Here each random transform runs many times on one probe image, in our kernels
and in its library, and `support.distributions` compares the two sets of outputs.
"""

import random
import warnings
from dataclasses import dataclass
from functools import partial

import albumentations as A
import cv2
import ffcv.transforms as F
import numpy as np
import pytest
import timm.data.auto_augment as policies
import timm.data.transforms as timm
import torch
import torchvision.transforms as T
from albumentations import pytorch as albumentations_pytorch
from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
from ffcv.libffcv import resize_crop
from PIL import Image
from support.catalogue import CATALOGUE
from support.distributions import NOISE, find_differences
from support.loading import MEAN, STD, list_runs, make_loader
from support.releases import COMPILED_BLUR_AND_HSV, COMPILED_WARPS
from timm.data import random_erasing
from torchvision.transforms import v2

from ffcv_bridge.adapters.registry import ADAPTERS

pytestmark = pytest.mark.slow

DRAWS = 1500
# Each probe is the middle of a dataset's first image. Small probes keep the libraries quick.
COORDINATES = "coordinates", (30, 44)  # Each pixel tells where it came from.
PHOTO = "copies", (24, 28)


@dataclass(frozen=True)
class Case:
    """`form` is as in the catalogue. Outputs of varying size are padded or cut to `size`."""

    name: str
    transform: object
    probe: tuple
    form: str
    size: tuple | None
    noise: float
    marks: object


CASES = []


def add(library, probe, transform, note="", form=None, size=None, noise=NOISE, marks=()):
    name = "-".join(filter(None, [library, type(transform).__name__, note]))
    form = form or ("array" if library == "albumentations" else "pil")
    CASES.append(Case(name, transform, probe, form, size, noise, marks))


# Settings are lopsided, so that a wrong sign or axis shows. Ranges of integers are short, so that
# a missing end shows. The members of a container do not commute, so that their order shows.
for library, t in (("v1", T), ("v2", v2)):
    moves, recolours = partial(add, library, COORDINATES), partial(add, library, PHOTO)
    moves(t.RandomHorizontalFlip(0.8))
    moves(t.RandomVerticalFlip(0.8))
    moves(t.RandomCrop((28, 41)))
    moves(t.RandomCrop((30, 44), padding=(1, 2, 3, 4)), "padded")
    moves(t.RandomCrop((36, 40), padding=(0, 1), pad_if_needed=True), "too-large")
    moves(t.RandomResizedCrop(24))
    moves(t.RandomResizedCrop(24, scale=(0.7, 1), ratio=(0.4, 1.1)), "often-falls-back")
    moves(t.RandomRotation((-20, 50)))
    moves(t.RandomAffine((-10, 30), (0.1, 0.2), (0.8, 1.4), (-20, 5, 0, 30)))
    moves(t.RandomErasing(0.8, (0.1, 0.7), (0.2, 2), value="random"), form="float")
    recolours(t.ColorJitter((0.5, 1.3), (0.4, 1.4), (0.2, 2), (-0.1, 0.2)))
    recolours(t.GaussianBlur(5, (0.3, 1.2)))
    recolours(t.RandomAdjustSharpness(3, 0.8))
    recolours(t.RandomAutocontrast(0.8))
    recolours(t.RandomEqualize(0.8))
    recolours(t.RandomGrayscale(0.8))
    recolours(t.RandomInvert(0.8))
    recolours(t.RandomPosterize(2, 0.8))
    recolours(t.RandomSolarize(99, 0.8))
    recolours(t.AutoAugment(T.AutoAugmentPolicy.SVHN))
    recolours(t.RandAugment(2, 15))
    recolours(t.TrivialAugmentWide(5))
    moves(t.Compose([t.RandomHorizontalFlip(0.3), t.RandomVerticalFlip(0.6)]))
    moves(t.RandomApply([t.RandomHorizontalFlip(0.7), t.RandomVerticalFlip(0.6)], 0.8))
    members = [t.RandomSolarize(99, 1), t.RandomInvert(0.8), t.RandomPosterize(2, 1)]
    recolours(t.RandomChoice(members, [1, 5, 2]))
    recolours(t.RandomChoice(members), "unweighted")
    recolours(t.RandomOrder(members))

add("torch", COORDINATES, torch.nn.Sequential(*[T.RandomVerticalFlip(0.8)] * 2), "repeated")

moves, recolours = partial(add, "timm", COORDINATES), partial(add, "timm", PHOTO)
moves(timm.RandomCropOrPad((33, 42)))
moves(timm.RandomResizedCropAndInterpolation(24))
recolours(timm.RandomResizedCropAndInterpolation(40, (1, 1), (1, 1), "random"), "interpolation")
recolours(timm.ResizeKeepRatio(36, interpolation="random"), "interpolation")
for note, is_area in (("side", False), ("area", True)):
    resize = timm.ResizeKeepRatio(22, 0.5, "bilinear", 0.8, (0.6, 1.4), is_area, 0.7, (0.5, 1.5))
    moves(resize, note, size=(36, 46))
for mode, count in (("const", 1), ("rand", 2), ("pixel", 3)):
    eraser = random_erasing.RandomErasing(0.8, mode=mode, max_count=count, device="cpu")
    moves(eraser, mode, form="float")
for name in policies.NAME_TO_OP:
    hparams = {"translate_const": 12, "magnitude_std": 2}
    is_warp = name.startswith(("Rotate", "Shear", "Translate"))
    (moves if is_warp else recolours)(policies.AugmentOp(name, 0.8, 6, hparams), name)
recolours(policies.AugmentOp("Brightness", 1, 8, {"magnitude_std": float("inf")}), "uniform")
recolours(policies.AugmentOp("Brightness", 1, 9, {"magnitude_std": 4, "magnitude_max": 12}), "max")
recolours(policies.AugmentOp("TranslateX", 1, 5, {"translate_const": 5}), "interpolation")
recolours(policies.auto_augment_transform("3a", {}))
recolours(policies.auto_augment_transform("original", {}), "pairs")
members = [policies.AugmentOp(name, 0.9, 6) for name in ("Solarize", "Invert", "Posterize")]
recolours(policies.RandAugment(members, 2))
recolours(policies.RandAugment(members, 2, [0.1, 0.6, 0.3]), "weighted")

moves, recolours = (partial(add, "albumentations", probe) for probe in (COORDINATES, PHOTO))
warps = partial(moves, marks=COMPILED_WARPS)
moves(A.HorizontalFlip(p=0.8))
moves(A.VerticalFlip(p=0.8))
moves(A.Transpose(p=0.8), size=(32, 32))
moves(A.RandomRotate90(p=1), size=(32, 32))
moves(A.RandomCrop(28, 41))
moves(A.RandomCrop(33, 41, pad_if_needed=True, pad_position="random"), "padded")
moves(A.CenterCrop(33, 46, pad_if_needed=True, pad_position="random"))
moves(A.PadIfNeeded(33, 46, position="random"))
# OpenCV's other filters round down more often than our kernels do, which this test would notice.
EXACT = {"interpolation": cv2.INTER_NEAREST}
moves(A.RandomResizedCrop((24, 24), **EXACT))
moves(A.RandomResizedCrop((24, 24), (0.7, 1), (0.4, 1.1), **EXACT), "often-falls-back")
moves(A.RandomSizedCrop((22, 26), (24, 24), 1.5, **EXACT))
moves(A.LongestMaxSize([20, 26, 32], **EXACT), size=(24, 34))
moves(A.SmallestMaxSize([14, 18, 22], **EXACT), size=(24, 34))
warps(A.Rotate((-20, 50), p=1))
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "ShiftScaleRotate is a special case")
    warps(A.ShiftScaleRotate((-0.1, 0.2), (-0.2, 0.4), (-10, 30), p=1))
warps(A.Affine((0.8, 1.4), (-0.2, 0.1), rotate=(0, 40), shear=(-20, 9), p=1))
warps(A.Affine(shear=(-30, 20), p=1), "shear")
warps(A.Affine((0.7, 2), balanced_scale=True, p=1), "balanced")
warps(A.Affine((0.8, 1.4), translate_px=(-1, 2), keep_ratio=True, p=1), "keep-ratio")
moves(A.CoarseDropout((1, 3), (0.1, 0.5), (0.2, 0.4), fill="random_uniform", p=1))
moves(A.CoarseDropout((1, 1), (9, 11), (20, 23), fill="random", p=1), "in-pixels")
recolours(A.ToGray(p=0.8))
recolours(A.RandomBrightnessContrast((-0.1, 0.3), (-0.5, 0.2), p=1))
recolours(A.RandomBrightnessContrast(0.4, 0.5, False, p=1), "by-mean")
recolours(A.RandomBrightnessContrast(0.4, 0.5, ensure_safe_range=True, p=1), "safe")
# Even with fixed parameters, OpenCV's HSV conversion is 1/255 above ours in a third of the values.
through_hsv = partial(recolours, noise=1.5)
through_hsv(A.ColorJitter((0.5, 1.3), (0.4, 1.4), (0.2, 2), (-0.1, 0.2), p=1))
through_hsv(A.HueSaturationValue((-10, 30), (-60, 20), (-20, 40), p=1), marks=COMPILED_BLUR_AND_HSV)
recolours(A.GaussianBlur((3, 7), (0.5, 3), p=1), marks=COMPILED_BLUR_AND_HSV)
recolours(A.GaussianBlur(0, (0.3, 1.5), p=1), "size-from-sigma", marks=COMPILED_BLUR_AND_HSV)
for cls, *arguments in (
    (A.Compose,),
    (A.Sequential,),
    (A.OneOf,),
    (A.SomeOf, 2, False),
    (A.SomeOf, 3, True),
    (A.RandomOrder, 2, False),
    (A.RandomOrder, 3, True),
):
    members = [A.Transpose(p=0.9), A.HorizontalFlip(p=0.6), A.ToGray(p=0.3)]
    note = "with-replacement" if True in arguments else ""
    moves(cls(members, *arguments, p=0.8), note, size=(28, 28))


def seed_library(transform=None):
    random.seed(0), np.random.seed(1), torch.manual_seed(2)
    if hasattr(transform, "set_random_state"):
        transform.set_random_state(np.random.default_rng(3), random.Random(4))


def to_array(image):
    """Return any library's image or batch as an array, channels last and scaled like uint8."""
    if isinstance(image, torch.Tensor):
        return image.movedim(-3, -1).numpy() * (255 if image.is_floating_point() else 1)
    return np.asarray(image)


def draw_in_library(transform, form, image, count=DRAWS):
    """Return the outputs of `count` calls, as arrays."""
    seed_library(transform)
    if form == "array":
        return [to_array(transform(image=image.copy())["image"]) for _ in range(count)]
    if form == "pil":
        given = Image.fromarray(image)
        return [to_array(transform(given.copy())) for _ in range(count)]
    given = T.ToTensor()(image) if form == "float" else torch.tensor(image).permute(2, 0, 1)
    return [to_array(transform(given.clone())) for _ in range(count)]


def draw_in_kernels(dataset, steps):
    with make_loader(dataset, steps, 500, indices=[0] * DRAWS, num_workers=1) as loader:
        assert "python" not in list_runs(loader), loader.explain()
        return np.concatenate([to_array(images).copy() for images, _ in loader])


def crop_middle(image, size):
    return np.array(T.functional.center_crop(Image.fromarray(image), size))


def assert_alike(ours, theirs, noise=NOISE):
    assert (theirs != theirs[0]).any(), "These settings draw nothing that shows on this probe"
    assert ours.shape == theirs.shape
    assert find_differences(ours, theirs, noise) == {}


@pytest.mark.parametrize("case", [pytest.param(it, id=it.name, marks=it.marks) for it in CASES])
def test_draws_follow_the_library(data, case):
    name, probe_size = case.probe
    dataset = getattr(data, name)
    steps = [T.CenterCrop(probe_size), *[T.ToTensor()] * (case.form == "float"), case.transform]
    theirs = draw_in_library(case.transform, case.form, crop_middle(dataset.images[0], probe_size))
    if case.size:
        steps.append(T.CenterCrop(case.size))
        theirs = [crop_middle(image, case.size) for image in theirs]

    assert_alike(draw_in_kernels(dataset, steps), np.stack(theirs), case.noise)


@pytest.mark.parametrize(
    ("operation", "margin"),
    [(F.RandomHorizontalFlip(0.8), 0), (F.RandomTranslate(2), 4)],
    ids=["flip", "translate"],
)
def test_ffcv_operations_draw_as_in_ffcv(data, operation, margin):
    seed_library()
    images = np.stack(data.copies.images[:1] * DRAWS)
    memory = np.pad(images, [(0, 0), (0, margin), (0, margin), (0, 0)])
    theirs = operation.generate_code()(images, memory)

    assert_alike(draw_in_kernels(data.copies, [operation]), theirs)


@pytest.mark.parametrize(
    "settings", [{}, {"scale": (0.7, 1), "ratio": (0.4, 1.1)}], ids=["default", "often-falls-back"]
)
def test_ffcv_crop_decoder_draws_as_in_ffcv(data, settings):
    seed_library()
    decoder = RandomResizedCropRGBImageDecoder((24, 24), **settings)
    image, theirs = data.coordinates.images[0], np.empty((DRAWS, 24, 24, 3), np.uint8)
    for output in theirs:
        box = decoder.get_crop_generator(*image.shape[:2], decoder.scale, decoder.ratio)
        top, left, height, width = box
        resize_crop(image, top, top + height, left, left + width, output)

    assert_alike(draw_in_kernels(data.coordinates, [decoder]), theirs)


# Where each adapter's classes are, by its package.
MODULES = {
    "albumentations": (A, albumentations_pytorch),
    "timm.data": (timm, policies, random_erasing),
    "torch": (torch.nn,),
    "torchvision.transforms": (T, v2),
}
# The catalogue lacks conversions. These take tensors, and the others need no arguments.
TENSOR_ARGUMENTS = {
    "ConvertImageDtype": [torch.float32],
    "Normalize": [MEAN, STD],
    "ToDtype": [torch.float32],
    "ToPILImage": [],
}


def list_compiled_classes():
    for adapter in ADAPTERS:
        for name in (*adapter.readers, *adapter.containers):
            found = {getattr(module, name, None) for module in MODULES[adapter.package]} - {None}
            classes = [cls for cls in found if cls.__module__.startswith(adapter.package)]
            assert classes, f"Add the module that holds {name} to MODULES"
            yield from classes


def list_examples(cls):
    """Return transforms of this class with their forms: the catalogue's, or else a default one."""
    if examples := [(it.make(), it.form) for it in CATALOGUE if it.build.func is cls]:
        return examples
    if cls.__module__.startswith("albumentations"):
        return [(cls(), "array")]
    arguments = TENSOR_ARGUMENTS.get(cls.__name__)
    return [(cls(), "pil") if arguments is None else (cls(*arguments), "float")]


def is_random(transform, form, image):
    first, *others = draw_in_library(transform, form, image, count=50)
    return not all(np.array_equal(first, other) for other in others)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_every_random_transform_has_a_case(data):
    """A new class that cannot be built without arguments fails too, until it has an example."""
    image = data.photos.images[0][:60, :70]
    without_case = set(list_compiled_classes()) - {type(case.transform) for case in CASES}

    missing = {
        f"{cls.__module__}.{cls.__name__}"
        for cls in without_case
        if any(is_random(transform, form, image) for transform, form in list_examples(cls))
    }

    assert missing == set()
