"""`ffcv-bridge bench`: compares a pipeline's speed with a DataLoader's, and times each step."""

import statistics
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.cli.diagnostics.baseline import Baseline
from ffcv_bridge.cli.diagnostics.costs import measure_costs
from ffcv_bridge.loader import Loader
from ffcv_bridge.utils.cores import count_cores
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.explanation import PlannedStep, name_field, name_step
from ffcv_bridge.utils.tables import format_table

_BATCHES = 8  # Per epoch and worker. With fewer, start-up and shutdown would dominate the time.
_OURS = "ffcv_bridge"
_BASELINE = "DataLoader"


def run_bench(
    path: Path, pipelines: Mapping[str, object], batch_size: int, workers: int, seconds: float
) -> None:
    workers = min(workers or count_cores(), count_cores())
    order = np.random.default_rng(0).permutation(
        int(Storage(str(path), {}, os_cache=True).reader.num_samples)
    )
    indices = np.resize(order, _BATCHES * workers * batch_size)
    print("Timing each step. The first time, this compiles the kernels...\n", flush=True)
    _print_costs(measure_costs(path, pipelines, indices[:batch_size]))
    loaders: dict[str, Iterable[object]] = {}
    try:
        baseline = Baseline(path, pipelines, indices)
        loaders[_BASELINE] = baseline.make_loader(batch_size, workers)
        left_out = ", ".join(dict.fromkeys(baseline.left_out))
        note = f"The DataLoader does less: it leaves out {left_out}." if left_out else ""
    except PipelineError as error:
        note = f"A DataLoader cannot run this pipeline: {error.problem}"
    with Loader(path, batch_size, workers, indices=indices, seed=0, pipelines=pipelines) as ours:
        rates = _measure_rates({_OURS: ours, **loaders}, len(indices), seconds)
        notes = [note, *ours.explain().notes]
    print(f"\nImages per second, with {workers} workers and batches of {batch_size}:")
    for name, rate in rates.items():
        is_compared = name == _OURS and _BASELINE in rates
        ratio = f"  ({rate / rates[_BASELINE]:.1f}x)" if is_compared else ""
        print(f"  {name:<12}{rate:9,.0f}{ratio}")
    for line in filter(None, notes):
        print(line)


def _print_costs(costs: list[tuple[PlannedStep, float]]) -> None:
    rows = [
        (name_field(step), name_step(step), step.runs, f"{1e6 * cost:8,.0f}", step.reason or "")
        for step, cost in costs
    ]
    print(format_table(("field", "step", "runs", "µs/image", "reason"), rows))
    print("\nEach step ran alone, on one core. Compiled steps take less together, as they fuse.")
    if uncompiled := [(step, cost) for step, cost in costs if step.runs == "python"]:
        step, cost = max(uncompiled, key=lambda timed: timed[1])
        share = cost / sum(seconds for _, seconds in costs)
        print(
            f"The costliest step that is not compiled is {step.name} ({share:.0%}): {step.reason}."
        )
    else:
        print("No step runs in Python.")


def _measure_rates(
    loaders: Mapping[str, Iterable[object]], samples: int, seconds: float
) -> dict[str, float]:
    """Return each loader's median rate. After a warm-up, the loaders alternate epoch by epoch."""

    def time_epoch(loader: Iterable[object]) -> float:
        start = time.perf_counter()
        for _ in loader:
            pass
        return samples / (time.perf_counter() - start)

    for loader in loaders.values():
        time_epoch(loader)
    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds * len(loaders)
    while not rounds or time.monotonic() < deadline:
        rounds.append([time_epoch(loader) for loader in loaders.values()])
    return dict(zip(loaders, map(statistics.median, zip(*rounds, strict=True)), strict=True))
