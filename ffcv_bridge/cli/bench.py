"""`ffcv-bridge bench`: compares a pipeline's speed with a DataLoader's, and times each step."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.cli.diagnostics.baseline import Baseline
from ffcv_bridge.cli.diagnostics.costs import measure_costs
from ffcv_bridge.cli.diagnostics.rates import (
    BATCHES_PER_WORKER,
    limit_workers,
    measure_rates,
    print_rates,
)
from ffcv_bridge.loader import Loader
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.explanation import PlannedStep, name_field, name_step
from ffcv_bridge.utils.tables import format_table

_BASELINE = "DataLoader"


def run_bench(
    path: Path, pipelines: Mapping[str, object], batch_size: int, workers: int, seconds: float
) -> None:
    workers = limit_workers(workers)
    order = np.random.default_rng(0).permutation(Storage(str(path), {}, os_cache=True).sample_count)
    indices = np.resize(order, BATCHES_PER_WORKER * workers * batch_size)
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
        rates = measure_rates({"ffcv_bridge": ours, **loaders}, workers, seconds)
        notes = [note, *ours.explain().notes]
    print(f"\nImages per second, with {workers} workers and batches of {batch_size}:")
    print_rates(rates, batch_size, _BASELINE)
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
