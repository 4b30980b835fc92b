"""Inference for a transform that mixes the samples of a batch, and their labels."""

from collections.abc import Set
from dataclasses import replace
from functools import partial
from operator import getitem

from ffcv_bridge.adapters.base import JointAdapter
from ffcv_bridge.adapters.calling.calls import Call, Chain, isolate
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.mixing import Mixing
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.roles import Role
from ffcv_bridge.compiler.ir.spec import OutputFormat, PythonObject, SampleSpec, Tensor
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Row, Step, make_step
from ffcv_bridge.loading.plan.infer.conversions import arrange, to_output_format
from ffcv_bridge.loading.plan.infer.joint.together import JointField
from ffcv_bridge.loading.plan.probing import equalize_sizes
from ffcv_bridge.loading.runtime.tasks.arrange import GetItem
from ffcv_bridge.loading.runtime.tasks.mixing import CallMixer
from ffcv_bridge.utils.errors import PipelineError


def is_mixer(transform: object, roles: Set[Role]) -> bool:
    """Whether it mixes samples. Unknown callables do if they get only images and labels."""
    adapter = find_adapter(transform)
    is_unknown = not isinstance(adapter, JointAdapter) and adapter.list_kinds(transform) is None
    is_known = adapter.mixes_labels(transform) or adapter.mixes_samples(transform)
    return is_known or (is_unknown and roles == {"image", "labels"})


def infer_mixer(context: Context, fields: list[JointField]) -> None:
    entry = fields[0].entry
    if [field.role for field in fields] != ["image", "labels"]:
        raise PipelineError(
            f"{entry.site} mixes a batch.",
            remedy="It needs .image in one list and .labels in another, and takes no other member.",
        )
    images = to_output_format(context, fields[0].step)
    labels = fields[1].step
    images = arrange(context, images, OutputFormat(Tensor(images.spec.device), "chw"))
    labels = labels if labels.spec.kind is None else to_output_format(context, labels)
    before = images.spec

    def make_task(transform: object) -> CallMixer:
        chain = Chain([Call(Mixing(transform), Conversion())], before.device)
        return CallMixer(entry.site, chain, entry.salt)

    probe = make_task(context.prober.copy(entry.transform))
    results = context.prober.run(probe, equalize_sizes(images.probe), labels.probe, full_batch=True)
    task = make_task(isolate(entry.transform))
    reason = "it mixes the samples of a batch"
    spec = SampleSpec(PythonObject(before.device))
    rows = tuple(
        Row(field.entry, f"a batch: {step.spec}", reason, before.device)
        for field, step in zip(fields, (images, labels), strict=True)
    )
    both = Step(entry, (images, labels), task, spec, rows, lambda: results)
    output = OutputFormat(Tensor(results[1].device), is_foreign=True, is_guessed=True)
    specs = (
        before.observe_result(before, results[0][0]),
        SampleSpec.observe(results[1][0], None, output),
    )
    for number, (field, after) in enumerate(zip(fields, specs, strict=True)):
        after = replace(after, is_batch=True)
        make_probe = partial(getitem, results, number)
        field.step = make_step(field.entry, [both], GetItem(number), after, make_probe)
