"""Makes the conversion steps that inference inserts around transforms and operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Number

import torch

from ffcv_bridge.adapters.calling.calls import Call
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.compiler.ir.spec import Array, OutputFormat, SampleSpec, Tensor
from ffcv_bridge.loading.plan.actions import CallEach
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.probing import equalize_sizes
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange, Collating
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.utils.errors import PipelineError, describe_exception
from ffcv_bridge.utils.trees import copy_sample


@contextmanager
def reporting_setup_errors(entry: Entry, state: SampleSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        given = "" if state.shape is None else f" for {state.dtype} of shape {state.shape}"
        raise PipelineError(
            f"{entry.site} cannot be set up{given}: {describe_exception(error)}.",
            remedy="Check its settings and its place in the list.",
        ) from error


def apply_task(
    context: Context,
    entry: Entry,
    source: Step,
    task: Task,
    spec: SampleSpec,
    given: str | None = None,
) -> Step:
    """Return a step that runs `task` on the whole batch."""

    def make_probe() -> object:
        return context.prober.run(task, equalize_sizes(source.probe))

    return make_step(entry, [source], task, spec, make_probe, given)


def convert(
    context: Context,
    source: Step,
    spec: SampleSpec,
    entry: Entry | None = None,
    taken_as: SampleSpec | None = None,
    casts: bool = False,
    collates: Collating = "always",
) -> Step:
    """Return a step that converts to `spec`. Without `entry`, it is an internal conversion."""
    task = Arrange(source.entry.site, taken_as or source.spec, spec, casts, collates)
    given = None if entry is None else str(source.spec)
    return apply_task(context, entry or source.entry, source, task, spec, given)


def arrange(context: Context, source: Step, output: OutputFormat) -> Step:
    """Return a step whose value is one batch in that format."""
    source = _undo_rescaling(source)
    before = source.spec
    after = source.spec.arrange(output)
    if before.kind is None and not before.is_batch:
        keeps_objects = before.output.collation == "objects"
        if keeps_objects and not all(isinstance(sample, Number) for sample in source.probe):
            return to_list(context, source)
        step = convert(context, source, after)
        if not isinstance(batch := step.probe, torch.Tensor):  # Numbers collate into a tensor.
            return step
        spec = SampleSpec.observe(
            batch[0], None, OutputFormat(Tensor(batch.device), is_foreign=True)
        )
        return replace(step, spec=replace(spec, is_batch=True))
    if before.kind != after.kind == "tensor":
        after = after.view_as_float16()
    is_same = before.is_batch and before.is_laid_out_as(after)
    return source if is_same else convert(context, source, after)


def to_output_format(context: Context, source: Step) -> Step:
    """Undo our internal conversions, so that the user never sees them."""
    return arrange(context, source, source.spec.output)


def to_jit_array(context: Context, source: Step) -> tuple[Step, SampleSpec]:
    """Return a step whose batch suits FFCV's compiled operations, and the spec that they get."""
    output = source.spec.output
    axes = "hwc" if output.torch_image else output.axes
    array = OutputFormat(Array(), axes, is_guessed=output.is_guessed)
    step = arrange(context, source, array)
    if step is source and source.spec.maker != "jit_operation":  # Python may leave any strides.
        step = convert(context, source, source.spec)
    # A format that FFCV's conversions have set outlasts the operation. A foreign one does not.
    output = array if step.spec.output.is_foreign else step.spec.output
    return step, replace(step.spec, output=output, maker="jit_operation")


def to_list(context: Context, source: Step) -> Step:
    """Return a step whose value is always a list of the samples."""
    return convert(context, source, replace(source.spec, is_batch=True), collates="never")


def allow_lists(step: Step) -> Step:
    """Let the conversions that end in `step` pass on samples of differing sizes, as a list."""
    if not (isinstance(step.action, Arrange) and step.action.collates == "always"):
        return step
    action = replace(step.action, collates="if_alike")
    return replace(step, inputs=(allow_lists(step.source),), action=action)


def _undo_rescaling(source: Step) -> Step:
    if source.spec.encoding != "rescaled":
        return source
    call = Call(torch.nn.Identity(), Conversion("tensor", None, "to_uint8"), draws=False)
    results = [call.conversion(copy_sample(sample)) for sample in source.probe]
    spec = replace(source.spec, dtype=torch.uint8, encoding="plain")
    return make_step(source.entry, [source], CallEach(call), spec, lambda: results)


def skip_conversion(step: Step) -> Step:
    """If `step` is an internal conversion that kernels do not need, return its input."""
    is_ours = isinstance(step.action, Arrange) and not step.rows
    return step.source if is_ours and step.source.spec.fits_kernels else step
