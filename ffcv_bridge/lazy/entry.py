"""The ways into compiled code, for a transform and for a Dataset."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ffcv_bridge.lazy.hooks import install_hooks
from ffcv_bridge.lazy.hooks.opencv import call_with_our_decoders
from ffcv_bridge.lazy.log import Log
from ffcv_bridge.lazy.results import materialize_result
from ffcv_bridge.lazy.scope import run_in_scope, scope
from ffcv_bridge.utils.undoing import Undo

Result = TypeVar("Result")


def call_compiled(function: Callable[[], Result], log: Log | None = None) -> Result:
    """Call a function with the hooks acting, and make the values in its result real."""
    return materialize_result(_call_hooked(function, log))


def read_compiled(read: Callable[[], Result], is_sample: bool = True) -> Result:
    """Read from a Dataset. Inside a `DataLoader`, the result stays lazy until it is in a batch."""
    if fetch := scope.fetch:
        fetch.is_compiled = True
        fetch.limit_memory()
    if scope.is_active:
        install_hooks()
        return read()
    result = _call_hooked(read, scope.log)
    return materialize_result(result) if is_sample and not fetch else result


def read_keeping_files(read: Callable[[], Result]) -> Result:
    """Call a function as it is, except that a JPEG that it only opens and copies stays lazy."""
    install_hooks()
    with Undo() as undo:
        undo.set(scope, "keeps_files", True)
        return read()


def _call_hooked(function: Callable[[], Result], log: Log | None) -> Result:
    install_hooks()
    return run_in_scope(partial(call_with_our_decoders, function), True, log)
