"""Declares kernels, compiles them with Numba on first use, and caches them on disk."""

import contextlib
import hashlib
import pickle
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher

from ffcv_bridge.ir.expressions import Value
from ffcv_bridge.ir.printing import format_values
from ffcv_bridge.kernels.vm.digests import Undigestible, digest_inputs
from ffcv_bridge.kernels.vm.frame import FRAME
from ffcv_bridge.kernels.vm.numba_state import release_compiler_locks
from ffcv_bridge.undoing import Undo

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy"}  # Kernels never raise; they return a status.


def helper(function: Function) -> Function:
    """Make `function` callable from kernels. It is compiled into, and cached with, its callers."""
    return _register(function, _OPTIONS)


def inlined(function: Function) -> Function:
    """Like `helper`, but always inlined: an inner loop that contains a call does not vectorise."""
    return _register(function, {**_OPTIONS, "forceinline": True})


def _register(function: Function, options: Mapping[str, object]) -> Function:
    vars(function)["options"] = options  # For the digests of its callers.
    return numba.extending.register_jitable(**options)(function)


class _CacheFiles(CompileResultCacheImpl):
    """Puts a digest of all that goes into the code in each cache file's name.

    Numba alone would miss a change to a helper in another file. Also, a given name always holds the
    same code, so any number of processes and machines can write to one cache folder at once.
    """

    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        self._digest = digest
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}-{self._digest}"


class _CheckedFiles(IndexDataCacheFile):
    """Appends a checksum to each file. Numba would otherwise load corrupt code, and crash."""

    def _dump(self, value: Any) -> bytes:
        content = super()._dump(value)
        return content + hashlib.sha256(content).digest()  # `pickle` ignores trailing bytes.

    def _load_data(self, name: str) -> Any:
        content = Path(self._data_path(name)).read_bytes()
        if hashlib.sha256(content[:-32]).digest() != content[-32:]:
            raise OSError(f"{name} is damaged")
        return pickle.loads(content)


class _Cache(FunctionCache):
    """A cache whose failures cause recompilation, never an error."""

    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        self._impl_class = partial(_CacheFiles, digest=digest)
        super().__init__(function)
        self._cache_file.__class__ = _CheckedFiles

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged index can raise anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)


def find_cache_folder() -> str | None:
    """Return the kernel cache's folder, or None if no folder is writable."""
    try:
        return _Cache(call_function, digest="").cache_path
    except RuntimeError:
        return None


@cache
def compile_function(function: Callable[..., int], *argument_types: Any) -> Any:
    """Return `function` as a C function with an int64 result: see `.address` and `.ctypes`."""
    compiled = CFunc(function, (argument_types, numba.int64), locals={}, options=dict(_OPTIONS))
    _enable_cache(compiled, function, argument_types, _OPTIONS)
    with Undo() as undo:
        release_compiler_locks(undo)
        compiled.compile()
    return compiled


@cache
def compile_dispatcher(function: Callable[..., Any]) -> Any:
    """`numba.njit` with our cache, for a function that takes arrays."""
    dispatcher = numba.njit(function)
    _enable_cache(dispatcher, function)
    return dispatcher


def _enable_cache(compiled: CFunc | Dispatcher, function: Callable[..., Any], *how: object) -> None:
    """`how` holds whatever decides the code besides `function`."""
    # Numba raises RuntimeError when no folder at all is writable.
    with contextlib.suppress(RuntimeError, Undigestible):
        compiled._cache = _Cache(function, digest_inputs(function, *how))


def call_function(function: Callable[..., int], *arguments: int) -> int:
    """Compile and call a function of integers and addresses, without the GIL."""
    return compile_function(function, *[numba.int64] * len(arguments)).ctypes(*arguments)


def find_function(function: Callable[..., int]) -> np.uintp:
    """Compile a function of integers and addresses. Kernels `call` the address that is returned."""
    arguments = [numba.int64] * function.__code__.co_argcount
    return np.uintp(compile_function(function, *arguments).address)


class Element:
    """Marks a setting that is given as a NumPy dtype, and reaches the kernel as a zero of it.

    The kernel is compiled once per dtype used. It must not pass its whole `settings` to a helper:
    Numba names compiled code by a record type's number, which differs between processes.
    """


class Constant:
    """Marks a small integer setting for which the kernel is compiled anew, as for an `Element`.

    The setting's type holds the value. `constant(settings.name)` returns it.
    """


_COMPILED_IN = Element, Constant


@dataclass(frozen=True)
class Kernel:
    """A function `(frame, settings) -> status`. Calling it with settings makes an instruction."""

    function: Callable[[Any, Any], int]
    settings: tuple[tuple[str, type], ...]
    touches_pixels: bool

    def __call__(self, *, salt: int = 0, **settings: Any) -> "Instruction":
        """Bind settings. An array given for an integer setting is passed by address."""
        elements = tuple(
            np.dtype(settings[name] if kind is Element else f"S{settings[name] + 1:d}")
            for name, kind in self.settings
            if kind in _COMPILED_IN
        )
        address, settings_type = _specialise(self, elements)
        record = np.zeros(1, settings_type)
        for name, kind in self.settings:
            if kind not in _COMPILED_IN:
                value = settings[name]
                record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
        return Instruction(self, settings, salt, address, record)


@cache
def _specialise(kernel: Kernel, elements: tuple[np.dtype, ...]) -> tuple[int, np.dtype]:
    """Compile or load a kernel. Returns its address, and the type of its settings."""
    given, original = iter(elements), kernel.function
    fields = [(name, next(given) if it in _COMPILED_IN else it) for name, it in kernel.settings]
    settings_type = np.dtype(fields, align=True)
    # Each specialisation needs a unique name, for its symbols and its cache files.
    function = types.FunctionType(original.__code__, original.__globals__)
    function.__qualname__ = "_".join([original.__name__, *(it.str[1:] for it in elements)])
    arguments = numba.from_dtype(FRAME), numba.from_dtype(settings_type)
    return compile_function(function, *arguments).address, settings_type


@dataclass(frozen=True, eq=False)
class Instruction:
    """A kernel with its settings. `salt` makes its draws independent of every other step's."""

    kernel: Kernel
    settings: dict[str, Any]  # As given. Keeps alive the arrays whose addresses are in `record`.
    salt: int
    address: int  # The compiled kernel's entry point.
    record: np.ndarray  # The settings as the kernel reads them.
    parameters: tuple[Value, ...] = ()  # The expressions that its `terms` setting computes.

    def __str__(self) -> str:
        hidden = ("terms", "count") if self.parameters else ()
        shown = [
            f"{name}={_format_setting(value, dict(self.kernel.settings)[name])}"
            for name, value in self.settings.items()
            if name not in hidden
            and not isinstance(value, np.uintp)  # The address of a C function.
        ]
        shown += [format_values(self.parameters)] if self.parameters else []
        return f"{self.kernel.function.__name__}({', '.join(shown)})"


def _format_setting(value: Any, kind: type) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 16 else f"<{value.nbytes} bytes>"
    if isinstance(value, Enum):
        return value.name
    return np.dtype(value).name if kind is Element else str(value)


def kernel(
    *, touches_pixels: bool = False, **settings: type
) -> Callable[[Callable[[Any, Any], int]], Kernel]:
    """Declare a kernel and its settings, each `int`, `float`, `Element` or `Constant`.

    Kernels that touch pixels must not change the viewport's size, because they are skipped in the
    dry run that computes the size of each result.
    """
    return lambda function: Kernel(function, tuple(settings.items()), touches_pixels)
