"""Programs and calls share the pool: each row runs once, by priority, and no thread is lost."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.codegen.executable import Launch, allocate_bytes
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.frame import set_sources
from ffcv_bridge.loading.runtime.program_threads import ProgramThreads
from ffcv_bridge.loading.runtime.row_queue import CAPACITY
from ffcv_bridge.utils.futures import Stop

TIMEOUT = 60


@pytest.fixture
def make_pool():
    pools = []
    yield lambda count: pools.append(ProgramThreads(count)) or pools[-1]
    for pool in pools:
        pool.close()


@pytest.fixture(scope="module")
def copying():
    return ProgramBuilder.start(PixelFormat(3), "copy").finish()


def start_copy(pool, copying, priority, rows=5, stop=None, source=None):
    """Return the future, and the batch of zeros to which `source` or images of ones are copied."""
    images = np.ones((rows, 2, 2, 3), np.uint8) if source is None else source
    launch = Launch(copying, np.zeros(rows, np.uint64))
    set_sources(launch.frames, images.ctypes.data + 12 * np.arange(rows), 2, 2, 3, 1)
    (out,) = launch.allocate(allocate_bytes)
    out[:], kept = 0, (images, launch, out)
    arguments = copying.program, launch.frames, 1 << 30, stop or Stop(), kept
    return pool.submit_program(priority, *arguments), out


def occupy(pool):
    """Block every thread until the returned event is set."""
    arrived, release = threading.Barrier(pool.count + 1), threading.Event()
    for _ in range(pool.count):
        pool.submit(0, lambda: (arrived.wait(TIMEOUT), release.wait(TIMEOUT)))
    arrived.wait(TIMEOUT)
    return release


@pytest.mark.parametrize("threads", [1, 7])
def test_every_row_is_done_when_more_programs_wait_than_the_queue_holds(
    make_pool, copying, threads
):
    pool = make_pool(threads)
    for _ in range(5):
        release = occupy(pool)
        runs = [start_copy(pool, copying, 1, rows) for rows in range(1, 2 * CAPACITY)]

        release.set()

        for future, out in runs:
            future.results(Stop())
            assert out.all()


def test_programs_and_calls_run_in_one_order_of_priority(make_pool, copying):
    def list_finished():
        return [priority for priority in sorted(runs) if runs[priority].all()]

    pool = make_pool(1)
    release = occupy(pool)
    runs = {priority: start_copy(pool, copying, priority)[1] for priority in (7, 1, 5, 3)}
    calls = {priority: pool.submit(priority, list_finished) for priority in (8, 2, 6, 4)}

    release.set()

    seen = [calls[priority].results(Stop())[0] for priority in sorted(calls)]
    assert seen == [[1], [1, 3], [1, 3, 5], [1, 3, 5, 7]]


def test_an_older_program_runs_first_even_if_it_is_submitted_later(make_pool, copying):
    pool = make_pool(1)
    release = occupy(pool)
    future, newer = start_copy(pool, copying, 2)
    _, older = start_copy(pool, copying, 1, source=newer)

    release.set()

    future.results(Stop())
    assert newer.all()
    assert not older.any()


def test_a_stopped_program_is_skipped_and_its_waiter_released(make_pool, copying):
    pool, stop = make_pool(2), Stop()
    release = occupy(pool)
    future, out = start_copy(pool, copying, 1, stop=stop)
    threading.Timer(0.01, stop.set).start()

    with pytest.raises(CancelledError):
        future.results(stop)

    release.set()
    future.results(Stop())
    assert not out.any()
