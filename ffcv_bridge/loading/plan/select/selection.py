"""Replaces library calls with kernels where possible, and records the reason where not."""

import contextlib
from dataclasses import replace

from ffcv_bridge.adapters.calling.calls import Call, Chain, DeclaredResult, isolate
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.describing import Described, describe, is_simple
from ffcv_bridge.adapters.calling.joint import OnMask, TargetCall
from ffcv_bridge.adapters.parity.transforms import ParityCheck, ParityError, check_parity
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import NATURAL_LAYOUT
from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.loading.plan.actions import (
    CallEach,
    Candidate,
    Compiled,
    CompiledTogether,
    ReadImages,
    get_candidate,
    start_program,
)
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import name_operation
from ffcv_bridge.loading.plan.graph import Graph, Row, Step
from ffcv_bridge.loading.plan.infer.conversions import skip_conversion
from ffcv_bridge.loading.plan.select.choices import expand_choice
from ffcv_bridge.loading.plan.select.mixing import select_mixer
from ffcv_bridge.loading.plan.select.own_code import trace
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange, GetItem
from ffcv_bridge.loading.runtime.tasks.base import DescribedTask
from ffcv_bridge.loading.runtime.tasks.joint import Pluck
from ffcv_bridge.loading.runtime.tasks.mixing import CallMixer
from ffcv_bridge.loading.runtime.tasks.program import StoredImages
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch

# A Joint's part that has only these effects gets no fallback, so that it can be fused.
_FUSED = (d.Crop, d.Flip, d.LookUpTable, d.Paint, d.RandomWindow, d.Resize, d.Warp)


def select(graph: Graph, context: Context, joins_programs: bool = True) -> Graph:
    """Run the pass. With `joins_programs=False`, each step gets its own program, for timing."""
    selector = _Selector(context, joins_programs)
    if context.compile:
        graph = _split_joints(graph)
        if not context.differences:
            _request_kernels(graph)

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        selected = selector.select(step.with_inputs(inputs))
        if len(graph.users[step]) > 1:
            selector.shared.add(selected)
        return selected

    return graph.rewrite(rule)


def _split_joints(graph: Graph) -> Graph:
    """Replace a `Joint`'s call with its parts, if kernels can do those that take several fields.

    Otherwise one call is faster, as tracing still compiles much of it.
    """
    # A replacement changes only later steps, so the earlier calls are still in the graph.
    for step in reversed(graph.steps):
        if isinstance(step.action, CallEach) and step.action.split and _have_kernels(step):
            plucks = filter(None, graph.users[step])
            numbers = {pluck: pluck.get_action(Pluck).number for pluck in plucks}
            split = step.action.split
            graph = graph.substitute({pluck: split[number] for pluck, number in numbers.items()})
    return graph


def _have_kernels(whole: Step) -> bool:
    earlier = set(Graph(whole.inputs).steps)
    fields: list[Step] = []
    for part in Graph(whole.get_action(CallEach).split).steps:
        if isinstance(part.action, CallEach) and part not in earlier:
            fields += part.action.fields
    try:
        return whole.entry.options.compile and all(
            _describe(field).is_pointwise or field.source.spec.fits_kernels for field in fields
        )
    except d.Declined:
        return False


def _request_kernels(graph: Graph) -> None:
    """Request all steps' kernels before the first is checked, so they compile side by side."""
    calls: list[Step] = []
    for step in graph.steps:
        if isinstance(step.action, CallEach):
            calls += step.action.fields or (step,)
    for step in calls:
        if step.get_action(CallEach).candidate and step.entry.options.compile:
            with contextlib.suppress(d.Declined):
                ParityCheck(_describe(step)).builder.request_kernels()


class _Selector:
    def __init__(self, context: Context, joins_programs: bool) -> None:
        self._context = context
        self._joins_programs = joins_programs
        self.shared: set[Step] = set()  # Steps with several users, whose programs must end there.
        self._fields: dict[Step, list[Step]] = {}  # The steps that replace a compiled Joint part.

    def select(self, step: Step) -> Step:
        match step.action:
            case ReadImages(stored, reading, uses_fast_dct):
                builder = ProgramBuilder.start_decoding(uses_fast_dct)
                builder = builder.add(reading, step.entry.site, step.entry.salt)
                return replace(step, action=Compiled(reading, StoredImages(stored), builder))
            case CallEach(fields=[_, *_]):
                return self._select_joint(step)
            case CallEach(candidate=Candidate()):
                return self._select_transform(step)
            case Pluck(number) if step.source in self._fields:
                return self._fields[step.source][number]
            case CallMixer():
                return select_mixer(self._context, step)
            case DescribedTask() if self._context.compile and not step.spec.is_batch:
                own = step.action.read()
                direct = step.with_inputs((skip_conversion(step.source),))
                return (own and self._compile(direct, own)) or step
            case Arrange(before=before) if step.source.spec.is_batch and not before.is_batch:
                # The previous step now runs on the whole batch, so there is nothing to collate.
                is_needed = step.rows or step.action.collates == "never"
                if not is_needed and step.source.spec.is_laid_out_as(step.spec):
                    return step.source
        return step

    def _may_compile(self, step: Step) -> bool:
        return self._context.compile and step.entry.options.compile

    def _select_transform(self, step: Step) -> Step:
        entry = step.entry
        before = step.source.spec
        given = get_candidate(step).spec
        may_compile = self._may_compile(step)
        is_separable = may_compile and entry.options.declared == DeclaredResult()
        described = None
        reason = None if may_compile else "compile=False"
        try:
            if may_compile or is_simple(entry.transform):
                described = _describe(step)
            if described and may_compile and given.device == CPU:
                self._check(step, described)
        except d.Declined as declined:
            reason = reason or str(declined)
            is_separable &= not (isinstance(declined, ParityError) and declined.part is described)
        is_pointwise = described is not None and described.is_pointwise
        is_torch_batch = before.is_batch and (before.kind, before.layout) == ("tensor", "chw")
        keeps_tensors = given.kind == step.spec.kind == "tensor"
        takes_batch = is_pointwise and is_torch_batch and keeps_tensors and not entry.picks
        if described and reason is None:
            if takes_batch and not (before.is_uint8_image and before.device == CPU):
                compiled = self._compile_after_convert(step, described.reading)
            else:
                compiled = self._compile(step, described.reading, falls_back=True)
        else:
            is_separable &= not takes_batch
            compiled = expand_choice(self._context, step, self.select) if is_separable else None
        if compiled:
            return compiled
        reason = reason or f"its input is a {before}"
        if takes_batch:
            return _call_on_batch(step, reason)
        step = leave_to_library(step, reason, not is_pointwise)
        if not may_compile or described is not None:
            return step
        return trace(self._context, step, given.pil_mode in ("L", "RGB"))

    def _select_joint(self, step: Step) -> Step:
        """Compile all fields or none, as kernels and libraries draw from different streams.

        The fields' programs have the same salts and the same choices, and so make the same draws.
        """
        action = step.get_action(CallEach)
        sources = step.source.inputs
        fields = action.fields
        if not self._may_compile(step):
            return step.with_reason("compile=False")
        try:
            if isinstance(action.call.transform, TargetCall):
                raise d.Declined("it takes a whole target")
            if any(field.spec.output.is_ragged for field in fields):
                raise d.Declined("boxes and keypoints are moved by their library")
            alone = [field.with_inputs((own,)) for field, own in zip(fields, sources, strict=True)]
            self._fields[step] = self._add_fallback(step, list(map(self._select_field, alone)))
        except d.Declined as declined:
            return trace(self._context, step.with_reason(str(declined)), True)
        return step

    def _add_fallback(self, step: Step, fields: list[Step]) -> list[Step]:
        """Let a Joint's part take samples of any format, unless it does little but move pixels.

        Its programs must then agree on which samples fit, so they are fused with no other step.
        Crops, flips and resizes would lose too much by that, as they narrow the decoding.
        """
        sources = step.source.inputs
        effects = d.list_effects(_describe(step.get_action(CallEach).fields[0]).reading)
        only_moves_pixels = all(isinstance(effect, _FUSED) for effect in effects)
        if only_moves_pixels or all(map(_has_one_format, sources)):
            return fields
        programs = [
            self._compile(field, field.action.reading, may_join=False)
            for field in fields
            if isinstance(field.action, Compiled)
        ]
        if len(compiled := tuple(filter(None, programs))) < len(fields):
            return fields
        both = (replace(step, inputs=sources, action=CompiledTogether(compiled, step), rows=()),)
        return [replace(field, inputs=both, action=GetItem(n)) for n, field in enumerate(fields)]

    def _select_field(self, step: Step) -> Step:
        described = _describe(step)
        name = step.entry.field
        before = step.source.spec
        is_natural = step.spec.layout == NATURAL_LAYOUT.get(step.spec.kind)
        if get_candidate(step).spec.device != CPU or not is_natural:
            raise d.Declined(f"field {name!r} is a {step.spec}")
        compiled = self._compile(step, described.reading)
        if not (compiled or described.is_pointwise):
            raise d.Declined(f"field {name!r} is a {before}")
        self._check(step, described)
        return compiled or leave_to_library(step, f"its input is a {before}", draws=False)

    def _compile_after_convert(self, step: Step, reading: d.Reading) -> Step | None:
        """Compile `Convert` followed by `Normalize`, common in FFCV, to one look-up table."""
        cast = step.source
        is_convert = name_operation(cast.entry.transform) == "Convert" and bool(cast.rows)
        if not is_convert or cast in self.shared:
            return None
        source = skip_conversion(cast.source)
        spec = source.spec
        table = d.LookUpTable(lambda image: image.to(cast.spec.dtype))
        is_on_cpu = spec.device == cast.spec.device == CPU
        if not (spec.is_uint8_image and spec.kind == "tensor" and is_on_cpu):
            return None
        first = self._compile(cast.with_inputs((source,)), (table,))
        return first and self._compile(step.with_inputs((first,)), reading)

    def _compile(
        self, step: Step, reading: d.Reading, falls_back: bool = False, may_join: bool = True
    ) -> Step | None:
        """Append the reading to the previous step's program, or else start a new program."""
        entry = step.entry
        source = step.source
        for pick in reversed(entry.picks):
            reading = (d.IfPicked(pick, reading),)
        may_join &= self._joins_programs and source not in self.shared
        may_continue = may_join and isinstance(source.action, Compiled)
        for continues in (True, False):
            if may_continue if continues else source.spec.fits_kernels:
                start = source.get_action(Compiled) if continues else start_program(source)
                with contextlib.suppress(d.Declined):
                    builder = start.builder.add(reading, entry.site, entry.salt)
                    action = Compiled(reading, start.source, builder, continues)
                    if falls_back and start.replaced is not None:
                        action = replace(action, replaced=(*start.replaced, step))
                    return replace(step, action=action)
        return None

    def _check(self, step: Step, described: Described) -> None:
        try:
            check_parity(described, get_candidate(step).spec.size, self._context.differences)
        except ParityError as error:
            if error.part.is_registered:  # The user expects it to be compiled.
                self._context.warn_once(step.entry, f"{error}. It runs in Python")
            raise


def _has_one_format(step: Step) -> bool:
    """A program without a fallback gives the same dtype and channels for every sample."""
    return isinstance(step.action, Compiled) and step.action.replaced is None


def _describe(step: Step) -> Described:
    """Describe a transform for its chosen input candidate. Raises `Declined`."""
    candidate = get_candidate(step)
    spec = candidate.spec
    if spec.kind is None:
        raise d.Declined("its input is not an image")
    described = describe(step.entry.transform, spec.as_input(candidate.is_mask))
    is_natural = len(spec.shape) == 3 and spec.layout == NATURAL_LAYOUT[spec.kind]
    if not is_natural or spec.pil_mode not in (None, "L", "RGB"):
        raise d.Declined(f"its input is a {spec}")
    if spec.tensor_class.__name__ not in ("Tensor", "Image"):
        raise d.Declined(f"its input is a {spec.tensor_class.__name__}")
    if candidate.conversion.rescale is not None:
        raise d.Declined("it follows kornia, whose floats must first be converted back to uint8")
    if not step.entry.options.is_probed:
        raise d.Declined("wrap() was told its result, so it was not probed")
    return described


def leave_to_library(step: Step, reason: str, draws: bool) -> Step:
    """Leave the step to its library. The transform is copied if calling it would change it."""
    action = step.get_action(CallEach)
    transform = isolate(step.entry.transform)
    transform = OnMask(transform) if get_candidate(step).is_mask else transform
    call = replace(action.call, transform=transform, draws=draws)
    return replace(step, action=replace(action, call=call)).with_reason(reason)


def _call_on_batch(step: Step, reason: str) -> Step:
    """Call a pointwise transform on the whole batch, which gives the same values much faster."""
    entry = step.entry
    before = step.source.spec
    chain = Chain([Call(isolate(entry.transform), Conversion())], before.device)
    task = CallOnBatch(entry.site, chain, None)
    row = Row(entry, f"a batch: {before}", reason, step.spec.device)
    return replace(step, action=task, spec=replace(step.spec, is_batch=True), rows=(row,))
