"""Appends a library call to a node, once the library has confirmed what the kernels make of it."""

import time
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.parity.transforms import compare_pixels
from ffcv_bridge.adapters.templates import BoundCall, Template
from ffcv_bridge.compiler.codegen.builder import ProgramPart
from ffcv_bridge.compiler.codegen.probe_images import make_varied_probe
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import to_hwc_tensor
from ffcv_bridge.compiler.ir.spec import InputSpec
from ffcv_bridge.lazy.checks import check_once
from ffcv_bridge.lazy.nodes import Node, make_spec
from ffcv_bridge.lazy.programs import Fragment
from ffcv_bridge.lazy.scope import scope

CHECKED_SIZE = (1024, 1024)  # For a parity check, if the library rejects its small probes.
UNUSUAL = "there is no kernel for these arguments"
CHEAP = "its library is faster on pixels that exist"
_MAX_STEPS = 1024

_steps: dict[Hashable, tuple[Fragment, bool]] = {}  # What `record` has found, in one look-up.


def read_call(reader: Callable[..., BoundCall | None], *args: Any, **kw: Any) -> BoundCall:
    """A reader may try out its library, so it runs unhooked. Raises `Declined`."""
    was_active, scope.is_active = scope.is_active, False
    try:
        if (call := reader(*args, **kw)) is None:
            raise d.Declined(UNUSUAL)
    finally:
        scope.is_active = was_active
    return call


def record(
    name: str,
    call: BoundCall,
    node: Node,
    library: Callable[[Node], Any],
    is_interleaved: bool = False,
    variant: Hashable = None,
) -> tuple[Node, bool]:
    """Return the result's node, and whether the library would interleave it. Raises `Declined`.

    `library` makes the same call on the pixels of another node, for the parity check. Each
    `variant` of the call has a check of its own.
    """
    template = call.template
    if not template.reading:
        note_compiled(name, node.spec)
        return node, is_interleaved
    if (step := _steps.get((template, name, node.spec, is_interleaved, variant))) is None:
        fragment = _find_fragment(template, node.spec, len(call.arguments))
        key = name, template.kind, node.spec, is_interleaved, variant
        verdict = check_once(key, lambda: _check(call, fragment, node, library))
        if verdict is None:
            raise d.Declined("the installed release differs from our kernel")
        if len(_steps) >= _MAX_STEPS:
            _steps.clear()
        step = _steps[template, name, node.spec, is_interleaved, variant] = fragment, verdict
    return extend(name, node, step[0], 0, call.arguments, call.size or node.size), step[1]


def extend(
    name: str,
    node: Node,
    fragment: Fragment,
    key: int = 0,
    arguments: bytes = b"",
    size: tuple[int, int] | None = None,
) -> Node:
    """Like `Node.then`, and log the call."""
    result = node.then(fragment, key, arguments, size)
    if log := scope.log:
        log.note_compiled(name, node.spec, _time(node, result) if log.is_timing else 0.0)
    return result


def note_compiled(name: str, given: object) -> None:
    if scope.log:
        scope.log.note_compiled(name, given)


def note_declined(name: str, given: object, reason: object) -> None:
    if scope.log:
        scope.log.note_declined(name, given, str(reason))


def note_forcing(name: str, node: Node) -> None:
    if scope.log:
        scope.log.note_forcing(name, node.spec)


def _time(node: Node, result: Node) -> float:
    if node.dtype is torch.uint8:  # The earlier steps are not part of this one's time.
        node.keep()
    start = time.perf_counter()
    result.keep() if result.dtype is torch.uint8 else result.evaluate()
    return time.perf_counter() - start


@lru_cache(maxsize=_MAX_STEPS)
def _find_fragment(template: Template, given: InputSpec, argument_bytes: int) -> Fragment:
    result = make_spec(given.kind, given.dtype, d.count_channels(template.reading, given.channels))
    return Fragment([ProgramPart(template.reading)], given, result, argument_bytes)


def _check(
    call: BoundCall, fragment: Fragment, node: Node, library: Callable[[Node], Any]
) -> bool | None:
    """Return whether the library's result is interleaved, or None if the kernels differ from it."""
    pixels = make_varied_probe(*node.size, node.spec.channels)
    pixels = pixels / np.float32(255) if node.spec.is_float else pixels
    probe = Node.of_pixels(pixels, node.spec.kind)
    actual = probe.then(fragment, 0, call.arguments, call.size or node.size).copy_pixels()
    try:
        expected = to_hwc_tensor(library(probe))
    except Exception as error:  # The library will raise it again, for the real image.
        raise d.Declined(UNUSUAL) from error
    if compare_pixels(call.template.reading, torch.from_numpy(actual), expected) is not None:
        return None
    return expected.shape[2] > 1 and expected.stride(2) == 1
