"""Orders, draws and states of released versions, which every later version must reproduce.

`released.json` was recorded by running this file as a script on release 5ea950d.
"""

import hashlib
import itertools
import json
import random
import sys
from pathlib import Path

import albumentations as A
import kornia.augmentation as K
import numpy as np
import pytest
import timm
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.loader import OrderOption
from ffcv.pipeline import PipelineSpec
from packaging.version import Version
from timm.data import Mixup
from torch.utils import data as samplers
from torchvision.transforms import v2

from ffcv_bridge import Joint, Loader, Views, wrap, write

RECORD = Path(__file__).with_name("released.json")
COUNT = 2000  # This many samples fill three pages.


class Patterns:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        y, x, channel = np.ogrid[:60, :68, :3]
        return ((y * 7 + x * x + channel * 85 + index) % 256).astype(np.uint8), index


class Draws:
    """Returns a draw from each global generator, and from each of its own."""

    def __init__(self):
        self.near, self.far = random.Random(0), [{"deep": np.random.default_rng(0)}]

    def __call__(self, _):
        shared = random.random(), np.random.rand(), torch.rand(()).item()
        return np.array([*shared, self.near.random(), self.far[0]["deep"].random()])


def in_python(*steps):
    return {"image": [wrap(step, compile=False) for step in steps]}


def mix(mixer):
    joint = Joint(mixer)
    return {"image": [T.PILToTensor(), joint.image], "label": [joint.labels, torch.argmax]}


def twins(transform):
    joint = Joint(transform)
    return {"image": [joint.image], "twin": PipelineSpec("image", None, [joint.image])}


def with_boxes(*steps):
    joint = Joint(v2.Compose([*steps, v2.ToDtype(torch.float32), v2.Normalize([64], [2])]))
    boxes = PipelineSpec("label", None, [lambda _: np.array([[9, 9, 40, 40]]), joint.boxes])
    return {"image": [joint.image], "boxes": boxes}


def with_albumentations_boxes(*steps):
    joint = Joint(A.Compose(steps, A.BboxParams("pascal_voc")))
    boxes = PipelineSpec("label", None, [lambda _: np.array([[9, 9, 40, 40]]), joint.boxes])
    return {"image": [joint.image], "boxes": boxes}


# That release left these to their library. Their results do not depend on their own draws.
INVERT, NO_JITTER = A.InvertImg(p=1), A.ColorJitter(0, 0, 0, 0)
HALVE = A.RandomBrightnessContrast(0, (-0.5, -0.5))

# These only move pixels, so their results are the same on every processor.
PIPELINES = {
    "v1": lambda: {"image": [T.RandomCrop(40, padding=4), T.RandomHorizontalFlip()]},
    "v2": lambda: {"image": [v2.RandomResizedCrop(24, interpolation=0), v2.RandomInvert()]},
    "choice": lambda: {"image": [T.RandomChoice([T.RandomCrop(9), T.CenterCrop(9)])]},
    "erasing": lambda: {"image": [T.PILToTensor(), T.RandomErasing(1)]},
    "albumentations": lambda: {"image": [A.RandomCrop(30, 30), A.RandomRotate90(p=1)]},
    "views": lambda: {"image": [Views(T.RandomCrop(8), [T.RandomCrop(9), T.RandomVerticalFlip()])]},
    "ffcv": lambda: {"image": [F.RandomHorizontalFlip(), F.RandomTranslate(3), F.Cutout(5)]},
    "torchvision in Python": lambda: in_python(T.RandomChoice([T.RandomCrop(9)] * 2)),
    "albumentations in Python": lambda: in_python(A.Compose([A.RandomCrop(30, 30)])),
    "kornia": lambda: {"image": [K.RandomHorizontalFlip()]},
    "kornia on batches": lambda: {"image": [wrap(K.RandomVerticalFlip(), per_sample=False)]},
    "ffcv after kornia": lambda: {"image": [K.RandomVerticalFlip(), F.RandomTranslate(3)]},
    "ffcv after HSV": lambda: {"image": [lambda it: it.convert("HSV"), F.RandomTranslate(3)]},
    "own code": lambda: {"image": [Draws()]},
    "timm's mixer": lambda: mix(Mixup(0, 1, num_classes=COUNT)),
    "v2's mixer": lambda: mix(v2.CutMix(num_classes=COUNT)),
    "joint": lambda: twins(v2.Compose([v2.RandomCrop(20), v2.RandomHorizontalFlip()])),
    "boxes": lambda: with_boxes(v2.ToImage(), v2.RandomCrop(20), v2.RandomInvert()),
    "boxes, nested": lambda: with_boxes(v2.Compose([v2.ToImage()]), v2.RandomCrop(20)),
    "boxes, later readers": lambda: with_albumentations_boxes(
        HALVE, NO_JITTER, A.RandomCrop(30, 30), A.OneOf([INVERT], p=1), NO_JITTER, HALVE
    ),
    "choice, later readers": lambda: {
        "image": [A.OneOf([INVERT, A.RandomGridShuffle((1, 1)), A.HorizontalFlip()], p=0.8)]
    },
    "choice, only later readers": lambda: {
        "image": [A.OneOf([INVERT, A.Sequential([A.HorizontalFlip(), A.VerticalFlip()])], p=0.8)]
    },
}
ORDERS = {
    **{order.name: lambda order=order: {"order": order} for order in OrderOption},
    "a subset": lambda: {"order": OrderOption.QUASI_RANDOM, "indices": range(1900, 5, -3)},
    "a large seed": lambda: {"order": OrderOption.QUASI_RANDOM, "seed": 2**40 + 3},
    "RandomSampler": lambda: {"sampler": samplers.RandomSampler(range(COUNT))},
    "WeightedRandomSampler": lambda: {"sampler": samplers.WeightedRandomSampler([1, 2] * 9, 99)},
    "a generator": lambda: {
        "sampler": samplers.SubsetRandomSampler(range(99), torch.Generator().manual_seed(4))
    },
}
CASES = {
    **{name: lambda make=make: {"pipelines": make()} for name, make in PIPELINES.items()},
    **{name: lambda m=make: {"pipelines": {"image": None}, **m()} for name, make in ORDERS.items()},
}


def make_loader(path, name):
    return Loader(path, 8, 2, **{"seed": 7, **CASES[name]()})


def digest(batches):
    def list_arrays(value):
        if isinstance(value, tuple | list):
            return [array for part in value for array in list_arrays(part)]
        return [np.ascontiguousarray(value)]

    arrays = list_arrays(list(itertools.islice(batches, 5)))
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def record(path, name):
    loader = make_loader(path, name)
    first, batches = digest(loader), iter(loader)
    next(batches)
    return {"first": first, "state": loader.state_dict(), "rest": digest(batches)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write(Patterns(), path := tmp_path_factory.mktemp("released") / "patterns.beton", raw=True)
    return path


@pytest.mark.parametrize("name", CASES)
def test_batches_and_saved_states_are_those_of_the_release(path, name):
    if name == "timm's mixer" and Version(timm.__version__) < Version("1.0.32"):
        pytest.skip("the record is of timm 1.0.32, and earlier releases cut other boxes")
    expected, loader = json.loads(RECORD.read_text())[name], make_loader(path, name)

    assert digest(loader) == expected["first"]

    loader.load_state_dict(expected["state"])
    assert digest(loader) == expected["rest"]


if __name__ == "__main__":
    write(Patterns(), sys.argv[1], raw=True)
    lines = [f"{json.dumps(name)}: {json.dumps(record(sys.argv[1], name))}" for name in CASES]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
