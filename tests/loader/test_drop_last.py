"""By default, only a shuffled order loses its short last batch."""

import pickle

import pytest
from ffcv.loader import OrderOption
from torch.utils import data as torch_data

from ffcv_bridge import Loader

POSITIONS = range(64)


def load_labels(data, **arguments):
    return Loader(data.copies.path, 10, pipelines={"image": None}, **arguments)


def count(loader):
    sizes = [len(labels) for (labels,) in loader]
    assert len(sizes) == len(loader)
    return sum(sizes)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, 64),
        ({"sampler": list(reversed(POSITIONS))}, 64),
        ({"sampler": torch_data.SequentialSampler(POSITIONS)}, 64),
        ({"sampler": torch_data.DistributedSampler(POSITIONS, 2, 0, shuffle=False)}, 32),
        ({"order": OrderOption.RANDOM, "drop_last": False}, 64),
        ({"drop_last": True}, 60),
        ({"order": OrderOption.RANDOM}, 60),
        ({"order": OrderOption.QUASI_RANDOM}, 60),
        ({"sampler": torch_data.RandomSampler(POSITIONS)}, 60),
        ({"sampler": torch_data.WeightedRandomSampler([1] * 64, 64)}, 60),
        ({"sampler": torch_data.DistributedSampler(POSITIONS, 2, 0)}, 30),
    ],
)
def test_samples_in_an_epoch(data, arguments, expected):
    loader = load_labels(data, **arguments)

    assert count(loader) == count(pickle.loads(pickle.dumps(loader))) == expected


def test_the_default_follows_a_new_order_until_it_is_assigned(data):
    loader = load_labels(data, order=OrderOption.RANDOM)

    loader.traversal_order = OrderOption.SEQUENTIAL
    assert (loader.drop_last, count(loader)) == (False, 64)
    loader.sampler = torch_data.RandomSampler(POSITIONS)
    assert (count(loader), loader.drop_last) == (60, True)
    loader.drop_last = False
    assert count(loader) == 64
