"""Inference for a transform that mixes the samples of a batch, and their labels."""

from collections.abc import Set
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

from ffcv_bridge.adapters.calls import Call, Chain, isolate
from ffcv_bridge.adapters.joint import Mixing
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.samples import Conversion
from ffcv_bridge.adapters.targets import Role
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.plan.forms import Form, Home
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.joint.together import Strand
from ffcv_bridge.plan.infer.trials import make_alike
from ffcv_bridge.plan.steps import Ready
from ffcv_bridge.tasks.arrange import Pick
from ffcv_bridge.tasks.python import CallOnBatch


def is_mixer(transform: Any, roles: Set[Role]) -> bool:
    """The user's own callable is one if it is given nothing but images and labels."""
    adapter = find_adapter(transform)
    is_unknown = adapter.mask_kind is None and adapter.list_kinds(transform) is None
    is_known = adapter.mixes_labels(transform) or adapter.mixes_samples(transform)
    return is_known or (is_unknown and roles == {"image", "labels"})


def infer_mixer(draft: Draft, strands: list[Strand]) -> None:
    node = strands[0].node
    if [strand.role for strand in strands] != ["image", "labels"]:
        raise PipelineError(
            f"{node.site} mixes a batch. It needs .image in one list and .labels in another, "
            "and takes no other member."
        )
    images, labels = draft.bring_home(strands[0].step), strands[1].step
    images = draft.arrange(images, Home("tensor", "chw", images.form.device))
    labels = labels if labels.form.kind is None else draft.bring_home(labels)
    before = images.form

    def make_task(transform: Any) -> CallOnBatch:
        chain = Chain([Call(Mixing(transform), Conversion())], before.device)
        return CallOnBatch(node.site, chain, node.salt)

    trial = make_task(draft.context.trials.copy(node.transform))
    results = draft.context.trials.run(trial, make_alike(images.trial), labels.trial, in_full=True)
    task = make_task(isolate(node.transform))
    action = Ready(task, "caller", "it mixes the samples of a batch")
    form = Form(None, None, (), None, before.home, before.device)
    both = draft.add(node, images, action, form, lambda: results, f"a batch: {before}")
    both.others, both.partners = (labels,), ((strands[1].node, f"a batch: {labels.form}"),)

    home = Home("tensor", device=results[1].device, is_foreign=True, is_guessed=True)
    forms = before.observe_result(before, results[0][0]), Form.observe(results[1][0], None, home)
    for number, (strand, after) in enumerate(zip(strands, forms, strict=True)):
        action, after = Ready(Pick(number)), replace(after, is_batch=True)
        strand.step = draft.add(strand.node, both, action, after, partial(getitem, results, number))
