"""Plans pipelines outside a loader, to print each pass's graph or to run steps separately."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.parse.specs import list_specs
from ffcv_bridge.loading.plan.passes import Specs, make_context, run_passes
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.runtime.tasks.fallbacks import RunOrFallBack
from ffcv_bridge.loading.runtime.tasks.program import RunProgram


@contextmanager
def open_context(
    path: str | Path, pipelines: Mapping[str, object], batch_size: int = 1
) -> Iterator[tuple[Specs, Context]]:
    """Yield the specs and the context that the passes need. Tasks run on one core."""
    storage = Storage(str(path), {}, os_cache=True).open_index()
    resources = Resources(1, 0)
    specs = list_specs(pipelines, storage.fields)
    indices = np.arange(int(storage.reader.num_samples))
    with closing(resources):
        yield specs, make_context(specs, storage, resources, batch_size, indices, compile=True)


def format_passes(path: str | Path, pipelines: Mapping[str, object]) -> dict[str, str]:
    """Return the graph after each pass as text, and the kernel instructions under "programs"."""
    with open_context(path, pipelines) as (specs, context):
        graphs = run_passes(specs, context)
    programs = []
    for number, step in enumerate(graphs["synchronize"].steps):
        tasks = step.task.programs if isinstance(step.task, RunOrFallBack) else [step.task]
        programs += [
            f"%{number}:\n{task.executable}" for task in tasks if isinstance(task, RunProgram)
        ]
    return {name: repr(graph) for name, graph in graphs.items()} | {"programs": "\n".join(programs)}
