"""Inference for a transform that mixes the samples of a batch, and their labels."""

from collections.abc import Set
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.calling.calls import Call, Chain, isolate
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.calling.joint import Mixing
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.ir.roles import Role
from ffcv_bridge.ir.spec import OutputFormat, SampleSpec
from ffcv_bridge.plan.graph import Ready
from ffcv_bridge.plan.infer.conversions import Draft
from ffcv_bridge.plan.infer.joint.together import JointField
from ffcv_bridge.plan.probing import make_alike
from ffcv_bridge.runtime.tasks.arrange import Pick
from ffcv_bridge.runtime.tasks.python import CallOnBatch


def is_mixer(transform: Any, roles: Set[Role]) -> bool:
    """The user's own callable is one if it is given nothing but images and labels."""
    adapter = find_adapter(transform)
    is_unknown = adapter.mask_kind is None and adapter.list_kinds(transform) is None
    is_known = adapter.mixes_labels(transform) or adapter.mixes_samples(transform)
    return is_known or (is_unknown and roles == {"image", "labels"})


def infer_mixer(draft: Draft, members: list[JointField]) -> None:
    entry = members[0].entry
    if [member.role for member in members] != ["image", "labels"]:
        raise PipelineError(
            f"{entry.site} mixes a batch. It needs .image in one list and .labels in another, "
            "and takes no other member."
        )
    images, labels = draft.to_output_format(members[0].step), members[1].step
    images = draft.arrange(images, OutputFormat("tensor", "chw", images.spec.device))
    labels = labels if labels.spec.kind is None else draft.to_output_format(labels)
    before = images.spec

    def make_task(transform: Any) -> CallOnBatch:
        chain = Chain([Call(Mixing(transform), Conversion())], before.device)
        return CallOnBatch(entry.site, chain, entry.salt)

    probe = make_task(draft.context.prober.copy(entry.transform))
    results = draft.context.prober.run(probe, make_alike(images.probe), labels.probe, in_full=True)
    task = make_task(isolate(entry.transform))
    action = Ready(task, "caller", "it mixes the samples of a batch")
    spec = SampleSpec(None, None, (), None, before.output, before.device)
    both = draft.add(entry, images, action, spec, lambda: results, f"a batch: {before}")
    both.others, both.partners = (labels,), ((members[1].entry, f"a batch: {labels.spec}"),)

    output = OutputFormat("tensor", device=results[1].device, is_foreign=True, is_guessed=True)
    specs = (
        before.observe_result(before, results[0][0]),
        SampleSpec.observe(results[1][0], None, output),
    )
    for number, (member, after) in enumerate(zip(members, specs, strict=True)):
        action, after = Ready(Pick(number)), replace(after, is_batch=True)
        member.step = draft.add(
            member.entry, both, action, after, partial(getitem, results, number)
        )
