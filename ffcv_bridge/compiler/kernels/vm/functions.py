"""Compiled functions, which are requested first and loaded when they are needed.

When a needed function is not in the cache, all that have been requested are compiled side by side:
by this process, by its pool, and by any other process that needs them. Each compiles only what it
can claim, so no function is compiled twice.
"""

import ctypes
import importlib
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import NamedTuple

import numba
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock

from ffcv_bridge.compiler.kernels.vm import cache
from ffcv_bridge.compiler.kernels.vm.compile_pool import CompilePool
from ffcv_bridge.compiler.kernels.vm.compiler import OPTIONS, add_c_wrapper, run_numba
from ffcv_bridge.compiler.kernels.vm.digests import Undigestible, digest_inputs
from ffcv_bridge.compiler.kernels.vm.numba_state import release_compiler_locks
from ffcv_bridge.compiler.kernels.vm.progress import CompileReport
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.undoing import Undo

Types = tuple[numba.types.Type, ...]

_POLL_SECONDS = 0.02
_MAX_WAIT_SECONDS = 20  # For another process, which may have been stopped while it holds a claim.


@dataclass(eq=False)
class NativeFunction:
    """A Python function, as machine code for certain types of arguments."""

    function: Callable[..., object]
    arguments: Types
    variant: str = ""  # Tells apart the symbols of a function that is compiled for several types.
    is_c_function: bool = True  # If not, Python calls it, with any objects that Numba takes.
    result: CompileResult | None = field(default=None, repr=False)

    @cached_property
    def address(self) -> int:
        result = self.require()
        return result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)

    @cached_property
    def ctypes(self) -> Callable[..., int]:
        """Calls a C function of integers, without the GIL."""
        return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(self.arguments)))(self.address)

    @cached_property
    def entry(self) -> str | None:
        """Its name in the cache, or None if it must not be cached."""
        return self._name_entry()

    def _name_entry(self) -> str | None:
        convention = (OPTIONS, add_c_wrapper) if self.is_c_function else None
        try:
            digest = digest_inputs(self.function, self.arguments, convention)
        except Undigestible:
            return None
        return f"{self.function.__name__}{self.variant}-{digest}"

    @property
    def is_missing(self) -> bool:
        return self.result is None and not (self.entry and cache.has_entry(self.entry))

    def require(self) -> CompileResult:
        load_functions([self])
        assert self.result is not None
        return self.result

    def load(self) -> bool:
        if self.result is None and self.entry:
            self.result = cache.load_entry(self.entry)
        return self.result is not None

    def compile(self, is_forced: bool = False) -> bool:
        """Returns False if another process is compiling it."""
        with Undo() as undo:
            if self.entry and not (is_forced or cache.claim(self.entry, undo)):
                return False
            if not self.load():
                result = run_numba(self._rename(), self.arguments, self.is_c_function)
                if self.entry and self.entry == self._name_entry():  # A constant may have been set.
                    cache.save_entry(self.entry, result)
                self.result = result
        return True

    def _rename(self) -> Callable[..., object]:
        if not self.variant:
            return self.function
        function = FunctionType(self.function.__code__, self.function.__globals__)
        function.__qualname__ = self.function.__name__ + self.variant
        return function


_requested: dict[tuple[object, ...], NativeFunction] = {}
_missed: set[NativeFunction] = set()  # All that this process has found missing, for its report.


def request_function(
    function: Callable[..., object], arguments: Types, variant: str = "", is_c_function: bool = True
) -> NativeFunction:
    """Return the handle on a function. Nothing is compiled or loaded until one is needed."""
    key = function, arguments, variant, is_c_function
    return _requested.get(key) or _requested.setdefault(key, NativeFunction(*key))


def load_functions(functions: Iterable[NativeFunction]) -> None:
    """Load `functions`, after compiling those that are not in the cache."""
    if wanted := [function for function in functions if function.result is None]:
        with Undo() as undo:
            release_compiler_locks(undo)
            undo.hold(global_compiler_lock._lock)
            if missing := [function for function in dict.fromkeys(wanted) if not function.load()]:
                keep_compiling(undo).build(missing)


class _Build:
    """One thread's bout of compiling, with its pool and its report."""

    def __init__(self, undo: Undo) -> None:
        self._undo = undo
        self._report = CompileReport()
        self._offered: set[NativeFunction] = set()  # To the pool, or taken by this thread.
        undo.add(self._report.finish)

    @cached_property
    def _pool(self) -> CompilePool | None:
        return CompilePool.start(self._undo)

    def build(self, wanted: list[NativeFunction]) -> None:
        """Load `wanted`. While other processes hold those, compile what will be wanted later."""
        requested = list(_requested.values())
        later = [native for native in requested if native.is_missing and _is_importable(native)]
        self._share(wanted[0], later)
        waited = 0.0
        while wanted := [native for native in wanted if not native.load()]:
            self._report.update(sum(not native.is_missing for native in _missed), len(_missed))
            if any(native.compile(waited > _MAX_WAIT_SECONDS) for native in wanted):
                continue
            if not any(native.compile() for native in later if native.is_missing):
                time.sleep(_POLL_SECONDS)
                waited += _POLL_SECONDS

    def _share(self, first: NativeFunction, missing: list[NativeFunction]) -> None:
        """Offer the pool all new work but the `first`, which this thread is about to start."""
        self._offered.add(first)
        new = [native for native in missing if native not in self._offered]
        self._offered.update(new)
        _missed.update(self._offered)
        if new and self._pool:
            self._pool.offer([FunctionName.of(native).fill_cache for native in new])


class _Thread(threading.local):
    build: _Build | None = None


_thread = _Thread()


def keep_compiling(undo: Undo) -> _Build:
    """Keep the pool until `undo` ends, if one starts. It then works while this thread goes on."""
    build = _thread.build or _Build(undo)
    undo.set(_thread, "build", build)
    return build


def _is_importable(native: NativeFunction) -> bool:
    """Whether another process can find it by its `FunctionName`, and share its cache entry."""
    is_ours = native.function.__module__.startswith("ffcv_bridge.")
    return is_ours and native.is_c_function and native.entry is not None


class FunctionName(NamedTuple):
    """How another process finds one of our C functions."""

    module: str
    name: str
    arguments: Types
    variant: str

    @classmethod
    def of(cls, native: NativeFunction) -> "FunctionName":
        function = native.function
        return cls(function.__module__, function.__name__, native.arguments, native.variant)

    def request(self) -> NativeFunction:
        found = getattr(importlib.import_module(self.module), self.name)
        function = getattr(found, "function", found)  # Of a `Kernel`.
        return request_function(function, self.arguments, self.variant)

    def fill_cache(self) -> None:
        if (native := self.request()).is_missing:
            with global_compiler_lock:
                native.compile()


def list_loaded() -> list[NativeFunction]:
    """Return the C functions that this process has loaded, and that another could load too."""
    requested = list(_requested.values())
    return [native for native in requested if native.result is not None and _is_importable(native)]
