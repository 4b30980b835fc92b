"""Takes an FFCV operation through FFCV's protocol: accept, declare, generate."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ffcv.pipeline.state import State
from ffcv.transforms import ImageMixup, LabelMixup

from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.runtime.tasks.operation import (
    Code,
    RunOperation,
    SharedState,
    generating_for,
)
from ffcv_bridge.utils.errors import PipelineError, describe_exception
from ffcv_bridge.utils.trees import list_leaves


@contextmanager
def reporting_setup_errors(entry: Entry, state: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        given = "" if state.shape is None else f" for {state.dtype} of shape {state.shape}"
        raise PipelineError(
            f"{entry.site} cannot be set up{given}: {describe_exception(error)}.",
            remedy="Check its settings and its place in the list.",
        ) from error


def declare_custom(context: Context, entry: Entry, state: Any) -> tuple[Any, Any]:
    """Return the operation's next state and its request for memory."""
    with reporting_setup_errors(entry, state):
        if entry.stored is not None and context.storage is not None:
            entry.transform.accept_field(entry.stored.handler)
            entry.transform.accept_globals(entry.stored.metadata, context.storage.memory_read)
        after, query = entry.transform.declare_state_and_memory(replace(state))
        tuple(map(int, after.shape))  # Fails here, with context, if the shape is invalid.
        return after, query


def prepare_custom(
    context: Context,
    entry: Entry,
    state: Any,
    query: Any,
    compiles: bool,
    may_fall_back: bool = False,
) -> RunOperation:
    """Return the task for an operation that was just declared with `state`.

    As in FFCV, its code is kept until the loader is told to recompile. But code that was generated
    for other sizes would write out of bounds, so a change of those renews it too.
    """
    operation = entry.transform
    key = entry.field, entry.position, id(operation), compiles, _list_sizes(state, query)
    # In parallel, Numba would draw a mixup's weights on unseeded threads, and the labels would no
    # longer match the pixels.
    draws_weights = isinstance(operation, ImageMixup | LabelMixup) and not operation.same_lambda
    threads = 1 if draws_weights else context.resources.threads.count
    with reporting_setup_errors(entry, state):
        shared_query = operation.declare_shared_memory(state)
        if key not in context.code:
            with generating_for(threads):
                functions = operation.generate_code(), operation.generate_code_for_shared_state()
                if not callable(functions[0]):
                    raise TypeError("generate_code() returned no function")
                context.code[key] = [
                    each and Code(each, compiles, may_fall_back, threads) for each in functions
                ]
    code, fill = context.code[key]
    shared = SharedState(id(operation), shared_query, fill) if fill else None
    return RunOperation(entry.site, entry.salt, code, query, shared)


def _list_sizes(*requests: object) -> str:
    """Describe the arrays in FFCV's `State`s and `AllocationQuery`s."""
    arrays = [leaf for leaf in list_leaves(requests) if leaf is not None]
    return repr([(tuple(map(int, array.shape or ())), array.dtype) for array in arrays])


def to_state(spec: SampleSpec) -> Any:
    """Convert a sample spec to FFCV's `State`."""
    return State(spec.kind == "numpy" and bool(spec.jit_mode), spec.device, spec.shape, spec.dtype)
