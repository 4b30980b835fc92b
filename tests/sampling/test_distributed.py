"""Sharding. One test runs two real ranks; the others set a loader's rank as torchrun does."""

import json
import textwrap

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv.loader import OrderOption
from ffcv.traversal_order import Random, Sequential
from support.loading import load_only, make_loader, run_on_two_ranks
from support.scenes import DAMAGED
from timm.data.distributed_sampler import RepeatAugSampler
from torch.utils.data import DistributedSampler, RandomSampler

from ffcv_bridge import DataError, Decode
from ffcv_bridge.utils.cores import count_cores

TRAINING = """
    import json, os, sys, warnings
    import torch, torch.distributed as dist, torchvision.transforms as T
    from ffcv.loader import OrderOption
    from ffcv_bridge import Decode, Loader

    def train(batches):
        seen = []
        for images, labels in batches:
            gathered = [torch.empty_like(labels) for _ in range(2)]
            dist.all_gather(gathered, labels)  # This needs as many batches, and of the same size.
            seen += zip(labels.flatten().tolist(), images.sum((1, 2, 3)).tolist())
        return seen

    def make(order):
        pipelines = {"image": [T.RandomResizedCrop(16)]}
        return Loader(sys.argv[1], 4, order=order, distributed=True, pipelines=pipelines)

    warnings.simplefilter("ignore")
    early = make(OrderOption.RANDOM)
    dist.init_process_group("gloo")
    report = {"workers": early.num_workers, "length": len(early), "early": train(early)}
    for order in OrderOption:
        loader, resumed = make(order), make(order)
        first, batches = train(loader), iter(loader)
        start = train(next(batches) for _ in range(2))
        state = [loader.state_dict()]
        dist.broadcast_object_list(state, 0)
        resumed.load_state_dict(state[0])
        report[order.name] = first, start, train(batches), train(resumed)
    for size in (1, 2):
        options = {"distributed": True, "on_error": "skip", "drop_last": False}
        loader = Loader(sys.argv[2], size, pipelines={"file": [Decode()]}, **options)
        report[f"skip {size}"] = train(loader), train(loader)
    options = {"order": OrderOption.RANDOM, "distributed": True, "pipelines": {"image": None}}
    if dist.get_rank() == 0:  # One rank may use a loader alone.
        next(iter(Loader(sys.argv[1], 4, indices=range(16), **options)))
    for seed in (5, 6, 7 + dist.get_rank()):
        try:
            iter(Loader(sys.argv[1], 4, seed=seed, **options))
        except ValueError as error:
            report["refusal"] = seed, str(error)
        dist.barrier()
    with open(f"{dist.get_rank()}.json", "w") as file:
        json.dump(report, file)
    dist.destroy_process_group()
"""


def list_samples(seen):
    return [label for label, _ in seen]


@pytest.mark.slow
def test_two_real_ranks(data, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(TRAINING))

    run_on_two_ranks("train.py", data.paged.path, data.files.damaged, folder=tmp_path)

    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for name in OrderOption.__members__:
        firsts = [list_samples(report[name][0]) for report in reports]
        seconds = [list_samples(report[name][1] + report[name][2]) for report in reports]
        assert sorted(firsts[0] + firsts[1]) == sorted(seconds[0] + seconds[1]) == list(range(48))
        assert (firsts == seconds) == (name == "SEQUENTIAL")
        assert all(report[name][2] == report[name][3] for report in reports)
    ((seed, refusal),) = (report["refusal"] for report in reports if "refusal" in report)
    assert seed >= 7
    assert "Give all ranks the same `seed`" in refusal
    for rank, report in enumerate(reports):
        assert (report["workers"], report["length"]) == (max(count_cores() // 2, 1), 6)
        assert report["early"] == report["RANDOM"][0]
        for first, second in (report["skip 1"], report["skip 2"]):
            assert len(first) == len(second) == 5
            assert set(list_samples(first)) == set(range(rank, 10, 2)) - set(DAMAGED)


@pytest.fixture
def on_each_rank(monkeypatch):
    def run(function, ranks=3):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        results = []
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            results.append(function(rank))
        return results

    return run


def list_labels(loader):
    labels = [label for *_, batch in loader for label in batch.flatten().tolist()]
    assert len(labels) == len(loader) * loader.batch_size
    return labels


@pytest.mark.parametrize(
    "arguments",
    [*({"order": order} for order in OrderOption), {"sampler": RandomSampler(range(100))}],
)
@pytest.mark.parametrize(("drop_last", "length", "distinct"), [(True, 33, 99), (False, 34, 100)])
def test_uneven_shards_have_equal_length(
    data, on_each_rank, arguments, drop_last, length, distinct
):
    options = {"distributed": True, "drop_last": drop_last, "seed": None, **arguments}

    shards = on_each_rank(lambda _: list_labels(make_loader(data.small, [], 1, **options)))

    assert [len(shard) for shard in shards] == [length] * 3
    assert len(set().union(*shards)) == distinct


def test_ranks_that_seed_their_samplers_differently_still_get_disjoint_shards(data, on_each_rank):
    def load(rank):
        sampler = RandomSampler(range(100), generator=torch.Generator().manual_seed(rank))
        return list_labels(make_loader(data.small, [], 5, sampler=sampler, distributed=True))

    first, second = on_each_rank(load, 2)

    assert sorted(first + second) == list(range(100))


@pytest.mark.parametrize("distributed", [True, False])
def test_a_sampler_that_shards_is_not_sharded_again(data, on_each_rank, distributed):
    def load(rank):
        sampler = DistributedSampler(range(100), 2, rank)
        return list_labels(make_loader(data.small, [], 5, sampler=sampler, distributed=distributed))

    first, second = on_each_rank(load, 2)

    assert sorted(first + second) == list(range(100))


@pytest.mark.parametrize(
    "make",
    [
        lambda _: {"indices": [5] * 8, "distributed": True},
        lambda rank: {"sampler": RepeatAugSampler(range(8), 2, rank, False, 2, 0)},
    ],
)
def test_a_sample_that_several_ranks_get_draws_anew_on_each(data, on_each_rank, make):
    steps = [T.RandomResizedCrop(16), T.ColorJitter(0.5, 0.5)]

    first, second = on_each_rank(
        lambda rank: next(iter(make_loader(data.small, steps, **make(rank)))), 2
    )

    assert first[1].equal(second[1])
    assert len({image.tobytes() for image in [*first[0], *second[0]]}) == 8


def test_quasi_random_ranks_read_pages_of_their_own(data, on_each_rank):
    def find_pages(_):
        options = {"order": OrderOption.QUASI_RANDOM, "distributed": True, "os_cache": False}
        loader = make_loader(data.paged, [], 1, **options)
        return {
            page
            for index in list_labels(loader)
            for page in loader.memory_manager.sample_to_pages[index]
        }

    first, second = on_each_rank(find_pages, 2)

    assert len(first & second) <= 2 < len(first | second) / 2


@pytest.mark.filterwarnings("ignore:Sample")
@pytest.mark.parametrize("os_cache", [True, False])
def test_substitutes_are_the_same_whether_or_not_the_damage_was_known(data, on_each_rank, os_cache):
    def load_twice(_):
        pipelines = {"file": [Decode(), T.RandomResizedCrop(8)], "label": []}
        options = {"distributed": True, "on_error": "skip", "os_cache": os_cache}
        loader = load_only(data.files.damaged, pipelines, 3, **options)
        first = list(loader)
        loader.set_epoch(0)
        return [np.concatenate([images for images, _ in epoch]) for epoch in (first, loader)]

    for first, second in on_each_rank(load_twice, 2):
        np.testing.assert_array_equal(first, second)
        assert len({image.tobytes() for image in first}) == 5


@pytest.mark.filterwarnings("ignore:Sample")
def test_a_rank_with_no_valid_sample_raises(data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    options = {"distributed": True, "on_error": "skip", "indices": [0, 1, 2, 3]}

    with pytest.raises(DataError, match="Every sample of this rank"):
        list(load_only(data.files.damaged, {"file": [Decode()]}, 1, **options))


def test_a_loader_without_a_process_group_says_so_when_it_is_used(data):
    loader = make_loader(data.small, [], distributed=True)

    for use in (len, iter):
        with pytest.raises(RuntimeError, match="init_process_group"):
            use(loader)


def test_one_ranks_state_resumes_samplers_that_are_seeded_by_rank(data, on_each_rank):
    def make(rank):
        sampler = RandomSampler(range(100), generator=torch.Generator().manual_seed(rank))
        return make_loader(data.small, [], 50, sampler=sampler)

    def start(rank):
        next(batches := iter(loader := make(rank)))
        return loader.state_dict(), next(batches)[1].tolist()

    def resume(rank):
        (loader := make(rank)).load_state_dict(started[0][0])
        return next(iter(loader))[1].tolist()

    started = on_each_rank(start, 2)

    assert on_each_rank(resume, 2) == [rest for _, rest in started]


@pytest.mark.parametrize("cls", [Random, Sequential])
def test_an_assigned_order_of_ffcvs_that_shards_follows_new_indices(data, monkeypatch, cls):
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    loader = make_loader(data.small, [], 4, indices=range(16), distributed=True)

    loader.traversal_order = cls(loader)
    assert len(list_labels(loader)) == 8

    loader.indices = range(32)
    assert len(list_labels(loader)) == 16
