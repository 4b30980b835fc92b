"""Warns about transforms whose random draws we cannot seed."""

from collections.abc import Callable

from ffcv_bridge.adapters.calling.calls import Chain
from ffcv_bridge.loading.plan.comparing import are_close
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.utils.trees import copy_pixels

_WARNING = (
    "it gave different results for the same sample and seed, so `seed` and resuming will not "
    "reproduce them. It keeps state, or draws from a generator that we cannot seed, such as one "
    "that it makes in each call. Draw from a global generator, or from one that it holds"
)


def check_draws(context: Context, entry: Entry, chain: Chain, call: Callable[[], object]) -> None:
    """Run a seeded `call` of the user's code twice, and warn if results differ. Once per loader."""
    is_seeded = context.storage is not None
    if not is_seeded or entry.salt in context.repeated or chain.generators.is_library_code:
        return
    context.repeated.add(entry.salt)
    with chain.preserving_rng_state():
        chain.generators.adopt_new()
        first = copy_pixels(call())  # The code may reuse the memory of its result.
        is_repeatable = are_close(first, call())
    if not is_repeatable:
        context.warn_once(entry, _WARNING)
