"""A fork at any moment leaves a child that works, and a parent that exits."""

import multiprocessing
import threading

import ffcv
import numba
import pytest
import torchvision.transforms as T
from ffcv import transforms as F
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock
from support.loading import collect, find_locks, finish_script, make_loader, start_script

from ffcv_bridge import wrap
from ffcv_bridge.ffcv_compat import running
from ffcv_bridge.loading.workers.buffers import SharedBuffers
from ffcv_bridge.utils.caching import cached_property

pytestmark = pytest.mark.slow


def succeeds_in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(90)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("lock", [global_compiler_lock, ffi.lib._lock, *find_locks(running)])
def test_a_child_can_take_a_lock_that_another_thread_held(lock):
    is_held, is_forked = threading.Event(), threading.Event()

    def hold():
        with lock:
            is_held.set()
            is_forked.wait(0.3)  # The fork may be waiting for us.

    def use():
        with lock:
            assert numba.njit(lambda: 1)() == 1

    (holder := threading.Thread(target=hold)).start()
    is_held.wait()

    assert succeeds_in_child(use)
    is_forked.set()
    holder.join()


def test_a_child_loads_while_its_parent_compiles_an_operation(data):
    steps = [T.RandomCrop(31), F.Cutout(13)]  # No other test has compiled these settings.
    batches = iter(make_loader(data.small, steps))
    while global_compiler_lock._lock.acquire(blocking=False):
        global_compiler_lock._lock.release()

    def load():
        assert len(collect(make_loader(data.small, steps))) == 100

    assert succeeds_in_child(load)
    assert len(collect(batches)) == 100


def test_a_child_computes_a_property_that_another_thread_was_computing():
    is_computing, is_forked = threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            if threading.current_thread() is thread:
                is_computing.set()
                is_forked.wait()
            return 1

    (thread := threading.Thread(target=lambda: Slow().value)).start()
    is_computing.wait()
    try:
        assert succeeds_in_child(lambda: Slow().value)
    finally:
        is_forked.set()


def test_a_wrapped_transform_works_in_a_child_after_its_parent_has_used_it(data):
    steps = [ffcv.fields.decoders.SimpleRGBImageDecoder(), wrap(T.RandomVerticalFlip())]
    pipelines = {"image": steps, "label": None}
    loader = ffcv.Loader(data.small.path, 50, num_workers=1, pipelines=pipelines)

    def load():
        assert len(list(loader)) == 2

    load()

    assert succeeds_in_child(load)


def test_a_child_keeps_a_batch_that_its_parent_has_dropped(data):
    loader = make_loader(data.small, [lambda image: image, T.PILToTensor()], batch_size=10)
    images = next(iter(loader))[0]
    expected, context = images.clone(), multiprocessing.get_context("fork")
    has_moved_on, kept = context.Event(), [images]

    def check():
        assert has_moved_on.wait(60)
        assert (kept[0].numpy() == expected.numpy()).all()

    child = context.Process(target=check)
    child.start()
    del images, kept[0]
    for _ in range(3):
        collect(loader)
    has_moved_on.set()
    child.join(90)

    assert child.exitcode == 0


def test_memory_that_a_child_shared_is_reused_once_it_has_exited():
    buffers = SharedBuffers(max_spare=2)
    batch, context = buffers.take_bytes(100), multiprocessing.get_context("fork")
    address, may_exit = batch.ctypes.data, context.Event()
    child = context.Process(target=may_exit.wait, args=[60])
    child.start()
    del batch
    other = buffers.take_bytes(100)
    may_exit.set()
    child.join()
    buffers.start_epoch()

    assert other.ctypes.data != address
    assert buffers.take_bytes(100).ctypes.data == address


def test_forks_within_one_epoch_do_not_pile_up_memory():
    buffers = SharedBuffers(max_spare=2)
    context = multiprocessing.get_context("fork")
    addresses = set()
    for _ in range(6):
        batch = buffers.take_bytes(100)
        addresses.add(batch.ctypes.data)
        may_exit = context.Event()
        child = context.Process(target=may_exit.wait, args=[60])
        child.start()
        del batch
        may_exit.set()
        child.join()

    assert len(addresses) == 2


ON_ONE_CORE = """
    import os
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import ffcv

    if not os.fork():
        os._exit(0)
    from ffcv_bridge import Loader
    print(os.wait()[1])
"""


def test_a_program_that_forks_on_one_core_exits(tmp_path):
    assert finish_script(start_script(tmp_path, ON_ONE_CORE)) == "0\n"
