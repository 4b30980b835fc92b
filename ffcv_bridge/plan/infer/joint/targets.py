"""Warns if torchvision v2 would pass over a `Joint`'s `.target`, and so misalign it."""

import torch

from ffcv_bridge.calling.generators import Generators
from ffcv_bridge.ir.samples import find_kind
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.infer.joint.together import JointField
from ffcv_bridge.trees import list_leaves


def warn_of_ignored_targets(context: Context, fields: list[JointField]) -> None:
    for field in fields:
        if field.role != "target" or not _is_plain_data(field):
            continue
        if Generators(field.entry.transform.joint.transform).is_library_code:
            context.warn_once(
                field.entry,
                "a library's transform leaves this target unchanged, as it holds no tv_tensors or "
                "images. Make them in a function before .target, or use .boxes or .mask",
            )


def _is_plain_data(field: JointField) -> bool:
    spec = field.step.spec
    if spec.kind is not None and not spec.output.is_guessed:
        return False
    return not any(
        find_kind(leaf) in ("pil", "tensor") and type(leaf) is not torch.Tensor
        for leaf in list_leaves(list(field.step.probe))
    )
