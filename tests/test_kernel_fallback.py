"""What is not understood, or what the installed library does otherwise, runs in that library."""

import threading

import albumentations as A
import numpy as np
import pytest
import timm.data.auto_augment as policies
import torch
import torchvision.transforms as T
from PIL import ImageOps
from support.loading import apply_to_pil, assert_same, list_runs, make_loader
from torchvision.transforms import v2

from ffcv_bridge.adapters.dice import loading_dice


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
    return [step for step in loader.explain().steps if step.field == "image"][-1], loader


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([T.Resize((9, 9), T.InterpolationMode.HAMMING)], "interpolation='hamming'"),
        ([T.Pad(-2)], "padding=-2"),
        ([Subclass((9, 9))], "subclassed"),
        ([hook(T.Resize((9, 9)))], "hooked"),
        ([T.RandomApply([hook(T.Resize((9, 9)))], 1)], "hooked"),
        ([T.RandomApply([T.Grayscale()], 1)], "number of channels"),
        ([T.ToTensor(), T.RandomApply([T.Normalize([1], [2])], 1)], "every sample takes it"),
        ([T.PILToTensor(), T.ConvertImageDtype(torch.double), T.RandomInvert(1)], "float64"),
        ([T.ToTensor(), T.Normalize(torch.rand(3, 32, 32), [1.0])], "one number for each channel"),
        ([lambda image: image.convert("RGBA"), T.Resize((9, 9))], "PIL RGBA"),
        ([alter(policies.AugmentOp("Invert", 1), aug_fn=lambda it, **_: it)], "replaced"),
    ],
)
def test_what_is_not_understood_runs_in_its_library(data, steps, reason):
    step, loader = explain_last(data, steps)

    images, _ = next(iter(loader))

    assert step.runs == "python"
    assert reason in step.reason
    (expected,) = apply_to_pil(T.Compose(steps), data.small.images[:1])
    assert_same(np.asarray(images).reshape(expected.shape), expected)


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


def draw_twice_as_far(degrees):
    return 2 * float(torch.empty(1).uniform_(*degrees))


@pytest.mark.parametrize(
    ("transform", "owner", "name", "replacement"),
    [
        (T.RandomHorizontalFlip(0.1), T.functional, "hflip", ImageOps.flip),
        (T.RandomRotation(20), T.RandomRotation, "get_params", staticmethod(draw_twice_as_far)),
        (T.RandomApply([T.RandomInvert(0.2)], 0.2), T.functional, "invert", ImageOps.mirror),
        (T.RandomOrder([T.Pad(2), T.RandomInvert(1)]), T.RandomOrder, "__call__", lambda _, it: it),
        (T.RandAugment(), T.functional, "equalize", ImageOps.invert),
        (v2.CenterCrop(9), v2.CenterCrop, "transform", lambda _, it, params: it.resize((9, 8))),
        (policies.rand_augment_transform("rand", {}), ImageOps, "autocontrast", ImageOps.invert),
        (A.ToGray(), A.augmentations.pixel.functional, "to_gray", lambda it, *_: it[:, :, [0] * 3]),
        (A.Affine(rotate=(5, 9)), A.Affine, "_get_shear_params", lambda _: {"x": 9, "y": 0}),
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


def test_loaded_dice_reach_no_other_thread_and_are_put_away():
    real, elsewhere = policies.random, []

    def draw():
        return policies.random.random(), policies.np.random.uniform(), float(torch.rand(1))

    with loading_dice(0.25, [policies.__name__]):
        thread = threading.Thread(target=lambda: elsewhere.extend(draw()))
        thread.start()
        thread.join()
        assert draw() == (0.25, 0.25, 0.25)

    assert len(set(elsewhere) - {0.25}) == 3
    assert (policies.random, policies.np) == (real, np)
