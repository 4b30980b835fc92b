"""Warns about transforms whose random draws we cannot seed."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ffcv_bridge.calling.calls import Chain
from ffcv_bridge.ir.samples import find_kind, to_array
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.entries import Entry
from ffcv_bridge.trees import list_leaves

_WARNING = (
    "it gave different results for the same sample and seed, so `seed` and resuming will not "
    "reproduce them. It keeps state, or draws from a generator that we cannot seed, such as one "
    "that it makes in each call. Draw from a global generator, or from one that it holds"
)


def check_draws(context: Context, entry: Entry, chain: Chain, call: Callable[[], Any]) -> None:
    """Run a seeded `call` of the user's code twice, and warn if results differ. Once per loader."""
    is_seeded = context.storage is not None
    if not is_seeded or entry.salt in context.repeated or chain.generators[0].is_library_code:
        return
    context.repeated.add(entry.salt)
    with chain.preserving_rng_state():
        chain.adopt_new_generators()
        first, second = (list(map(_summarise, list_leaves(call()))) for _ in range(2))
    if first != second:
        context.warn_once(entry, _WARNING)


def _summarise(leaf: Any) -> Any:
    """Return a digest that is equal for equal results, even if they hold NaN."""
    if isinstance(leaf, torch.Tensor):
        if not (leaf.is_cpu and leaf.layout == torch.strided):
            return None
        leaf = leaf.float() if leaf.dtype == torch.bfloat16 else leaf
    if find_kind(leaf) is not None or isinstance(leaf, numbers.Number | np.generic):
        array = to_array(leaf)
        return None if array.dtype.hasobject else hash(array.tobytes())
    return None
