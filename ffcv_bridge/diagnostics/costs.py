"""The time that each step of a plan takes on one core."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ffcv_bridge.plan.explain import PlannedStep, explain
from ffcv_bridge.plan.fuse import count_uses, fuse
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.plan.infer.conversions import Context
from ffcv_bridge.plan.passes import read_and_infer
from ffcv_bridge.plan.units import lower
from ffcv_bridge.runtime.batch import InFlightBatch
from ffcv_bridge.runtime.resources import Resources
from ffcv_bridge.sampling.keys import derive_sample_keys
from ffcv_bridge.trees import copy_sample

_ROUNDS = 3  # After one that compiles.


def measure_costs(
    specs: Mapping[str, Any], context: Context, resources: Resources, indices: np.ndarray
) -> list[tuple[PlannedStep, float]]:
    """Return each step with its seconds for a sample. Each runs alone, on what it would get."""
    assert context.storage is not None
    _, steps, outputs = read_and_infer(specs, context)
    reasons: dict[Step, str] = {}
    fuse(steps, count_uses(steps, outputs), reasons)
    here = replace(context, storage=None)  # So that no step is sent to a worker.
    tasks = {step: lower([step], [step], here, resources).units[-1].task for step in steps}
    seconds: dict[Any, float] = defaultdict(float)
    with context.storage.open_pages(indices, len(indices), (), resources.readers) as pages:
        InFlightBatch(indices, indices, resources, pages).start_batch(0)
        for number in range(_ROUNDS + 1):
            keys = derive_sample_keys(0, number, indices, np.arange(len(indices)))
            job, values = InFlightBatch(indices, keys, resources, pages), dict[Step, Any]()
            for step, task in tasks.items():
                inputs = [copy_sample(values[source]) for source in step.sources]
                start = time.perf_counter()
                values[step] = job.resolve(task.run(job, *inputs))
                if number and step.given:
                    seconds[_identify(step)] += time.perf_counter() - start
                for error in job.damaged.values():
                    raise error
    rows = [(row, step) for step in steps for row in explain([step], reasons).steps[:1]]
    return [(row, seconds[_identify(step)] / _ROUNDS / len(indices)) for row, step in rows]


def _identify(step: Step) -> Any:
    """A member of a choice is a step for each turn, but is listed once."""
    entry = step.entry
    return entry.site, entry.origin, tuple(n for place, n in enumerate(entry.member) if place % 3)
