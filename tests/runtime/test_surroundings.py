"""Signals, forks, limits and torch's modes, as a training program or its scheduler sets them."""

import gc
import itertools
import mmap
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from support.loading import (
    assert_same,
    collect,
    finish_script,
    in_python,
    load_only,
    make_loader,
    start_script,
)
from torchvision.transforms import v2

from ffcv_bridge import Joint, wrap
from ffcv_bridge.loading.workers import buffers


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM])
def test_workers_survive_a_signal_that_goes_to_the_whole_job(data, number):
    batches = iter(make_loader(data.small, [lambda _: os.getpid()], 2))
    workers, _ = next(batches)

    server = psutil.Process(int(workers[0])).parent()
    assert server.ppid() == os.getpid()
    for process in (server, *server.children()):
        process.send_signal(number)

    assert len(list(batches)) == 49


FORKING = """
    import os, signal, sys, torch, torchvision.transforms as T
    from ffcv_bridge import Loader

    torch.set_num_threads(2)
    steps = [T.ToTensor(), T.Resize((300, 300)), T.GaussianBlur(3)]
    loader = Loader(sys.argv[1], 8, pipelines={"image": steps})
    batches = iter(loader)
    next(batches)[0].exp()  # OpenMP's threads are running now.
    if not os.fork():
        signal.alarm(100)
        try:
            next(batches)
        except RuntimeError as error:
            print(error)
        print(len(list(loader)), torch.get_num_threads(), flush=True)
        os._exit(0)
    print(os.wait()[1], len(list(batches)))
"""


@pytest.mark.slow
def test_a_forked_child_iterates_anew_and_is_refused_the_parents_iterator(data, tmp_path):
    refusal, child, parent = finish_script(
        start_script(tmp_path, FORKING, data.photos.path)
    ).splitlines()

    assert "Call iter(loader) again" in refusal
    assert (child, parent) == ("3 2", "0 2")


@pytest.mark.slow
@pytest.mark.parametrize("os_cache", [True, False])
def test_ctrl_c_at_any_line_of_an_epoch_leaks_no_thread(data, os_cache):
    loader = make_loader(data.small, [F.Cutout(2)], 50, os_cache=os_cache)
    list(loader)
    before = set(threading.enumerate())

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(("epoch.py", "threads.py", "iteration.py")):
                return None
            if frame.f_code.co_name == "_stop" and frame.f_back.f_code.co_name == "__call__":
                return None  # Python ignores an exception in a finalizer.
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            list(iter(loader))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    count = sum(1 for _ in itertools.takewhile(interrupt_at, itertools.count()))

    gc.collect()
    deadline = time.monotonic() + 20
    while set(threading.enumerate()) - before and time.monotonic() < deadline:
        time.sleep(0.05)
    assert count > 100
    assert not set(threading.enumerate()) - before
    assert len(collect(loader)) == 100


LIMITED = """
    import resource, sys, psutil, torchvision.transforms as T
    from ffcv_bridge import Loader

    def load(side, batch_size):
        steps = [T.Resize((side, side)), lambda image: image]
        options = {"indices": [0] * 10 * batch_size, "pipelines": {"image": steps}}
        try:
            print(len(list(Loader(sys.argv[1], batch_size, **options))))
        except OSError as error:
            print(error)

    in_workers = {"image": [T.Resize(9), lambda image: image]}
    keeps_workers = Loader(sys.argv[1], 10, pipelines=in_workers)
    addresses = psutil.Process().memory_info().vms + (700 << 20)
    for limit, size in ((resource.RLIMIT_FSIZE, 20 << 20), (resource.RLIMIT_AS, addresses)):
        resource.setrlimit(limit, (size, -1))
        load(32, 10)
        load(256, 10_000)
        resource.setrlimit(limit, (-1, -1))
"""


@pytest.mark.slow
def test_a_ulimit_is_tolerated_or_named(data, tmp_path):
    script = start_script(tmp_path, LIMITED, data.small.path, MALLOC_ARENA_MAX="1")

    lines = finish_script(script).splitlines()

    assert lines[::2] == ["10", "10"]
    assert "ulimit -f" in lines[1]
    assert "ulimit -v" in lines[3]


def test_a_system_that_cannot_free_shared_pages_reuses_them(data, monkeypatch):
    monkeypatch.setattr(mmap, "MADV_REMOVE", -1)

    with make_loader(data.small, [in_python(T.ColorJitter())], 1) as loader:
        list(loader)
        images = collect(loader)

    assert_same(np.stack(list(images.values())), np.stack(data.small.images))


def make_mixing_pipelines():
    mix, rotate = Joint(v2.MixUp(num_classes=100)), T.RandomRotation(30, interpolation=2)
    in_place = wrap(lambda batch: batch.mul_(2), per_sample=False)
    steps = [T.ToTensor(), rotate, mix.image, in_place, wrap(rotate, per_sample=False)]
    return {"image": steps, "label": [mix.labels]}


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu"), torch.inference_mode, lambda: torch.device("meta")]
)
def test_batches_do_not_depend_on_the_modes_of_the_training_loop(data, mode):
    pipelines = make_mixing_pipelines()
    plain = load_only(data.small.path, pipelines, 50)
    expected = [images for images, _ in plain]

    with mode():
        loader = load_only(data.small.path, pipelines, 50)
        batches = [images for images, _ in loader]

    assert_same(torch.cat(batches), torch.cat(expected))
    assert loader.explain() == plain.explain()
    assert not batches[0].is_inference()


def test_memory_for_a_huge_image_is_freed_afterwards():
    pool = buffers.Buffers(max_spare=4)

    def is_kept(size, times):
        pool.start_epoch()
        addresses = [pool.take_bytes(size).ctypes.data for _ in range(times)]
        return pool.find_block(addresses[-1]) is not None

    assert (is_kept(1 << 20, 1), is_kept(1 << 27, 1), is_kept(1 << 27, 4)) == (True, False, True)
    assert is_kept(1 << 27, 1), "The last epoch needed this size often."
    assert not is_kept(1 << 27, 1)


@pytest.mark.parametrize("side", [32, 256], ids=["on a stage's thread", "on the pool"])
def test_copies_and_small_batch_calls_wake_none_of_torchs_threads(data, monkeypatch, side):
    counts, before = {"__setitem__": set(), "div_": set()}, torch.get_num_threads()
    resize = T.Resize((side, side))
    to_floats = [F.ToTensor(), F.ToTorchImage(channels_last=False), F.Convert(torch.float32)]
    normalize = wrap(T.Normalize([1, 2, 3], [4, 5, 6]), compile=False)
    loader = make_loader(data.small, [resize, *to_floats, normalize], 16, indices=range(32))

    def spy_on(name, method):
        def spy(*arguments):
            if threading.current_thread() is not threading.main_thread():
                counts[name].add(torch.get_num_threads())
            return method(*arguments)

        monkeypatch.setattr(torch.Tensor, name, spy)

    for name in counts:
        spy_on(name, getattr(torch.Tensor, name))
    torch.set_num_threads(3)
    try:
        list(loader)
        after = torch.get_num_threads()
    finally:
        torch.set_num_threads(before)

    assert (counts, after) == ({"__setitem__": {1}, "div_": {1}}, 3)
