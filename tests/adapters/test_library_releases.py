"""Any release of albumentations works: it is compiled faithfully, or it runs in the library.

These tests use only what every release from 1.3.1 on has. `make test-oldest` also runs them on
releases that are older than the oldest declared one.
"""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from support.loading import assert_same, collect, load_only, make_loader
from support.scenes import CLASSES, SCENES

from ffcv_bridge import Decode, Joint

CAN_BE_CHECKED = hasattr(A.BasicTransform, "set_random_state")


def call_library(transform, images):
    random.seed(0)
    if CAN_BE_CHECKED:
        transform.set_random_state(np.random.default_rng(0), random.Random(1))
    return [np.asarray(transform(image=image)["image"]) for image in images]


def list_reasons(loader):
    return [step.reason for step in loader.explain().steps if step.runs == "python"]


def invert(image, **_):
    return 255 - image


@pytest.mark.slow
def test_fixed_steps_give_the_librarys_values(data):
    steps = [A.CenterCrop(20, 24), A.HorizontalFlip(p=1), A.Normalize(), ToTensorV2()]
    loader = make_loader(data.small, [A.Compose(steps)])

    images = collect(loader)

    assert_same(
        np.stack(list(images.values())), np.stack(call_library(A.Compose(steps), data.small.images))
    )
    expected = [] if CAN_BE_CHECKED else ["albumentations is compiled from release 1.4.21 on"]
    assert list_reasons(loader) == expected


RANDOM = {
    "crop": lambda: A.Compose([A.Resize(64, 64), A.RandomCrop(40, 40)]),
    "affine": lambda: A.Affine(rotate=(-40, 40), p=1),
    "dropout": lambda: A.Compose([A.InvertImg(p=1), A.CoarseDropout(p=1)]),  # Scenes are black.
    "jitter": lambda: A.ColorJitter(p=1),
    "one-of": lambda: A.OneOf([A.GaussNoise(), A.Rotate()], p=1),
    "some-of": lambda: A.Compose([A.SomeOf([A.Rotate(p=1), A.ShiftScaleRotate(p=1)], 1, p=1)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("in_joint", [False, True])
@pytest.mark.parametrize("build", RANDOM.values(), ids=RANDOM)
def test_draws_differ_between_samples_and_epochs_and_follow_the_seed(data, build, in_joint):
    def load_two_epochs():
        joint = Joint(build())
        pipelines = {"image": [joint.image], "mask": [Decode(), joint.mask]}
        if in_joint:
            loader = load_only(data.scenes, pipelines, 8, indices=[2] * 8)
        else:
            loader = make_loader(data.copies, [build()], indices=range(8))
        with loader:
            assert all(list_reasons(loader))
            return [
                [np.asarray(image).tobytes() for image in next(iter(loader))[0]] for _ in range(2)
            ]

    first, second = load_two_epochs()

    assert min(len(set(first)), len(set(second))) > 4
    assert sum(one != other for one, other in zip(first, second, strict=True)) > 4
    assert load_two_epochs() == [first, second]


def test_masks_boxes_and_keypoints_follow_the_image(data):
    joint = Joint(
        A.Compose(
            [A.RandomCrop(48, 48), A.HorizontalFlip(), A.ToFloat(), ToTensorV2()],
            A.BboxParams("pascal_voc", label_fields=["labels"]),
            A.KeypointParams("xy"),
        )
    )
    pipelines = {"image": [joint.image], "mask": [Decode(), joint.mask], "boxes": [joint.boxes]}
    pipelines |= {"labels": [joint.labels], "keypoints": [joint.keypoints]}
    seen = 0

    for image, mask, boxes, labels, points in zip(
        *next(iter(load_only(data.scenes, pipelines))), strict=True
    ):
        assert torch.equal((image[0] * 255).round().byte(), mask)
        for (left, top, right, bottom), label in zip(boxes.round().int(), labels, strict=True):
            value = int(CLASSES[SCENES[2].labels.index(label) + 1])
            assert (mask[top:bottom, left:right] == value).all()
            seen += 1
        assert all(mask[int(y), int(x)] for x, y, _ in points)
    assert seen > 8


CHOICES = {
    # Before 2.0.6 these two weight their children by `p` and force them. Later ones do neither.
    "some-of": lambda other: A.SomeOf([A.VerticalFlip(p=0.9), other(p=0.1)], 1, p=1),
    "forced-some-of": lambda other: A.OneOf([A.SomeOf([other(p=0.8)], 1, p=0.3)], p=1),
    # 1.3.1 ignores the `p` of a Sequential.
    "sequential": lambda other: A.Sequential([other(p=1)], p=0.3),
}


@pytest.mark.parametrize(
    "other", [A.HorizontalFlip, lambda p: A.Lambda(invert, p=p)], ids=["kernel", "no-kernel"]
)
@pytest.mark.parametrize("build", CHOICES.values(), ids=CHOICES)
def test_choices_have_the_librarys_probabilities(data, build, other):
    image, count = data.copies.images[0], 1000
    outcomes = image, image[::-1], image[:, ::-1], invert(image)

    def find_odds(images):
        return [
            np.mean([np.array_equal(result, outcome) for result in images]) for outcome in outcomes
        ]

    loader = make_loader(data.copies, [build(other)], count, indices=[0] * count)

    expected = find_odds(call_library(build(other), [image] * count))
    assert find_odds(next(iter(loader))[0]) == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize(
    "build",
    [
        lambda: A.HueSaturationValue((9, 9), (25, 25), (0, 0), p=1),  # 1.4.24 tints greys.
        lambda: A.Affine(rotate=(17, 17), p=1),  # Older OpenCV rounds positions to 1/32 pixel.
        lambda: A.Resize(47, 71),
    ],
    ids=["hue", "warp", "resize"],
)
def test_greys_and_hard_edges_are_within_the_documented_tolerance(data, build):
    loader = load_only(data.scenes, {"image": [build()]}, 1)

    for (images,), expected in zip(
        loader, call_library(build(), [scene.image for scene in SCENES]), strict=True
    ):
        assert np.abs(images[0].astype(int) - expected).max() <= 1
