"""Measures each kernel's share of a sample, inside a loader with one thread."""

import ctypes
import functools
import mmap
import os
import tempfile
import time
from collections import defaultdict

import cv2
import numba
import numpy as np
import torch

from benchmarks.contenders import OURS, prepare
from benchmarks.recipes import RECIPES
from benchmarks.setting import make_parser, write_for
from ffcv_bridge.adapters.calling.calls import merge_generators
from ffcv_bridge.compiler.kernels.vm.intrinsics import call, pointer
from ffcv_bridge.compiler.kernels.vm.machine import Program
from ffcv_bridge.loading.plan import placing
from ffcv_bridge.loading.workers.pool import Workers
from ffcv_bridge.loading.workers.worker import process_item

CLOCK, MONOTONIC = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value, 1
KERNEL, SETTINGS, NANOSECONDS, NOW = range(4)  # The words of a timer. NOW has two.


@numba.cfunc("int64(int64, int64)")
def call_timed(frame, address):
    timer = pointer(address, np.int64)
    call(CLOCK, (MONOTONIC, address + 8 * NOW))
    timer[NANOSECONDS] -= timer[NOW] * 10**9 + timer[NOW + 1]
    status = call(timer[KERNEL], (frame, timer[SETTINGS]))
    call(CLOCK, (MONOTONIC, address + 8 * NOW))
    timer[NANOSECONDS] += timer[NOW] * 10**9 + timer[NOW + 1]
    return status


def add_timers():
    """Time the kernels of every program made from now on. Returns the timers, by kernel name."""
    timers, initialize = defaultdict(list), Program.__init__

    def initialize_with_timers(program, instructions):
        initialize(program, instructions)
        for row, instruction in zip(program._rows, instructions, strict=True):
            if instruction.kernel.touches_pixels:
                timer = np.array([row["kernel"], row["settings"], 0, 0, 0])
                timers[instruction.kernel.function.__name__].append(timer)
                row["kernel"], row["settings"] = call_timed.address, timer.ctypes.data

    Program.__init__ = initialize_with_timers
    return timers


def run_workers_here():
    """Do the workers' jobs on the loader's thread, where the timers see their kernels."""

    @functools.lru_cache(maxsize=1)
    def map_file(buffers, size):
        return np.frombuffer(mmap.mmap(buffers.descriptor, size), np.uint8)

    def apply(workers, chain, item, stopped):
        size = os.fstat(workers.buffers.descriptor).st_size
        return process_item(chain, item, map_file(workers.buffers, size))

    Workers.send = lambda workers, calls, owner, make: make(merge_generators(calls))
    Workers.apply = apply
    placing.differs_in_workers = lambda *_: False


def time_epoch(loader, timers):
    """Return the microseconds for each sample: of the whole epoch, and of each kernel."""
    before = {name: sum(it[NANOSECONDS] for it in each) for name, each in timers.items()}
    start = time.perf_counter_ns()
    count = sum(len(batch[-1]) for batch in loader)
    times = {"all": time.perf_counter_ns() - start}
    for name, each in timers.items():
        times[name] = sum(it[NANOSECONDS] for it in each) - before.get(name, 0)
    return {name: each / count / 1000 for name, each in times.items()}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the fastest one is reported")
    parser.add_argument("--as-published", action="store_true", help="keep the photos' own bytes")
    options, timers = parser.parse_args(), add_timers()
    run_workers_here()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        data = options.photos, options.samples, folder, options.as_published
        paths = {name: write_for(name, *data) for name in options.recipes}
        for name, path in paths.items():
            with prepare(OURS, RECIPES[name], path, 1)() as loader:
                rounds = [time_epoch(loader, timers) for _ in range(options.rounds)]
            times = sorted(min(rounds, key=lambda it: it["all"]).items(), key=lambda it: -it[1])
            print(f"{name}:", ", ".join(f"{it} {each:.0f}" for it, each in times if each >= 0.5))


if __name__ == "__main__":
    main()
