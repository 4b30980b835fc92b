"""Batches, iterators, threads and workers live exactly as long as they should."""

import gc
import multiprocessing
import os
import sys
import threading
import time
import types
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.loader import OrderOption
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.operation import Operation
from support.loading import assert_same, collect, in_python, label_steps, make_loader

from ffcv_bridge import Loader, TransformError
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.workers.fork_server import ForkServer

STRENGTH = 0
PIPELINES = {
    "compiled": lambda: [T.RandomVerticalFlip(0)],
    "python": lambda: [in_python(T.ColorJitter())],
    "ffcv": lambda: [F.RandomHorizontalFlip(0.0), F.ToTensor()],
}


def count_batches():
    return sum(type(value) is InFlightBatch for value in gc.get_objects())


def count_resources():
    ForkServer.find()  # It stays, once started.
    process = psutil.Process()
    return threading.active_count(), process.num_fds(), len(process.children(recursive=True))


@pytest.mark.parametrize("build", PIPELINES.values(), ids=PIPELINES)
def test_kept_batches_are_never_overwritten(data, build):
    loader = make_loader(data.small, build(), 5)

    batches = list(loader)
    rows = [torch.as_tensor(images)[2, 3:].numpy() for images, _ in loader]  # Only views of views.
    list(loader)
    loader.close()

    assert torch.cat([labels for _, labels in batches]).tolist() == list(range(100))
    assert_same(np.concatenate([images for images, _ in batches]), np.stack(data.small.images))
    assert_same(np.stack(rows), np.stack(data.small.images)[2::5, 3:])


@pytest.mark.parametrize("build", PIPELINES.values(), ids=PIPELINES)
def test_dropped_batches_are_reused(data, build):
    loader = make_loader(data.small, build(), 1)

    addresses = {np.asarray(images).ctypes.data for _ in range(2) for images, _ in loader}

    assert len(addresses) <= 40


@pytest.mark.slow
@pytest.mark.parametrize("os_cache", [True, False])
def test_leaving_early_leaks_nothing(data, os_cache):
    steps = [T.RandomCrop(32), in_python(T.RandomInvert()), F.Cutout(4)]
    loader = make_loader(data.small, steps, os_cache=os_cache)
    list(loader)
    gc.collect()
    before, batches_before = count_resources(), count_batches()

    gc.disable()  # Abandoned batches must be freed without the GC, or their buffers pile up.
    try:
        for _ in range(200):
            for _ in loader:
                break
        deadline = time.monotonic() + 10  # A worker may still be busy with the last batches.
        while (abandoned := count_batches() - batches_before) > 0 and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        gc.enable()

    assert abandoned <= 0
    assert all(now <= then for now, then in zip(count_resources(), before, strict=True))


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("build", PIPELINES.values(), ids=PIPELINES)
def test_iterators_and_loaders_run_side_by_side(data, build, os_cache):
    train = make_loader(data.small, build(), order=OrderOption.RANDOM, os_cache=os_cache)
    validation = make_loader(data.small, build(), os_cache=os_cache)

    together = list(zip(train, train, validation, strict=True))

    for batches in zip(*together, strict=True):
        images = collect(batches)
        assert_same(np.stack([images[i] for i in range(100)]), np.stack(data.small.images))
    assert together[0][0][1].tolist() != together[0][1][1].tolist()


@pytest.mark.parametrize("how", ["close", "drop"])
def test_all_resources_are_released_with_the_loader(data, how):
    gc.collect()
    before = count_resources()
    loader = make_loader(data.small, [in_python(T.ColorJitter())])
    batches = iter(loader)
    next(batches)
    assert count_resources()[2] > before[2]

    if how == "close":
        loader.close()
        with pytest.raises(RuntimeError, match="cut short"):
            next(batches)
        assert count_resources()[::2] == before[::2]
        assert len(collect(loader)) == 100
    del loader, batches

    assert count_resources()[::2] == before[::2]
    gc.collect()
    assert count_resources() == before


def test_close_does_not_wait_for_a_stuck_worker(data):
    stuck = data.small.images[9]

    def hang(image):
        time.sleep(999 * np.array_equal(image, stuck))
        return image

    loader = make_loader(data.small, [hang])
    batches = iter(loader)
    next(batches)
    workers = psutil.Process().children(recursive=True)

    loader.close()

    assert not all(worker.is_running() for worker in workers)


def test_pixels_from_workers_arrive_in_shared_memory_outside_dev_shm(data):
    images, _ = next(iter(make_loader(data.small, [in_python(T.ColorJitter())])))

    maps = psutil.Process().memory_maps(grouped=False)
    spans = {range(*(int(end, 16) for end in row.addr.split("-"))): row.path for row in maps}
    (path,) = (path for span, path in spans.items() if images.ctypes.data in span)
    assert path.startswith("/memfd:ffcv-bridge")


def test_a_compiled_pipeline_starts_no_process(data):
    gc.collect()
    before = count_resources()[2]

    loader = make_loader(data.small, [T.RandomResizedCrop(8), F.Cutout(4), T.ToTensor()])
    list(loader)

    assert count_resources()[2] == before


def describe_process(_):
    import cv2

    time.sleep(0.002)
    return np.array([os.getpid(), torch.get_num_threads(), cv2.getNumThreads(), STRENGTH])


def read_processes(loader):
    return np.stack(list(collect(loader).values())).T.tolist()


def test_workers_live_across_epochs_with_one_thread_each(data):
    loader = make_loader(data.small, [describe_process], num_workers=8)

    first, torch_threads, opencv_threads, _ = map(set, read_processes(loader))

    assert os.getpid() not in first
    assert len(first) == min(8, len(os.sched_getaffinity(0)))
    assert set(read_processes(loader)[0]) == first
    assert torch_threads == opencv_threads == {1}


def test_loaders_in_turn_share_one_fork_server(data):
    parents = set()
    for _ in range(4):
        with make_loader(data.small, [describe_process], 2, indices=range(2)) as loader:
            parents.add(psutil.Process(read_processes(loader)[0][0]).ppid())
        gc.collect()

    assert len(parents) == 1
    assert os.getpid() not in parents


def test_workers_run_on_the_cores_that_the_program_has_now(data):
    ForkServer.find()
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        loader = make_loader(data.small, [describe_process], 2, indices=range(2))
        worker = read_processes(loader)[0][0]
    finally:
        os.sched_setaffinity(0, cores)

    assert os.sched_getaffinity(worker) == {max(cores)}


def test_workers_see_globals_as_they_are_at_each_epoch(data, monkeypatch):
    loader = make_loader(data.small, [describe_process])
    assert set(read_processes(loader)[3]) == {0}

    monkeypatch.setattr(sys.modules[__name__], "STRENGTH", 9)

    assert set(read_processes(loader)[3]) == {9}


def test_workers_lose_an_environment_variable_that_the_program_has_deleted(data, monkeypatch):
    monkeypatch.setenv("FB_STRENGTH", "9")
    steps = [lambda _: np.array([os.getpid(), "FB_STRENGTH" in os.environ])]
    loader = make_loader(data.small, steps)
    assert set(read_processes(loader)[1]) == {1}

    monkeypatch.delenv("FB_STRENGTH")

    processes, has_variable = read_processes(loader)
    assert set(has_variable) == {0}
    assert os.getpid() not in processes


def test_a_worker_killed_between_epochs_is_reported_once(data):
    loader = make_loader(data.small, [describe_process])
    for process in set(read_processes(loader)[0]):
        psutil.Process(process).kill()
    time.sleep(0.5)

    with pytest.raises(TransformError, match="worker process died of signal 9"):
        collect(loader)
    assert len(collect(loader)) == 100


class Unloadable:
    def __call__(self, sample):
        return np.append(sample, os.getpid())

    def __deepcopy__(self, _):
        return self

    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (
            types.MethodType(lambda _, row: np.append(row, os.getpid()), threading.Lock()),
            "main process, as it cannot be pickled",
        ),
        (Unloadable(), "main process, as a worker cannot load it"),
    ],
)
def test_only_what_cannot_be_sent_stays_in_the_process(data, step, reason):
    loader = make_loader(data.small, [describe_process, step, np.negative])

    first, *_, second = read_processes(loader)

    assert set(second) == {-os.getpid()}
    assert -os.getpid() not in first
    assert [reason in step.reason for step in loader.explain().steps[1:4]] == [False, True, False]


def test_filter_keeps_our_loader_and_the_right_samples(data):
    pipelines = {"image": [T.Resize(8)], "label": label_steps()}
    loader = Loader(data.small.path, 4, indices=range(90, 40, -3), pipelines=pipelines)

    even = loader.filter("label", lambda label: label % 2 == 0)

    assert type(even) is Loader
    assert even.indices.tolist() == list(range(90, 40, -6))
    assert [(images.shape, labels[0]) for images, labels in even] == [
        ((4, 8, 8, 3), 90),
        ((4, 8, 8, 3), 66),
        ((1, 8, 8, 3), 42),
    ]


def test_a_stuck_worker_is_replaced_once_its_epoch_is_abandoned(data, monkeypatch):
    stuck = data.small.images[9]

    def hang(image):
        time.sleep(STRENGTH * np.array_equal(image, stuck))
        return image

    loader = make_loader(data.small, [hang], num_workers=1)
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[__name__], "STRENGTH", 999)
        batches = iter(loader)
    next(batches)
    time.sleep(0.5)
    del batches

    assert len(collect(loader)) == 100


class Fill(Operation):
    """Bakes its size into its code."""

    size = 4

    def declare_state_and_memory(self, state):
        return replace(state, shape=(self.size,)), AllocationQuery((self.size,), state.dtype)

    def generate_code(self):
        size = self.size

        def fill(_, out):
            out[:, :size] = size
            return out

        return fill


def test_an_operations_code_follows_a_change_of_its_size(data):
    loader = make_loader(data.small, [F.ToTensor(), fill := Fill()])
    assert collect(loader)[0].tolist() == [4] * 4

    fill.size = 6

    assert collect(loader)[0].tolist() == [6] * 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compiled", "python"])
def test_a_loader_works_in_a_forked_child(data, name):
    loader = make_loader(data.small, PIPELINES[name]())
    list(loader)

    def load_in_child():
        assert len(collect(loader)) == 100
        loader.close()

    child = multiprocessing.get_context("fork").Process(target=load_in_child)
    child.start()
    child.join(90)
    child.kill()

    assert child.exitcode == 0
    assert len(collect(loader)) == 100
