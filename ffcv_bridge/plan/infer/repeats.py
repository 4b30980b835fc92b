"""Warns of a transform whose draws we cannot seed."""

import numbers
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calls import CallFailed, Chain
from ffcv_bridge.adapters.samples import Conversion, find_kind, to_array
from ffcv_bridge.plan.infer.draft import Context
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.runtime.keys import hash_name
from ffcv_bridge.runtime.slots import copy_sample, list_leaves

_WARNING = (
    "it gave different results for the same sample and seed, so `seed` and resuming will not "
    "reproduce them. It keeps state, or draws from a generator that we cannot seed, such as one "
    "that it makes in each call. Draw from a global generator, or from one that it holds"
)


def watch_draws(
    context: Context, node: Node, chain: Chain, convert: Conversion, samples: list[Any]
) -> None:
    """Call the user's own code twice with the same keys. This is done once for each loader."""
    is_seeded = context.storage is not None
    if not is_seeded or node.salt in context.repeated or chain.generators[0].is_library_code:
        return
    context.repeated.add(node.salt)

    def call_each() -> list[Any]:
        results: list[Any] = []
        for number, sample in enumerate(samples):
            try:
                result = chain.apply(convert(copy_sample(sample)), [hash_name(node.salt, number)])
            except (CallFailed, TypeError):
                continue
            results += map(_summarise, list_leaves(result))
        return results

    with chain.leaving_no_trace():
        chain.adopt_new_generators()
        if call_each() != call_each():
            context.warn_once(node, _WARNING)


def _summarise(leaf: Any) -> Any:
    """Something equal for equal results, even those that hold NaN."""
    if isinstance(leaf, torch.Tensor):
        if not (leaf.is_cpu and leaf.layout == torch.strided):
            return None
        leaf = leaf.float() if leaf.dtype == torch.bfloat16 else leaf
    if find_kind(leaf) is not None or isinstance(leaf, numbers.Number | np.generic):
        array = to_array(leaf)
        return None if array.dtype.hasobject else hash(array.tobytes())
    return None
