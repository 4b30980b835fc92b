"""Finds the random generators of AlbumentationsX's transforms.

Each transform and each composition has a pair of generators, which may not exist before its first
draw. The outermost one in a call supplies the draws of all that it contains. Only the thread that
created a pair uses it: any other thread gets a pair of its own, seeded once from a snapshot.
"""

import sys
from typing import Any

MODULE = "albumentations.core.invocation"
# The attributes that hold generators, and those that record which thread and process they are for.
ATTRIBUTES = frozenset(
    {
        *("_concurrent_py_random", "_concurrent_random_generator", "_thread_rng_streams"),
        *("_configured_py_random", "_configured_random_generator", "_invocation_index"),
        *("_manual_random_state", "_rng_context", "_rng_epoch", "_rng_initialized"),
        *("_rng_process_id", "_rng_source_thread_id", "_seed_lock"),
    }
)


def is_owner(value: object) -> bool:
    """Whether `value` is a transform or a composition that has such generators."""
    module = sys.modules.get(MODULE)
    return issubclass(type(value), getattr(module, "InvocationRngOwner", ()))


def list_state(owner: object) -> list[Any]:
    """The objects that lead to all of its generators, whichever thread they are for."""
    return [value for name, value in vars(owner).items() if name in ATTRIBUTES]


def bind_to_thread(owner: Any, lender: Any) -> tuple[Any, Any]:
    """Make this thread's calls of `owner` draw from the lender's generators, and return those.

    An owner may be its own lender.
    """
    streams = owner._reserve_invocation_streams()
    lender._ensure_configured_random_sources()
    streams.random_generator = lender._configured_random_generator
    streams.py_random = lender._configured_py_random
    return streams.random_generator, streams.py_random
