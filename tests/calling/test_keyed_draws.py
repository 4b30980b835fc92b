"""Draws depend only on the seed, epoch, sample, repeat count and step."""

import random
import threading

import albumentations as A
import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
from ffcv.loader import OrderOption
from support.loading import collect, in_python, make_loader
from timm.data import create_transform

from ffcv_bridge import wrap


class OwnGenerators:
    """Holds its own RNGs, whose copies would replay one stream in every worker and every epoch."""

    def __init__(self):
        self.modern, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.philox = np.random.Generator(np.random.Philox(0))
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)

    def __call__(self, _):
        own = [rng.random() for rng in (self.modern, self.legacy, self.philox, self.python)]
        return np.array([*own, torch.rand((), generator=self.torch, dtype=torch.double)])


def draw_globally(_):
    return np.array([random.random(), np.random.rand(), torch.rand((), dtype=torch.double)])


def hold_a_lock(transform):
    lock = threading.Lock()

    def locked(sample):
        with lock:
            return transform(sample)

    return locked


def hide(augment):
    return wrap(lambda array: augment(image=array)["image"], input="numpy")


RECIPES = {
    "compiled": lambda: [T.RandomResizedCrop(16), T.RandomHorizontalFlip()],
    "torchvision": lambda: [T.ColorJitter(0.4, 0.4), T.RandomRotation(30)],
    "timm": lambda: [create_transform(16, is_training=True, auto_augment="rand-m9", re_prob=1)],
    "albumentations": lambda: [
        A.Compose([A.Affine(rotate=(-30, 30), p=1), A.GaussNoise()], seed=1)
    ],
    "torchvision-python": lambda: [
        in_python(T.Compose([T.ColorJitter(0.4), T.RandomRotation(30)]))
    ],
    "timm-python": lambda: [in_python(create_transform(16, is_training=True, auto_augment="rand"))],
    "albumentations-python": lambda: [
        in_python(A.Compose([A.Affine(rotate=(-30, 30), p=1), A.GaussNoise()], seed=1))
    ],
    "albumentations-in-a-closure": lambda: [hide(A.Compose([A.GaussNoise(p=1)], seed=1))],
    "kornia": lambda: [K.RandomRotation(30, p=1), K.ColorJiggle(0.4, 0.4)],
    "ffcv": lambda: [
        RandomResizedCropRGBImageDecoder((32, 32)),
        F.RandomHorizontalFlip(),
        F.RandomTranslate(2),
        F.Cutout(4),
    ],
    "global-generators": lambda: [draw_globally],
    "own-generators": lambda: [OwnGenerators()],
    "main-process": lambda: [hold_a_lock(draw_globally)],
    "main-process-albumentations": lambda: [hold_a_lock(hide(A.GaussNoise(p=1)).transform)],
}


def read_epoch(loader):
    return {index: image.tobytes() for index, image in collect(loader).items()}


@pytest.mark.slow
@pytest.mark.parametrize("build", RECIPES.values(), ids=RECIPES)
def test_batches_depend_on_the_seed_and_the_epoch_alone(data, build):
    loader = make_loader(data.copies, build(), indices=range(20))
    first, second = read_epoch(loader), read_epoch(loader)

    arguments = {"num_workers": 1, "order": OrderOption.RANDOM, "os_cache": False}
    other = read_epoch(make_loader(data.copies, build(), 3, indices=range(5, 30), **arguments))
    reseeded = read_epoch(make_loader(data.copies, build(), indices=range(20), seed=1))

    assert all(other[index] == first[index] for index in range(5, 20))
    assert len({*first.values(), *second.values(), *reseeded.values()}) >= 58


@pytest.mark.slow
@pytest.mark.parametrize("build", RECIPES.values(), ids=RECIPES)
def test_repeats_of_one_sample_differ(data, build):
    ((images, _),) = make_loader(data.copies, build(), indices=[3] * 8)

    assert len({np.asarray(image).tobytes() for image in images}) == 8


@pytest.mark.parametrize(
    "flip",
    [
        T.RandomHorizontalFlip(),
        A.HorizontalFlip(),
        F.RandomHorizontalFlip(),
        K.RandomHorizontalFlip(),
    ],
)
def test_two_steps_draw_independently(data, flip):
    images = collect(make_loader(data.copies, [flip, flip], 64)).values()

    assert 20 <= sum(np.array_equal(image, data.copies.images[0]) for image in images) <= 44


@pytest.mark.parametrize("transform", [draw_globally, OwnGenerators()])
def test_generators_are_independent_of_each_other(data, transform):
    ((draws, _),) = make_loader(data.small, [transform], 500, indices=[0] * 500)

    correlations = np.corrcoef(draws.T) - np.eye(draws.shape[1])
    assert abs(correlations).max() < 0.2
    assert abs(draws.mean(axis=0) - 0.5).max() < 0.06


class Noise(torch.nn.Module):
    def forward(self, batch):
        return batch + torch.rand(batch.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [*(build() for build in RECIPES.values()), [F.ToTensor(), F.ToTorchImage(), Noise()]],
)
def test_the_training_program_draws_as_if_there_were_no_loader(data, steps):
    def seed_all():
        random.seed(7), np.random.seed(7), torch.manual_seed(7)

    seed_all()
    expected = [draw_globally(None) for _ in range(8)]
    threads = torch.get_num_threads()

    seed_all()
    drawn = [draw_globally(None) for _ in make_loader(data.copies, steps)]

    np.testing.assert_array_equal(drawn, expected)
    assert torch.get_num_threads() == threads
