"""`compile`: a faster version of a Dataset, or of a transform."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from ffcv_bridge.adapters.base import CompiledTransform, name_transform
from ffcv_bridge.adapters.calling.calls import copy_transform
from ffcv_bridge.adapters.calling.generators import Generators, preserving_rng_state
from ffcv_bridge.adapters.compositions import list_children
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.codegen.probe_images import make_smooth_probe
from ffcv_bridge.lazy.datasets import compile_dataset, is_dataset
from ffcv_bridge.lazy.entry import call_compiled
from ffcv_bridge.lazy.hooks import install_hooks
from ffcv_bridge.lazy.image import make_lazy
from ffcv_bridge.lazy.log import Log
from ffcv_bridge.lazy.nodes import Node
from ffcv_bridge.lazy.scope import scope
from ffcv_bridge.utils.explanation import Plan, PlannedStep

_LOGGED_CALLS = 64  # `explain()` describes this many calls. Logging all would slow them down.
_TRIAL_CALLS = 16
_TRIAL_SIZE = (384, 512)


SomeDataset = TypeVar("SomeDataset", bound=Dataset[Any])


@overload
def compile(transform: SomeDataset) -> SomeDataset: ...
@overload
def compile(transform: Any) -> Any: ...
def compile(transform: Any) -> Any:
    """Return a Dataset or a transform that gives the same results as this one, faster.

    Use it wherever the original would go. The original's own code runs, so it draws what it would
    draw, and the two share their attributes. It can be pickled if the original can, starts no
    thread or process, and survives a fork.
    """
    if is_dataset(transform):
        return compile_dataset(transform)
    if not callable(transform):
        raise TypeError(
            f"compile() takes a Dataset, a transform or a function, not {transform!r:.60}. For a "
            "list of transforms, pass a Compose of them. For a DataLoader, compile its Dataset."
        )
    return transform if isinstance(transform, CompiledCallable) else CompiledCallable(transform)


class CompiledCallable(CompiledTransform):
    """Its public attributes, but for `explain`, are the transform's. Methods run compiled too."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        self._log = Log()
        self._calls = 0
        install_hooks()

    def __call__(self, /, *args: object, **kw: object) -> Any:
        return self._run(self._transform, *args, **kw)

    def _run(self, function: Callable[..., Any], /, *args: object, **kw: object) -> Any:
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
        label = ", ".join(step for step in map(name_transform, others) if step not in listed)
        own = PlannedStep("image", label, "python", "its arguments", log.summarise())
        rows = log.list_steps("image", name if label and not is_library else None)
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


def _list_own_steps(transform: Any) -> list[Any]:
    if children := list_children(transform):
        return [step for child in children for step in _list_own_steps(child)]
    return [] if find_adapter(transform).list_kinds(transform) else [transform]


def _try_copy(transform: Any) -> Log:
    """Guess that it takes one RGB image. The workers of a DataLoader keep their own logs."""
    log = Log()
    pixels = make_smooth_probe(*_TRIAL_SIZE, 3)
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
