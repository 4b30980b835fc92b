"""`set_epoch`, `state_dict` and `load_state_dict`."""

import itertools
import json

import numpy as np
import pytest
import torchvision.transforms as T
from ffcv.loader import OrderOption
from support.loading import collect, in_python, make_loader
from torch.utils.data import WeightedRandomSampler


def make(data, **arguments):
    steps = [T.RandomResizedCrop(8), in_python(T.ColorJitter(0.4))]
    return make_loader(data.small, steps, 16, **{"order": OrderOption.RANDOM, **arguments})


def summarise(batches):
    return [(images.tobytes(), labels.tolist()) for images, labels in batches]


@pytest.mark.slow
@pytest.mark.parametrize("consumed", [0, 2, 7])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"order": OrderOption.QUASI_RANDOM, "os_cache": False}, {"drop_last": True}],
)
def test_the_rest_of_training_is_identical(data, consumed, arguments):
    loader = make(data, seed=5, **arguments)
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, min(consumed, len(loader))))
    state = json.loads(json.dumps(loader.state_dict()))
    expected = [summarise(batches), summarise(loader)]

    resumed = make(data, seed=None, num_workers=1, **arguments)
    resumed.load_state_dict(state)

    assert resumed.state_dict() == state
    assert [summarise(resumed), summarise(resumed)] == expected
    assert len(expected[0]) == max(len(loader) - consumed, 0)


def test_a_state_between_epochs_starts_the_next(data):
    loader, resumed = make(data), make(data)
    list(loader)

    resumed.load_state_dict(loader.state_dict())

    assert summarise(resumed) == summarise(loader)


def test_what_was_consumed_is_not_loaded_again(data):
    def refuse_later_samples(label):
        assert label[0] not in range(4, 48)
        return label

    loader = make(data, order=OrderOption.SEQUENTIAL)
    list(itertools.islice(loader, 3))
    pipelines = {"image": None, "label": [refuse_later_samples]}
    resumed = type(loader)(data.small.path, 16, pipelines=pipelines, drop_last=False)

    resumed.load_state_dict(loader.state_dict())

    assert np.concatenate([labels for (labels,) in resumed]).ravel().tolist() == [*range(48, 100)]


def test_set_epoch_chooses_the_order_and_the_draws(data):
    loader = make(data)
    epochs = [summarise(loader) for _ in range(3)]

    loader.set_epoch(1)

    assert loader.state_dict()["epoch"] == 1
    assert [summarise(loader), summarise(loader)] == epochs[1:]


@pytest.mark.parametrize(("epoch", "batches"), [(0, 5), (1, 7)])
def test_set_epoch_keeps_a_loaded_position_in_that_epoch_only(data, epoch, batches):
    loader, resumed = make(data), make(data)
    list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())

    resumed.set_epoch(epoch)

    assert len(list(resumed)) == batches


def test_a_state_of_version_1_loads(data):
    loader = make(data)
    state = {
        "version": 1,
        "dataset": loader.state_dict()["dataset"],  # Depends on where the writer put each sample.
        "indices": "96bdba67cd0b5e6dc0f9e399f66b17ea",
        "order": "Random",
        "world_size": 1,
        "seed": 11,
        "epoch": 2,
        "position": 96,
    }

    loader.load_state_dict(state)

    ((_, labels),) = loader
    assert labels.tolist() == np.random.default_rng(13).permutation(100)[96:].tolist()


def test_a_state_from_another_loader_is_refused(data):
    loader = make(data)
    state = loader.state_dict()
    others = {
        "another dataset": make_loader(data.small_jpeg, [], order=OrderOption.RANDOM).state_dict(),
        "other `indices`": make(data, indices=range(50)).state_dict(),
        "another `order`": make(data, order=OrderOption.SEQUENTIAL).state_dict(),
        "Upgrade ffcv-bridge": state | {"version": 2},
        "not a loader's state": {"model": {}},
    }

    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(other)
    assert loader.state_dict() == state


def test_an_empty_state_has_no_effect(data):
    loader = make(data)
    list(loader)
    state = loader.state_dict()

    loader.load_state_dict({})

    assert loader.state_dict() == state


def save_after_two_batches(loader):
    list(itertools.islice(loader, 2))
    return loader.state_dict()


def test_a_state_of_another_quasi_random_order_is_refused(data):
    def make_paged(batch_size, **arguments):
        return make_loader(data.paged, [], batch_size, order=OrderOption.QUASI_RANDOM, **arguments)

    state, other = save_after_two_batches(make_paged(4)), make_paged(1, seed=9)
    before = other.state_dict()

    with pytest.raises(ValueError, match=r"another order.*batch_size"):
        other.load_state_dict(state)
    assert other.state_dict() == before


def test_another_batch_size_resumes_the_exact_rest_of_a_random_order(data):
    state = save_after_two_batches(make(data))
    resumed = make_loader(data.small, [], 7, order=OrderOption.RANDOM)

    resumed.load_state_dict(state)

    assert list(collect(resumed)) == np.random.default_rng(0).permutation(100)[32:].tolist()


def test_a_state_of_a_sampler_with_other_settings_is_refused(data):
    def make_weighted(weights):
        return make_loader(data.small, [], sampler=WeightedRandomSampler(weights, 100))

    other = make_weighted([1] * 50)
    other.load_state_dict(save_after_two_batches(make_weighted([1] * 100)))

    with pytest.raises(ValueError, match=r"another order.*set_epoch\(0\)"):
        iter(other)
    other.set_epoch(0)
    assert len(list(other)) == 13


@pytest.mark.parametrize("arguments", [{"order": OrderOption.RANDOM}, {"sampler": range(100)}])
def test_a_position_past_the_end_is_refused(data, arguments):
    loader = make_loader(data.small, [], **arguments)

    with pytest.raises(ValueError, match="position 101, but the epoch has 100"):  # noqa: PT012
        loader.load_state_dict(loader.state_dict() | {"position": 101})
        iter(loader)


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("order", [OrderOption.RANDOM, OrderOption.QUASI_RANDOM])
def test_any_integer_is_a_seed(data, monkeypatch, order, distributed):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "1")
    seeds = [1, -3, 2**44, 2**45 + 7, 2**64 - 1, 10**30]

    loaders = [
        make_loader(data.small, [], order=order, seed=seed, distributed=distributed)
        for seed in seeds
    ]

    orders = {tuple(collect(loader)) for loader in loaders}
    assert len(orders) == len(seeds)
    assert all(sorted(labels) == list(range(100)) for labels in orders)


def test_a_state_after_the_last_batch_goes_with_the_next_epochs_indices(data):
    loader, resumed = make(data, drop_last=None), make(data, indices=range(16))
    list(itertools.islice(loader, len(loader)))

    loader.indices = range(16)
    resumed.load_state_dict(loader.state_dict())

    assert summarise(resumed) == summarise(loader)
