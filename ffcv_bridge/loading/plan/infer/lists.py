"""Decides whether a whole-batch function of the user's gets a list of samples or a stacked batch.

The choice holds for every batch, so it cannot depend on whether a batch's sizes happen to agree.
"""

from typing import Any

from ffcv_bridge.adapters.calling.calls import Call, Chain
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.compiler.ir.samples import find_kind
from ffcv_bridge.loading.plan.comparing import are_close
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.probing import are_alike, equalize_sizes
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch
from ffcv_bridge.utils.errors import PipelineError

_COUNT = 7  # Unlikely to be a number of channels, of views or of keys as well.
_FAILED = object()


def wants_list(context: Context, entry: Entry, source: Step, stacked: Step, listed: Step) -> bool:
    """Call the function both ways. `stacked` and `listed` hold the samples of `source`."""
    if (of_list := _try(context, entry, listed)) is _FAILED:
        return False
    if (of_stack := _try(context, entry, stacked)) is _FAILED:
        return True
    if _has_rows(of_stack) and not _has_rows(of_list):  # As with `batch * 2`, or `views[0]`.
        return False
    # A stacked dict or tuple has lost the samples: iterating over it gives its keys or its parts.
    are_nested = isinstance(stacked.probe, dict | tuple)
    return are_nested or not are_alike(source.probe) or are_close(of_list, of_stack)


def _try(context: Context, entry: Entry, step: Step) -> object:
    chain = Chain([Call(context.prober.copy(entry.transform), Conversion())], step.spec.device)
    try:
        with chain.preserving_rng_state():
            task = CallOnBatch(entry.site, chain, entry.salt)
            return context.prober.run_on(_COUNT, task, equalize_sizes(step.probe))
    except PipelineError:
        return _FAILED


def _has_rows(result: Any) -> bool:
    """Whether the result has an entry for each sample."""
    if isinstance(result, dict | tuple):
        return all(map(_has_rows, result.values() if isinstance(result, dict) else result))
    if kind := find_kind(result):
        return kind != "pil" and result.shape[:1] == (_COUNT,)
    return not isinstance(result, list) or len(result) == _COUNT
