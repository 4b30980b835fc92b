"""Redirects a library's random draws from the global generators to private ones, on one thread.

The training program may be drawing from the global generators on another thread, so they cannot be
reseeded and restored. For torch, a function mode redirects the draws. For Python and NumPy, the
names `random` and `np` in the library's modules are temporarily replaced by proxies, which forward
to the real modules on other threads.
"""

import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ffcv_bridge.adapters.calling.torch_state import push_mode
from ffcv_bridge.utils.locks import make_global_lock
from ffcv_bridge.utils.undoing import Undo

# torch's functions and methods that draw, and take `generator=`.
TORCH_DRAWS = frozenset(
    {
        *("_sample_dirichlet", "_standard_gamma", "bernoulli", "bernoulli_", "binomial"),
        *("cauchy_", "exponential_", "geometric_", "log_normal_", "multinomial", "normal"),
        *("normal_", "poisson", "rand", "randint", "randn", "random_", "randperm", "uniform_"),
    }
)
_FILLS = {"rand_like": "uniform_", "randn_like": "normal_"}  # No `generator=` before torch 2.10.
_REAL = {"random": random, "py_random": random, "np": np}

_lock = make_global_lock()
_users: defaultdict[str, set[Undo]] = defaultdict(set)  # The active redirections of each module.


class _Targets(threading.local):
    def __init__(self) -> None:
        self.by_module: dict[str, dict[str, Any]] = {}


_targets = _Targets()


class ScopedMode(TorchFunctionMode):
    """A function mode that has no effect once its scope has ended.

    torch pops a mode while the mode runs. After Ctrl-C, it may push the mode back much later.
    """

    is_active = True

    def activate(self, undo: Undo) -> None:
        undo.add(setattr, self, "is_active", False)
        push_mode(undo, self)


class RedirectTorch(ScopedMode):
    """Passes `find_generator(device)` to each draw that would use a default generator."""

    def __init__(self, find_generator: Callable[[torch.device], torch.Generator | None]) -> None:
        super().__init__()
        self._find_generator = find_generator

    def __torch_function__(
        self, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(function, "__name__", None)
        if (name not in TORCH_DRAWS and name not in _FILLS) or not self.is_active:
            return function(*arguments, **keywords) if keywords else function(*arguments)
        keywords = dict(keywords or {})
        generator = keywords.pop("generator", None)
        if generator is None or generator is torch.default_generator:
            tensors = [
                argument
                for argument in (*arguments, *keywords.values())
                if torch.is_tensor(argument)
            ]
            own = (tensors[0] if tensors else torch.empty(0)).device
            generator = self._find_generator(torch.device(keywords.get("device") or own))
        if name in _FILLS:
            empty = torch.empty_like(*arguments, **keywords)
            return getattr(empty, _FILLS[name])(generator=generator)
        return function(*arguments, **keywords, generator=generator)


class _Overlay:
    """Looks attributes up in `top` first, and then in `base`."""

    def __init__(self, top: object, base: object) -> None:
        self._top = top
        self._base = base

    def __getattr__(self, name: str) -> Any:
        return getattr(self._top if hasattr(self._top, name) else self._base, name)


class _Proxy:
    """Replaces the global `name` in `module`, and forwards to the current thread's target."""

    def __init__(self, module: str, name: str) -> None:
        self._module = module
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        targets = _targets.by_module.get(self._module, _REAL)
        return getattr(targets[self._name], attribute)


@contextmanager
def redirecting(packages: Sequence[str], python: object, numpy: object) -> Iterator[None]:
    """Make the modules in `packages` use `python` as `random`, and `numpy` as `np.random`."""
    modules = _list_modules(tuple(packages), len(sys.modules)) if packages else []
    overlay = SimpleNamespace(random=_Overlay(numpy, np.random))
    targets = dict.fromkeys(_REAL, _Overlay(python, random)) | {"np": _Overlay(overlay, np)}
    with Undo() as undo:
        undo.set(_targets, "by_module", _targets.by_module | dict.fromkeys(modules, targets))
        undo.add(_update_users, modules, set.discard, undo)
        _update_users(modules, set.add, undo)
        yield


def _update_users(
    modules: list[str], change: Callable[[set[Undo], Undo], None], user: Undo
) -> None:
    """Add or remove a redirection. A module holds proxies while it has any."""
    with _lock:
        for module in modules:
            change(_users[module], user)
            names = vars(sys.modules[module])
            for name in _list_names(names):
                names[name] = _Proxy(module, name) if _users[module] else _REAL[name]


@lru_cache(maxsize=16)
def _list_modules(packages: tuple[str, ...], imported: int) -> list[str]:
    """List the modules to patch. `imported` counts all modules, so an import renews the cache."""
    prefixes = tuple(f"{package}." for package in packages)
    modules = [entry for entry in sys.modules.copy().items() if f"{entry[0]}.".startswith(prefixes)]
    return [name for name, module in modules if _list_names(getattr(module, "__dict__", {}))]


def _list_names(names: dict[str, Any]) -> list[str]:
    return [
        real for real in _REAL if names.get(real) is _REAL[real] or type(names.get(real)) is _Proxy
    ]
