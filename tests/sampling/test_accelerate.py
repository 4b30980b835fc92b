"""Under Accelerate, a sharded loader acts like a prepared `DataLoader`.

One test runs two real ranks. The others run each rank in turn, in this process.
"""

import json
import textwrap

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.state import AcceleratorState, GradientState, PartialState
from ffcv.loader import OrderOption
from support.loading import make_loader, run_on_two_ranks
from torch.utils.data import DataLoader, DistributedSampler

TRAINING = """
    import json, sys, torch
    from accelerate import Accelerator
    from ffcv.loader import OrderOption
    from ffcv_bridge import Loader

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)

    def make(**options):
        return Loader(sys.argv[1], 8, indices=range(63), pipelines={"image": None}, **options)

    def gather(batches):
        gathered = (accelerator.gather_for_metrics(labels[:, 0]) for (labels,) in batches)
        return [label for labels in gathered for label in labels]

    report = {"gathered": torch.stack(gather(make(distributed=True))).tolist(), "steps": []}
    for _ in make(distributed=True):
        with accelerator.accumulate():
            report["steps"].append(accelerator.sync_gradients)
    try:
        iter(make())
    except ValueError as error:
        report["refusal"] = str(error)

    loader = make(distributed=True, order=OrderOption.RANDOM, drop_last=False)
    accelerator.register_for_checkpointing(loader)
    seen = gather([next(batches := iter(loader))])
    accelerator.save_state("checkpoint")
    accelerator.wait_for_everyone()
    list(batches)
    accelerator.load_state("checkpoint")
    report["resumed"] = torch.stack(seen + gather(loader)).tolist()
    with open(f"{accelerator.process_index}.json", "w") as file:
        json.dump(report, file)
    accelerator.end_training()
"""


@pytest.mark.slow
def test_two_real_ranks_gather_accumulate_and_resume(data, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(TRAINING))

    run_on_two_ranks("train.py", data.small.path, folder=tmp_path)

    for rank in (0, 1):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert sorted(report["gathered"]) == sorted(report["resumed"]) == list(range(63))
        assert report["steps"] == [False, False, True, True]
        assert "Pass distributed=True" in report["refusal"]


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def become(accelerator, monkeypatch):
    def become_rank(rank, ranks):
        PartialState._shared_state["num_processes"] = ranks
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))

    return become_rank


def gather_for_metrics(steps_by_rank):
    """Do what Accelerate does with each rank's labels and remainders."""
    gathered = []
    for step in zip(*steps_by_rank, strict=True):
        (remainder,) = {remainder for _, remainder in step}
        gathered += [label for labels, _ in step for label in labels][: remainder or None]
    return gathered


def list_steps(batches):
    state = GradientState()
    return [(labels.tolist(), state.remainder * state.end_of_dataloader) for _, labels in batches]


@pytest.mark.parametrize("order", OrderOption)
@pytest.mark.parametrize(("count", "batch_size"), [(61, 6), (61, 5), (41, 1), (2, 4), (64, 6)])
def test_only_padding_is_dropped_on_four_ranks(data, become, order, count, batch_size):
    def load(rank):
        become(rank, 4)
        options = {"order": order, "indices": range(count), "distributed": True}
        return list_steps(make_loader(data.small, [], batch_size, **options))

    assert sorted(gather_for_metrics(map(load, range(4)))) == list(range(count))


def test_only_padding_is_dropped_after_resuming_with_another_batch_size(data, become):
    def load(rank):
        become(rank, 4)
        loader = make_loader(data.small, [], 5, indices=range(61), distributed=True)
        first = list_steps([next(iter(loader))])
        loader.load_state_dict(loader.state_dict())
        loader.batch_size = 4
        return [(first[0][0], 0), *list_steps(loader)]

    assert sorted(gather_for_metrics(map(load, range(4)))) == list(range(61))


def test_a_sampler_whose_padding_would_be_counted_is_refused(data, become):
    become(1, 2)

    with pytest.raises(ValueError, match=r"count them twice.*distributed=True"):
        iter(make_loader(data.small, [], sampler=DistributedSampler(range(63), 2, 1)))
    assert len(list(make_loader(data.small, [], sampler=DistributedSampler(range(64), 2, 1)))) == 4
    assert len(list(make_loader(data.small, [], distributed=False))) == 13


@pytest.mark.parametrize("leaves_early", [True, False])
def test_an_outer_data_loader_is_active_again_after_an_inner_loop(data, accelerator, leaves_early):
    outer, ends = accelerator.prepare(DataLoader(torch.arange(2))), []

    for _ in outer:
        for _ in make_loader(data.small, [], 50):
            if leaves_early:
                break
        ends.append(accelerator.gradient_state.end_of_dataloader)

    assert ends == [False, True]


@pytest.mark.parametrize("use", [len, list])
def test_skip_first_batches_is_refused_with_the_remedy(data, accelerator, use):
    with pytest.raises(TypeError, match=r"skip_first_batches.*register_for_checkpointing"):
        use(skip_first_batches(make_loader(data.small, []), 2))
