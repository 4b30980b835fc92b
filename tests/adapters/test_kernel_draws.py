"""Compiled steps draw from their library's joint distribution.

The parity check fixes all draws to one quantile, so it cannot tell a shared draw from two
independent ones. Here each random transform runs many times on one probe image, in our kernels
and in its library, and `support.distributions` compares the two sets of outputs.
"""

import random

import albumentations as A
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
from support.catalogue import CATALOGUE, DRAW_CASES
from support.distributions import NOISE, find_differences
from support.loading import MEAN, STD, list_runs, make_loader
from support.releases import MISSING_CLASSES
from timm.data import random_erasing
from torchvision.transforms import v2

from ffcv_bridge.adapters.registry import ADAPTERS

pytestmark = pytest.mark.slow

DRAWS = 1500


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


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=case.marks) for case in DRAW_CASES]
)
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
            assert classes or name in MISSING_CLASSES, (
                f"Add the module that holds {name} to MODULES"
            )
            yield from classes


def list_examples(cls):
    """Return transforms of this class with their forms: the catalogue's, or else a default one."""
    if examples := [(case.make(), case.form) for case in CATALOGUE if case.build.func is cls]:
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
    without_case = set(list_compiled_classes()) - {type(case.transform) for case in DRAW_CASES}

    missing = {
        f"{cls.__module__}.{cls.__name__}"
        for cls in without_case
        if any(is_random(transform, form, image) for transform, form in list_examples(cls))
    }

    assert missing == set()
