"""`compile`: a faster version of a transform, as a plain callable."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image

from ffcv_bridge.adapters.base import CompiledTransform, name_transform
from ffcv_bridge.adapters.compositions import list_children
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.calling.calls import copy_transform
from ffcv_bridge.calling.contents import search
from ffcv_bridge.calling.generators import Generators, preserving_rng_state
from ffcv_bridge.codegen.probe_images import make_smooth_probe
from ffcv_bridge.explanation import Plan, PlannedStep
from ffcv_bridge.ir.samples import find_kind, materialize
from ffcv_bridge.lazy.hooks import install_hooks
from ffcv_bridge.lazy.image import make_lazy
from ffcv_bridge.lazy.log import Log
from ffcv_bridge.lazy.nodes import Node
from ffcv_bridge.lazy.scope import run_in_scope, scope
from ffcv_bridge.trees import list_leaves

_LOGGED_CALLS = 64  # `explain()` describes this many calls. Logging all would slow them down.
_TRIAL_CALLS = 16
_TRIAL_SIZE = (384, 512)
_MAX_SEARCHED = 256  # Limits the search for lazy values in a result of an unknown class.


def compile(transform: Any) -> "Compiled":
    """Return a callable with the arguments and results of `transform`, which runs compiled.

    Use it wherever the transform would go, such as in a torch Dataset. The transform itself runs,
    so it draws what it would draw. It can be pickled, starts no thread or process, and survives a
    fork.
    """
    if not callable(transform):
        raise TypeError(
            f"compile() takes a transform or a function, not {transform!r:.60}. For a list of "
            "transforms, pass a Compose of them."
        )
    return transform if isinstance(transform, Compiled) else Compiled(transform)


class Compiled(CompiledTransform):
    """Its public attributes, but for `explain`, are the transform's. Methods run compiled too."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        self._log = Log()
        self._calls = 0
        install_hooks()

    def __call__(self, /, *args: Any, **kw: Any) -> Any:
        return self._run(self._transform, *args, **kw)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        if scope.is_active:  # The outer call makes the results real.
            return function(*args, **kw)
        self._calls += 1
        log = self._log if self._calls <= _LOGGED_CALLS else None
        return call_compiled(partial(function, *args, **kw), log)

    def explain(self) -> Plan:
        """Return what became of the pixels in the first calls, or else in a trial of a copy."""
        log = _try_copy(self._transform) if self._log.is_empty else self._log
        transform = self._transform
        is_library = bool(find_adapter(transform).list_kinds(transform))
        name = name_transform(transform)
        others = _list_own_steps(transform) if is_library else [transform]
        listed = () if log.compiled or log.forcing or log.declined else log.rows
        label = ", ".join(it for it in map(name_transform, others) if it not in listed)
        own = PlannedStep("image", label, "python", "its arguments", log.summarise())
        inside = name if label and not is_library else None
        rows = [
            PlannedStep("image", row.name, row.runs, row.given, row.reason, inside=inside)
            for row in log.rows.values()
        ]
        return Plan((own, *rows) if label else tuple(rows))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._transform, name)
        return partial(self._run, value) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._transform, name, value)

    def __repr__(self) -> str:
        return f"compile({self._transform!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return compile, (self._transform,)


def call_compiled(function: Callable[[], Any], log: Log | None = None) -> Any:
    """Call a function with the hooks acting, and make the values in its result real."""
    install_hooks()
    result = run_in_scope(function, True, log)
    for leaf in list_leaves(result):
        if not (find_kind(materialize(leaf)) or isinstance(leaf, Number | str | None)):
            for found in search(leaf, _MAX_SEARCHED):
                materialize(found.value)
    return result


def _list_own_steps(transform: Any) -> list[Any]:
    if children := list_children(transform):
        return [step for child in children for step in _list_own_steps(child)]
    return [] if find_adapter(transform).list_kinds(transform) else [transform]


def _try_copy(transform: Any) -> Log:
    """Guess that it takes one RGB image. The workers of a DataLoader keep their own logs."""
    log, pixels = Log(), make_smooth_probe(*_TRIAL_SIZE, 3)
    adapter = find_adapter(transform)
    with contextlib.suppress(Exception):
        transform = copy_transform(transform)
    with contextlib.suppress(Exception), preserving_rng_state([Generators(transform)]):
        for _ in range(_TRIAL_CALLS):
            takes_arrays = adapter.list_kinds(transform) == ("numpy",)
            image: np.ndarray | Image.Image
            image = pixels if takes_arrays else make_lazy(Node.of_pixels(pixels))
            call_compiled(partial(adapter.call, transform, image), log)
    return log
