"""Takes an FFCV operation through FFCV's protocol: accept, declare, generate."""

from dataclasses import replace

from ffcv.pipeline.graph import INITIAL_STATE
from ffcv.pipeline.state import State
from ffcv.transforms import ImageMixup, LabelMixup, MixupToOneHot

from ffcv_bridge.ffcv_compat.reading import find_manager
from ffcv_bridge.ffcv_compat.rowwise import ROWWISE, infer_rowwise
from ffcv_bridge.ffcv_compat.running import (
    Code,
    RunOperation,
    SharedState,
    apply_state,
    generating_for,
    to_state,
)
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.infer.conversions import (
    arrange,
    convert,
    reporting_setup_errors,
    to_jit_array,
    to_output_format,
)
from ffcv_bridge.loading.plan.probing import equalize_sizes
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.trees import list_leaves


def infer_with_ffcv(context: Context, entry: Entry, source: Step) -> Step:
    """Infer an operation that runs its own code."""
    if type(entry.transform) in ROWWISE:
        return infer_rowwise(context, entry, source)
    return _infer_custom(context, entry, source)


def prepare_decoder(context: Context, entry: Entry) -> tuple[RunOperation, State]:
    """Return the task of a custom decoder, and the state that it declares."""
    assert context.storage is not None
    state, query = _declare(context, entry, INITIAL_STATE)
    task = _prepare(context, entry, INITIAL_STATE, query, compiles=True)
    return replace(task, decodes=entry.stored, manager=find_manager(context.storage)), state


def _infer_custom(context: Context, entry: Entry, source: Step) -> Step:
    """Infer a custom operation. Its declared state shows if it is compiled, and takes an array."""
    if type(entry.transform) is MixupToOneHot:
        source = arrange(context, source, source.spec.output.as_tensor())
        output = source.spec.output.as_tensor()
        source = convert(context, source, replace(source.spec, output=output))
    as_output = source.spec.as_output()
    requires_jit = type(entry.transform) in (ImageMixup, LabelMixup)
    try:
        state, query = _declare(context, entry, to_state(as_output))
    except PipelineError:
        if as_output.kind != "tensor":
            raise
        requires_jit = True  # FFCV's `State` refuses JIT mode for tensors.
    else:
        requires_jit = requires_jit or state.jit_mode

    # An operation that inherits its JIT mode would be compiled if no foreign step preceded it.
    if requires_jit or (as_output.kind == "numpy" and as_output.maker == "loader"):
        source, before = to_jit_array(context, source)
        if to_state(before) != to_state(as_output):
            state, query = _declare(context, entry, to_state(before))
    else:
        source = to_output_format(context, source)
        before = source.spec
    task = _prepare(context, entry, to_state(before), query, state.jit_mode, not requires_jit)
    if not before.is_declared:
        task = replace(task, expected=before)

    def make_probe() -> object:
        return context.prober.run(task, equalize_sizes(source.probe), full_batch=True)

    after = replace(apply_state(before, state), is_declared=True)
    return make_step(entry, [source], task, after, make_probe, str(before))


def _declare(context: Context, entry: Entry, state: State) -> tuple[State, object]:
    """Return the operation's next state and its request for memory."""
    with reporting_setup_errors(entry, state):
        if entry.stored is not None and context.storage is not None:
            manager = find_manager(context.storage)
            entry.transform.accept_field(manager.reader.handlers[entry.stored.name])
            entry.transform.accept_globals(entry.stored.metadata, manager.memory_read)
        after, query = entry.transform.declare_state_and_memory(replace(state))
        tuple(map(int, after.shape))  # Fails here, with context, if the shape is invalid.
        return after, query


def _prepare(
    context: Context,
    entry: Entry,
    state: State,
    query: object,
    compiles: bool,
    may_fall_back: bool = False,
) -> RunOperation:
    """Return the task for an operation that was just declared with `state`.

    As in FFCV, its code is kept until the loader is told to recompile. But code that was generated
    for other sizes would write out of bounds, so a change of those renews it too.
    """
    operation = entry.transform
    # Each plan makes a new instance of a default decoder.
    owner = id(type(operation) if entry.is_implied else operation)
    key = entry.field, entry.position, owner, compiles, _list_sizes(state, query)
    # In parallel, Numba would draw a mixup's weights on unseeded threads, and the labels would no
    # longer match the pixels.
    draws_weights = isinstance(operation, ImageMixup | LabelMixup) and not operation.same_lambda
    threads = 1 if draws_weights else context.resources.threads.count
    with reporting_setup_errors(entry, state):
        shared_query = operation.declare_shared_memory(state)
        if key not in context.code:
            with generating_for(threads):
                function = operation.generate_code()
                fill = operation.generate_code_for_shared_state()
                if not callable(function):
                    raise TypeError("generate_code() returned no function")
                code = Code(function, compiles, may_fall_back, threads)
                fill = fill and Code(fill, compiles, may_fall_back, threads)
            # Holding the operation keeps another from getting its id, and with that its code.
            context.code[key] = operation, code, fill
    _, code, fill = context.code[key]
    shared = SharedState(id(operation), shared_query, fill) if fill else None
    return RunOperation(entry.site, entry.salt, code, query, shared)


def _list_sizes(*requests: object) -> str:
    """Describe the arrays in FFCV's `State`s and `AllocationQuery`s."""
    arrays = [leaf for leaf in list_leaves(requests) if leaf is not None]
    return repr([(tuple(map(int, array.shape or ())), array.dtype) for array in arrays])
