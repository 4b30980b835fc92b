"""Measures the serial CPU time per batch, and from it how many cores a loader can keep busy.

Kernels run on the pool's threads without the GIL. All other CPU time counts as serial, whichever
thread spends it: setting a batch up, its dry run, the queues, the labels and the caller's `next`.
"""

import tempfile
import threading
import time

from benchmarks.contenders import OURS, prepare
from benchmarks.recipes import RECIPES
from benchmarks.setting import make_parser, write_for
from ffcv_bridge.kernels.vm import machine


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--threads", type=int, default=32, help="even beyond the cores")
    options, spent, call = parser.parse_args(), [], machine.load_interpreter()

    def call_timed(*arguments):
        start = time.thread_time()
        call(*arguments)
        if threading.current_thread().name == "ffcv-bridge":
            spent.append(time.thread_time() - start)

    machine.load_interpreter = lambda: call_timed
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
                spent.clear()
                start, count = time.process_time(), sum(1 for _ in loader)
                serial, parallel = time.process_time() - start - sum(spent), sum(spent)
                times = [f"{1e3 * each / count:.1f}" for each in (parallel, serial)]
                cells = [name, str(loader.batch_size), *times, f"{parallel / serial:.0f}"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
