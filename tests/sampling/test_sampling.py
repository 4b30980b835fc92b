"""Samplers, custom orders and sizes that change between epochs."""

import itertools
import random
import sys

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import OrderOption
from ffcv.traversal_order import QuasiRandom, Random
from ffcv.traversal_order.base import TraversalOrder
from support.loading import make_loader
from torch.utils import data as samplers
from torchvision.transforms import v2


def list_labels(batches):
    return [label for _, labels in batches for label in labels.tolist()]


def make_weighted(**arguments):
    return samplers.WeightedRandomSampler([0] * 90 + [1] * 9 + [9], 150, **arguments)


class Shuffled(TraversalOrder):
    def sample_order(self, epoch):
        return random.sample(list(self.indices), len(self.indices))


@pytest.mark.parametrize(("drop_last", "batches"), [(True, 18), (False, 19)])
def test_a_weighted_sampler_repeats_samples_with_new_draws(data, drop_last, batches):
    steps = [T.RandomResizedCrop(16), T.ColorJitter(0.5, 0.5)]
    loader = make_loader(data.small, steps, sampler=make_weighted(), drop_last=drop_last)

    epoch = list(loader)

    labels = list_labels(epoch)
    assert len(loader) == len(epoch) == batches
    assert set(labels) == set(range(90, 100))
    assert 55 < labels.count(99) < 95
    assert len({image.tobytes() for images, _ in epoch for image in images}) == len(labels)


def test_a_sampler_yields_positions_in_indices_and_len_follows_it(data):
    sampler = samplers.SubsetRandomSampler([0, 2, 3])
    loader = make_loader(data.small, [], 2, sampler=sampler, indices=[50, 60, 70, 80])
    assert (len(loader), sorted(list_labels(loader))) == (2, [50, 70, 80])

    sampler.indices = [1]

    assert (len(loader), list_labels(loader)) == (1, [60])


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"sampler": make_weighted()},
        lambda: {"sampler": make_weighted(generator=torch.Generator().manual_seed(1))},
        lambda: {"sampler": samplers.RandomSampler(range(100))},
        lambda: {"sampler": samplers.DistributedSampler(range(100), 2, 1)},
        lambda: {"order": Shuffled},
    ],
)
def test_orders_resume_and_leave_the_programs_generators_alone(data, make):
    states = torch.get_rng_state(), random.getstate()
    loader, resumed = (make_loader(data.small, [], seed=seed, **make()) for seed in (3, 4))
    first, batches = list_labels(loader), iter(loader)
    start = list_labels([next(batches)])

    resumed.load_state_dict(loader.state_dict())

    rest = list_labels(batches)
    assert first != start + rest
    assert [list_labels(resumed), list_labels(resumed)] == [rest, list_labels(loader)]
    assert states[0].equal(torch.get_rng_state())
    assert states[1] == random.getstate()


def test_a_samplers_own_seed_counts(data):
    def draw(own, seed):
        sampler = make_weighted(generator=torch.Generator().manual_seed(own))
        return list_labels(make_loader(data.small, [], sampler=sampler, seed=seed))

    assert draw(1, None) == draw(1, None)
    assert draw(1, 0) != draw(2, 0)


def test_a_sampler_gets_the_epoch_unless_the_user_sets_it(data):
    sampler = samplers.DistributedSampler(range(100), 2, 0)
    loader, epochs = make_loader(data.small, [], sampler=sampler), []

    for told in (None, None, 7, None):
        if told:
            sampler.set_epoch(told)
        assert list_labels(loader) == list(sampler)
        epochs.append(sampler.epoch)

    assert epochs == [0, 1, 7, 7]


def test_a_custom_traversal_order_works_as_a_class_and_as_an_instance(data):
    class Backwards(TraversalOrder):
        def sample_order(self, epoch):
            return list(self.indices[::-1])

    instance = Backwards(make_loader(data.small, []))

    for order in (Backwards, instance):
        assert list_labels(make_loader(data.small, [], order=order)) == list(range(99, -1, -1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": [1], "order": OrderOption.RANDOM}, "Leave one of them out"),
        ({"sampler": iter([1])}, "iterable again at each epoch"),
        ({"sampler": [100]}, "The sampler holds 100, which is out of range"),
        ({"sampler": samplers.BatchSampler(range(8), 4, True)}, "a flat sequence"),
        ({"order": samplers.RandomSampler(range(8))}, "goes in sampler="),
    ],
)
def test_misuse_gets_a_clear_error(data, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_loader(data.small, [], **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (T.RandomResizedCrop, "size"),
        (v2.RandomResizedCrop, "size"),
        (A.RandomResizedCrop, "size"),
        (RandomResizedCropRGBImageDecoder, "output_size"),
        (lambda size: CenterCropRGBImageDecoder(size, 0.9), "output_size"),
    ],
)
def test_a_size_can_change_between_epochs(data, make, setting, compile):
    crop = make((16, 16))
    steps = [crop, F.Cutout(4), F.ImageMixup(1, True), F.ToTensor(), F.ToTorchImage()]
    loader = make_loader(data.photos, steps, compile=compile)

    for side in (16, 64, 24):
        setattr(crop, setting, (side, side))

        assert {images.shape for images, _ in loader} == {(8, 3, side, side)}


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("order", [*OrderOption, Shuffled])
def test_samples_and_length_follow_new_indices(data, order, os_cache):
    loader = make_loader(data.small, [], 2, order=order, os_cache=os_cache)
    list(loader)

    loader.indices = np.arange(5, 8)

    assert len(loader) == 2
    assert sorted(list_labels(loader)) == [5, 6, 7]


class FirstHalf(TraversalOrder):
    def __init__(self, loader):
        super().__init__(loader)
        self.half = self.indices[: len(self.indices) // 2]

    def sample_order(self, epoch):
        return self.half


def test_samples_and_length_follow_a_new_order_sampler_or_seed(data):
    loader = make_loader(data.small, [], 10, sampler=[1, 2])

    loader.traversal_order = FirstHalf(loader)
    assert (len(loader), list_labels(loader)) == (5, list(range(50)))

    loader.sampler = [7, 8, 9]
    assert (len(loader), list_labels(loader)) == (1, [7, 8, 9])

    loader.traversal_order = QuasiRandom(loader)
    loader.indices = range(20)
    assert (len(loader), sorted(list_labels(loader))) == (2, list(range(20)))

    loader.traversal_order, loader.seed = Random(loader), 5
    loader.set_epoch(0)
    assert list_labels(loader) == np.random.default_rng(5).permutation(20).tolist()


@pytest.mark.parametrize(
    ("order", "indices", "message"),
    [(FirstHalf, [98, 99], "no longer in the loader's"), (Shuffled, [100], "out of range")],
)
def test_new_indices_that_cannot_be_followed_are_refused(data, order, indices, message):
    loader = make_loader(data.small, [], order=order)

    loader.indices = indices

    with pytest.raises(ValueError, match=message):
        iter(loader)


def test_a_sampler_that_is_assigned_along_with_an_order_is_never_ignored(data):
    loader = make_loader(data.small, [], shuffle=True)

    loader.traversal_order = "sequential"
    loader.sampler = [7, 3]
    assert list_labels(loader) == [7, 3]

    loader.traversal_order = "random"
    loader.sampler = [5]
    with pytest.raises(ValueError, match="both set the order"):
        iter(loader)


def test_the_dataset_follows_a_list_of_new_indices(data):
    loader = make_loader(data.small, [])

    loader.indices = [7, 3]

    assert [label for _, label in loader.dataset] == [7, 3]


def test_a_filtered_loader_has_the_order_that_was_assigned(data):
    loader = make_loader(data.small, [], shuffle=True)

    loader.traversal_order = "sequential"

    assert list_labels(loader.filter("label", lambda label: label < 20)) == list(range(20))


@pytest.mark.parametrize(("name", "value"), [("batch_size", 0), ("batch_size", 4.0), ("seed", 0.5)])
def test_an_assigned_number_is_checked_as_the_argument_is(data, name, value):
    loader = make_loader(data.small, [])

    setattr(loader, name, value)

    with pytest.raises(ValueError, match=f"{name} must be a whole number"):
        iter(loader)


class Endless(samplers.Sampler):
    def __iter__(self):
        return itertools.cycle(range(100))


class EndlessWithALength(Endless):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


class EndlessOrder(TraversalOrder):
    def sample_order(self, epoch):
        return itertools.repeat(0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"sampler": Endless()},
        {"sampler": EndlessWithALength(100)},
        {"sampler": EndlessWithALength(sys.maxsize)},
        {"sampler": samplers.RandomSampler(range(100), True, 10**12)},
        {"order": EndlessOrder},
        {"indices": itertools.repeat(0)},
    ],
)
def test_an_endless_order_is_refused(data, arguments):
    with pytest.raises(ValueError, match=r"limit of [\d,]+ entries, and may be endless"):
        make_loader(data.small, [], **arguments)
