"""A transform runs in its library if it has no reading, or if it fails the parity check."""

import threading

import albumentations as A
import cv2
import numpy as np
import pytest
import timm.data.auto_augment as policies
import torch
import torchvision.transforms as T
from PIL import ImageOps
from support.loading import apply_to_pil, assert_same, list_runs, make_loader
from torchvision.transforms import v2

from ffcv_bridge.adapters.calling.fixed_quantile import fixing_quantile


class Subclass(T.Resize):
    def forward(self, image):
        return super().forward(image).rotate(90)


def hook(module):
    module.register_forward_hook(lambda module, inputs, image: image.rotate(90))
    return module


def alter(transform, **attributes):
    vars(transform).update(attributes)
    return transform


def explain_last(data, steps):
    loader = make_loader(data.small, steps, 1)
    steps = [step for step in loader.explain().steps if step.field == "image" and not step.inside]
    return steps[-1], loader


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([T.Resize((9, 9), T.InterpolationMode.HAMMING)], "interpolation='hamming'"),
        ([T.Pad(-2)], "padding=-2"),
        ([Subclass((9, 9))], "subclassed"),
        ([hook(T.Resize((9, 9)))], "hooked"),
        ([T.RandomApply([hook(T.Resize((9, 9)))], 1)], "hooked"),
        ([T.RandomApply([T.Grayscale()], 1)], "number of channels"),
        ([T.ToTensor(), T.RandomApply([T.ConvertImageDtype(torch.half)], 1)], "change the type"),
        ([T.PILToTensor(), T.ConvertImageDtype(torch.double), T.RandomInvert(1)], "float64"),
        ([T.ToTensor(), T.Normalize(torch.rand(3, 32, 32), [1.0])], "one number for each channel"),
        ([lambda image: image.convert("RGBA"), T.Resize((9, 9))], "PIL RGBA"),
        ([alter(policies.AugmentOp("Invert", 1), aug_fn=lambda image, **_: image)], "replaced"),
    ],
)
def test_what_is_not_understood_runs_in_its_library(data, steps, reason):
    step, loader = explain_last(data, steps)

    images, _ = next(iter(loader))

    assert step.runs == "python"
    assert reason in step.reason
    (expected,) = apply_to_pil(T.Compose(steps), data.small.images[:1])
    assert_same(np.asarray(images).reshape(expected.shape), expected)


def test_a_librarys_own_subclass_is_not_called_altered(data):
    assert issubclass(A.Lambda, A.NoOp)

    assert "no kernel" in explain_last(data, [A.Lambda()])[0].reason


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([A.Affine(fit_output=True)], "fit_output"),
        ([A.CoarseDropout(fill="inpaint_ns")], "inpaint_ns"),
        ([A.Normalize(normalization="image")], "normalization"),
        ([A.Normalize(), A.Resize(9, 9)], "put it before Normalize"),
        ([alter(A.ColorJitter(), hue=None)], "hue=None"),
    ],
)
def test_albumentations_settings_without_a_kernel_are_named(data, steps, reason):
    step, _ = explain_last(data, steps)

    assert step.runs == "python"
    assert reason in step.reason


def keep_red(transform, params, image):
    return {"image": image[:, :, [0] * 3]}


def draw_twice_as_far(degrees):
    return 2 * float(torch.empty(1).uniform_(*degrees))


@pytest.mark.parametrize(
    ("transform", "owner", "name", "replacement"),
    [
        (T.RandomHorizontalFlip(0.1), T.functional, "hflip", ImageOps.flip),
        (T.RandomRotation(20), T.RandomRotation, "get_params", staticmethod(draw_twice_as_far)),
        (T.RandomApply([T.RandomInvert(0.2)], 0.2), T.functional, "invert", ImageOps.mirror),
        (
            T.RandomOrder([T.Pad(2), T.RandomInvert(1)]),
            T.RandomOrder,
            "__call__",
            lambda _, image: image,
        ),
        (T.RandAugment(), T.functional, "equalize", ImageOps.invert),
        (v2.CenterCrop(9), v2.CenterCrop, "forward", lambda _, image: image.resize((9, 8))),
        (policies.rand_augment_transform("rand", {}), ImageOps, "autocontrast", ImageOps.invert),
        (A.ToGray(), A.ToGray, "apply_with_params", keep_red),
        (
            A.Affine(rotate=(5, 9), interpolation=cv2.INTER_NEAREST),
            A.Affine,
            "_get_shear_params",
            lambda _: {"x": 9, "y": 0},
        ),
    ],
)
def test_a_release_that_changes_a_transform_is_noticed(
    data, monkeypatch, transform, owner, name, replacement
):
    assert "python" not in list_runs(make_loader(data.small, [transform], 1))
    monkeypatch.setattr(owner, name, replacement)

    loader = make_loader(data.small, [transform], 1)

    reasons = [step.reason for step in loader.explain().steps if step.runs == "python"]
    assert len(reasons) == 1
    assert "differs from our kernel" in reasons[0]


def shift_where(is_affected, amount=2):
    """Return a patch that slightly changes the result pixels that `is_affected(input)` selects."""

    def change(image, result):
        shifted = np.where(result < 128, result + np.uint8(amount), result - np.uint8(amount))
        return np.where(is_affected(image, result), shifted, result)

    return change


def is_grey(image, _):
    return np.ptp(image, axis=2, keepdims=True) == 0


def is_hard_edge(image, _):
    return np.abs(image.astype(int) - np.roll(image, 1, axis=1)) == 255


def is_flat(image, _):
    neighbours = [np.roll(image, step, axis) for step in (1, 2, 3) for axis in (0, 1)]
    return np.all(np.equal(neighbours, image), axis=(0, 3))[..., None]


def is_corner(_, result):
    return np.arange(result.size).reshape(result.shape) == 0


BRIGHTEN, RESIZE = A.RandomBrightnessContrast(), A.Resize(24, 24)
SMALL_CHANGES = {
    "greys": (BRIGHTEN, shift_where(is_grey)),
    "black": (BRIGHTEN, shift_where(lambda image, _: image.max(axis=2, keepdims=True) == 0)),
    "white": (BRIGHTEN, shift_where(lambda image, _: image.min(axis=2, keepdims=True) == 255)),
    "saturated": (
        BRIGHTEN,
        shift_where(lambda image, _: np.ptp(image, axis=2, keepdims=True) == 255),
    ),
    "hard edges": (BRIGHTEN, shift_where(is_hard_edge)),
    "flat regions": (BRIGHTEN, shift_where(is_flat)),
    "one value": (BRIGHTEN, shift_where(is_corner)),
    "a copy that is off by one": (A.VerticalFlip(), shift_where(is_corner, 1)),
    "enlarging": (RESIZE, shift_where(lambda image, _: max(image.shape) < 24, 3)),
    "stretching": (RESIZE, shift_where(lambda image, _: image.shape[0] > 24 > image.shape[1], 3)),
    "shrinking": (A.Resize(400, 400), shift_where(lambda image, _: min(image.shape[:2]) > 400, 3)),
    "padding": (A.PadIfNeeded(40, 40), shift_where(lambda image, result: image.size < result.size)),
}


@pytest.mark.parametrize(("transform", "change"), SMALL_CHANGES.values(), ids=SMALL_CHANGES)
def test_a_small_change_in_a_special_case_is_noticed(data, monkeypatch, transform, change):
    assert "python" not in list_runs(make_loader(data.small, [transform], 1))
    apply = type(transform).apply_with_params

    def changed(self, params, image):
        return {"image": change(image, apply(self, params, image=image)["image"])}

    monkeypatch.setattr(type(transform), "apply_with_params", changed)

    step, _ = explain_last(data, [transform])

    assert step.runs == "python"
    assert "its pixels are not the same" in step.reason


def test_a_release_whose_draws_cannot_be_fixed_runs_in_its_library(data, monkeypatch):
    transform = A.RandomCrop(9, 9)
    monkeypatch.setattr(A.BasicTransform, "set_random_state", lambda self, one_generator: None)

    step, loader = explain_last(data, [transform])

    assert "cannot be checked" in step.reason
    assert len({next(iter(loader))[0].tobytes() for _ in range(3)}) == 3


def test_a_release_without_generators_of_its_own_runs_whole_in_its_library(data, monkeypatch):
    transform = A.Compose([A.CenterCrop(9, 9), A.CoarseDropout(p=0)])
    for cls in (A.BasicTransform, A.BaseCompose):
        monkeypatch.delattr(cls, "set_random_state")
    monkeypatch.delattr(A.Compose, "__setstate__", raising=False)

    step, _ = explain_last(data, [transform])

    assert (step.name, step.runs) == ("Compose", "python")
    assert "from release 1.4.21 on" in step.reason


def test_fixed_quantile_rngs_affect_no_other_thread_and_are_removed():
    real, elsewhere = policies.random, []

    def draw():
        return policies.random.random(), policies.np.random.uniform(), float(torch.rand(1))

    with fixing_quantile(0.25, [policies.__name__]):
        thread = threading.Thread(target=lambda: elsewhere.extend(draw()))
        thread.start()
        thread.join()
        assert draw() == (0.25, 0.25, 0.25)

    assert len(set(elsewhere) - {0.25}) == 3
    assert (policies.random, policies.np) == (real, np)
