"""Measures the serial CPU time per batch, and from it how many cores a loader can keep busy.

Kernels run on the pool's threads without the GIL. All other CPU time counts as serial, whichever
thread spends it: setting a batch up, its dry run, the queues (the native one too), the labels and
the caller's `next`.
"""

import tempfile
import time
from types import SimpleNamespace

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from benchmarks.contenders import OURS, prepare
from benchmarks.recipes import RECIPES
from benchmarks.setting import make_parser, write_for
from ffcv_bridge.compiler.kernels.vm import machine
from ffcv_bridge.compiler.kernels.vm.intrinsics import call, intrinsic
from ffcv_bridge.loading.runtime.row_queue import fetch_add


@intrinsic
def read_thread_time(_):
    """`time.thread_time_ns` for compiled code."""

    def generate(context, builder, *_):
        word, clock = ir.IntType(64), ir.IntType(32)
        signature = ir.FunctionType(clock, [clock, word.as_pointer()])
        function = cgutils.get_or_insert_function(builder.module, signature, "clock_gettime")
        result = cgutils.alloca_once(builder, word, 2)
        builder.call(function, [clock(time.CLOCK_THREAD_CPUTIME_ID), result])
        seconds, rest = (builder.load(builder.gep(result, [word(n)])) for n in range(2))
        return builder.add(builder.mul(seconds, word(10**9)), rest)

    return numba.int64(), generate


def time_kernels(nanoseconds):
    """Make the pool's threads add their CPU time in the interpreter to `nanoseconds[0]`."""
    interpreter, total = machine.load_interpreter().address, nanoseconds.ctypes.data

    @numba.cfunc(numba.int64(*[numba.int64] * 5))
    def interpret(instructions, length, frames, count, scratch):
        start = read_thread_time()
        result = call(interpreter, (instructions, length, frames, count, scratch))
        fetch_add(total, read_thread_time() - start)
        return result

    dry_runs = machine.load_interpreter().ctypes  # They are serial.
    timed = SimpleNamespace(address=interpret.address, ctypes=dry_runs, kept=interpret)
    machine.load_interpreter = lambda: timed


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--threads", type=int, default=32, help="even beyond the cores")
    options, spent = parser.parse_args(), np.zeros(1, np.int64)
    time_kernels(spent)
    print("| Recipe | Batch | Kernels, ms | Serial, ms | Cores |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        paths = {
            name: write_for(name, options.photos, options.samples, folder)
            for name in options.recipes
        }
        for name, path in paths.items():
            with prepare(OURS, RECIPES[name], path, options.workers)() as loader:
                loader._resources.threads.count = options.threads
                loader.batch_size = max(loader.batch_size, 256)
                sum(1 for _ in loader)
                plan = loader.code, loader.graph
                loader._plan = lambda recompile, plan=plan: plan  # It is per epoch, not per batch.
                spent[0] = 0
                start, count = time.process_time(), sum(1 for _ in loader)
                parallel = spent[0] / 1e9
                serial = time.process_time() - start - parallel
                times = [f"{1e3 * each / count:.1f}" for each in (parallel, serial)]
                cells = [name, str(loader.batch_size), *times, f"{parallel / serial:.0f}"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
