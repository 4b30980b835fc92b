"""Decides which process makes each library call. This is part of the synchronize pass."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ffcv_bridge.adapters.calling.calls import Call, Chain, share_generators
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.generators import Generators
from ffcv_bridge.beton.reading.headers import HeaderReader
from ffcv_bridge.compiler.codegen.picks import make_picks
from ffcv_bridge.compiler.codegen.tables import tabulate
from ffcv_bridge.compiler.ir.samples import Kind, find_kind, name_dtype, to_array
from ffcv_bridge.compiler.ir.spec import CPU, InputSpec
from ffcv_bridge.lazy.fallback import LibraryStep
from ffcv_bridge.lazy.kernel_calls import Kernels
from ffcv_bridge.lazy.records import Record, TracedCall
from ffcv_bridge.loading.plan.actions import Action, CallEach, Compiled
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.infer.decoding import find_header_reader
from ffcv_bridge.loading.plan.worker_parity import differs_in_workers
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.loading.runtime.tasks.joint import Pluck, Zip
from ffcv_bridge.loading.runtime.tasks.program import MemoryImages
from ffcv_bridge.loading.runtime.tasks.python import CallHere, CallInWorkers
from ffcv_bridge.loading.runtime.tasks.sample_work import SampleWork, SizeEstimate
from ffcv_bridge.loading.workers.array_refs import (
    Pickling,
    count_bytes,
    list_array_bytes,
    mark_pickled,
)
from ffcv_bridge.loading.workers.pool import Unsendable
from ffcv_bridge.utils.trees import list_leaves

_DIFFERS = "it fails or gives other results in a worker, perhaps because a module was patched"


def place_calls(
    steps: Sequence[Step], users: Sequence[Action | None], context: Context
) -> Iterator[tuple[Sequence[Step], Task]]:
    """Yield parts of a `CallChain`'s steps, each with its task.

    Calls are sent to workers. Those that cannot be sent run on the caller's thread. `users` are the
    actions that take the last result.
    """
    calls = _list_calls(steps)
    work = _describe_work(steps, users)
    share_generators([call.transform for call in calls])
    is_traced = any(
        isinstance(call, TracedCall) or isinstance(call.transform, Kernels) for call in calls
    )
    make_chain = Record if is_traced else Chain
    if context.storage is None:
        yield steps, CallHere(make_chain(calls), replace(work, salts=None))
        return
    devices = [step.spec.device for step in (steps[0].source, *steps)]
    device = next((place for place in devices if place != CPU), CPU)
    if device == CPU:
        workers = context.resources.workers
        try:
            chain = workers.send(calls, context.resources.owner, make_chain)
            if all(step.entry.options.is_probed for step in steps):
                samples = work.prepare_inputs(list(steps[0].source.probe), context.prober.indices)
                if differs_in_workers(context, chain, make_chain, calls, work, samples):
                    raise Unsendable(_DIFFERS)
        except Unsendable as unsendable:
            if middle := len(steps) // 2:
                yield from place_calls(steps[:middle], (), context)
                yield from place_calls(steps[middle:], users, context)
                return
            where = f"it runs in the main process, as {unsendable}"
            reasons = [row.reason for row in steps[0].rows[:1] if row.reason]
            steps = [steps[0].with_reason(f"{reason}; {where}") for reason in reasons] or steps
        else:
            yield steps, CallInWorkers(workers, chain, work)
            return
    yield steps, CallHere(make_chain(calls, device), work)


def _list_calls(steps: Sequence[Step]) -> list[Call]:
    """Return the calls, without conversions where a result is passed on unchanged in the chain."""
    calls = []
    picks = None
    for step in steps:
        if isinstance(step.action, Compiled):
            calls.append(Call(_describe_kernels(step), Conversion(), draws=False))
        else:
            action = step.get_action(CallEach)
            is_as_is = picks == step.entry.picks and action.candidate and action.candidate.is_as_is
            calls.append(replace(action.call, conversion=Conversion()) if is_as_is else action.call)
        picks = step.entry.picks if isinstance(step.action, CallEach) else None
    return calls


def _describe_kernels(step: Step) -> Kernels:
    action = step.get_action(Compiled)
    source = action.source
    builder = action.builder
    assert isinstance(source, MemoryImages)
    kind: Kind = "tensor" if step.spec.kind == "tensor" else "numpy"
    result = InputSpec(kind, name_dtype(builder.image.dtype), builder.image.pixels.channels)
    parts = tuple(tabulate(builder.parts, source.pixels))
    fallback = pickle_fallback(action.replaced)
    return Kernels(source.site, source.spec, source.pixels, parts, result, fallback)


def pickle_fallback(steps: Sequence[Step] | None) -> bytes | None:
    """Return a `Fallback`'s steps. Few are ever needed, and pickling is the cheapest copy."""
    if steps is None:
        return None
    pairs = zip(_list_calls(steps), (step.entry for step in steps), strict=True)
    try:
        return pickle.dumps(
            [LibraryStep(call, entry.site, entry.salt, entry.picks) for call, entry in pairs]
        )
    except Exception:  # An object's `__reduce__` may raise anything.
        return None


def _describe_work(steps: Sequence[Step], users: Sequence[Action | None]) -> SampleWork:
    spec = steps[-1].spec
    # Images in a tuple come out of shared memory as arrays, which is right only for collation.
    is_collated = any(isinstance(user, Arrange | Pluck) for user in users)
    estimate = _estimate_size(steps) if spec.kind or is_collated else SizeEstimate()
    is_stacked = len(users) == 1 and isinstance(users[0], Arrange) and users[0].collates != "never"
    if spec.kind is None and is_stacked and not spec.output.is_ragged:
        sizes = {tuple(list_array_bytes(result)) for result in _mark_probe(steps[-1])}
        is_fixed = len(sizes) == 1 and not (estimate.per_input_byte or steps[-1].entry.picks)
        estimate = replace(estimate, arrays=sizes.pop()) if is_fixed else estimate
    sites = [step.entry.site for step in steps]
    salts = [None if isinstance(step.action, Compiled) else step.entry.salt for step in steps]
    picks = [
        make_picks(step.entry.picks) if isinstance(step.action, CallEach) else () for step in steps
    ]
    givens = [(step.rows[0].given if step.rows else str(step.source.spec)) for step in steps]
    interleave = spec.layout == "chw" and spec.output.wants_interleaved
    picklings = _choose_pickling(steps[0].source), _choose_pickling(steps[-1])
    is_library_code = all(Generators(step.entry.transform).is_library_code for step in steps)
    headers = {} if is_library_code else _find_headers(steps[0])
    return SampleWork(sites, givens, salts, picks, estimate, interleave, *picklings, headers)


def _find_headers(first: Step) -> dict[int | None, HeaderReader]:
    """Return a header reader for each decoded file that the first call takes as a PIL image."""
    if not isinstance(first.action, CallEach):
        return {}
    steps: dict[int | None, Step] = dict(enumerate(first.action.fields)) or {None: first}
    readers = {
        number: find_header_reader(step.source)
        for number, step in steps.items()
        if (candidate := step.get_action(CallEach).candidate) and candidate.spec.kind == "pil"
    }
    return {number: reader for number, reader in readers.items() if reader}


def _choose_pickling(step: Step) -> Pickling:
    """The sample of a `Joint` is a tuple, with an item for each field."""
    fields = step.inputs if isinstance(step.action, Zip) else ()
    if isinstance(step.action, CallEach):
        fields = step.action.fields
    pickling = tuple(field.spec.is_kept_object for field in fields)
    return pickling if any(pickling) else step.spec.is_kept_object


def _mark_probe(step: Step) -> list[object]:
    return [mark_pickled(sample, _choose_pickling(step)) for sample in step.probe]


def _estimate_size(steps: Sequence[Step]) -> SizeEstimate:
    """Estimate the size of a result, either as a constant or in proportion to the input."""
    inputs = _mark_probe(steps[0].source)
    results = _mark_probe(steps[-1])
    spec = steps[-1].spec
    sizes = [count_bytes(result) for result in results]
    slack, alignment = (4096, 64) if spec.kind is None else (0, spec.dtype.itemsize)
    before = list(map(_find_size, inputs))
    after = list(map(_find_size, results))
    if before != after and all(size == after[0] for size in after):
        return SizeEstimate(max(sizes) + slack, 0, alignment)
    growth = max(
        size / max(count_bytes(sample), 1) for sample, size in zip(inputs, sizes, strict=True)
    )
    return SizeEstimate(slack, growth, alignment)


def _find_size(sample: object) -> list[int]:
    """The lengths of the two longest axes, which are an image's height and width."""
    first = next(filter(find_kind, list_leaves(sample)), np.zeros(()))
    return sorted((to_array(first) if find_kind(first) == "pil" else first).shape)[-2:]
