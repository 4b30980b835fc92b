"""Declares kernels, their helpers and other compiled functions."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import numba
import numpy as np

from ffcv_bridge.compiler.ir.expressions import Value
from ffcv_bridge.compiler.ir.printing import format_values
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.compiler import Function, register_helper
from ffcv_bridge.compiler.kernels.vm.frame import FRAME, Frame
from ffcv_bridge.compiler.kernels.vm.functions import NativeFunction, request_function
from ffcv_bridge.utils.caching import cached_property

KernelFunction = Callable[[Frame, KernelSettings], int | None]


def helper(function: Function) -> Function:
    """Make `function` callable from kernels. It is compiled into, and cached with, its callers."""
    return register_helper(function)


def inlined(function: Function) -> Function:
    """Like `helper`, but always inlined: an inner loop that contains a call does not vectorise."""
    return register_helper(function, forceinline=True)


@cache
def find_function(function: Callable[..., int | None]) -> NativeFunction:
    """Request a C function of integers and addresses. A kernel's setting gets its address."""
    return request_function(function, (numba.int64,) * function.__code__.co_argcount)


def call_function(function: Callable[..., int | None], *arguments: int) -> int:
    """Compile and call a function of integers and addresses, without the GIL."""
    return find_function(function).ctypes(*arguments)


def call_with_arrays(function: Callable[..., object], *arguments: object) -> object:
    """Compile and call a function as `numba.njit` would, but with our cache."""
    native = request_function(function, tuple(map(numba.typeof, arguments)), is_c_function=False)
    return native.require().entry_point(*arguments)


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
    """A function of a frame and settings. Calling this with settings makes an instruction.

    The function returns nothing, or a `Status` if it can fail other than by a `MemoryError`.
    """

    function: KernelFunction
    settings: tuple[tuple[str, type], ...]
    touches_pixels: bool

    def __call__(self, *, salt: int = 0, **settings: Any) -> "Instruction":
        """Bind settings. An array or a function given for an integer is passed by address."""
        elements = tuple(
            np.dtype(settings[name] if kind is Element else f"S{settings[name] + 1:d}")
            for name, kind in self.settings
            if kind in _COMPILED_IN
        )
        return Instruction(self, settings, salt, *_specialise(self, elements))


@cache
def _specialise(kernel: Kernel, elements: tuple[np.dtype, ...]) -> tuple[NativeFunction, np.dtype]:
    """Request a kernel's code. Returns it, and the type of its settings."""
    given = iter(elements)
    fields = [
        (name, next(given) if kind in _COMPILED_IN else kind) for name, kind in kernel.settings
    ]
    settings_type = np.dtype(fields, align=True)
    arguments = numba.from_dtype(FRAME), numba.from_dtype(settings_type)
    variant = "".join(f"_{element.str[1:]}" for element in elements)
    return request_function(kernel.function, arguments, variant), settings_type


@dataclass(frozen=True, eq=False)
class Instruction:
    """A kernel with its settings. `salt` makes its draws independent of every other step's."""

    kernel: Kernel
    settings: dict[str, Any]  # As given. Keeps alive the arrays whose addresses are in `record`.
    salt: int
    code: NativeFunction
    settings_type: np.dtype
    parameters: tuple[Value, ...] = ()  # The expressions that its `terms` setting computes.

    @property
    def functions(self) -> list[NativeFunction]:
        """All the compiled functions that it runs."""
        values = self.code, *self.settings.values()
        return [value for value in values if isinstance(value, NativeFunction)]

    @cached_property
    def record(self) -> np.ndarray:
        """The settings as the kernel reads them."""
        record = np.zeros(1, self.settings_type)
        for name, kind in self.kernel.settings:
            value = self.settings[name]
            if isinstance(value, NativeFunction):
                record[name] = value.address
            elif kind not in _COMPILED_IN:
                record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
        return record

    def __str__(self) -> str:
        hidden = ("terms", "count") if self.parameters else ()
        shown = [
            f"{name}={_format_setting(value, dict(self.kernel.settings)[name])}"
            for name, value in self.settings.items()
            if name not in hidden
            and not isinstance(value, np.uintp | NativeFunction)  # The address of a C function.
        ]
        shown += [format_values(self.parameters)] if self.parameters else []
        return f"{self.kernel.function.__name__}({', '.join(shown)})"


def _format_setting(value: Any, kind: type) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 16 else f"<{value.nbytes} bytes>"
    if isinstance(value, Enum):
        return value.name
    return np.dtype(value).name if kind is Element else str(value)


def kernel(*, touches_pixels: bool = False, **settings: type) -> Callable[[KernelFunction], Kernel]:
    """Declare a kernel and its settings, each `int`, `float`, `Element` or `Constant`.

    Kernels that touch pixels must not change the viewport's size, because they are skipped in the
    dry run that computes the size of each result.
    """
    return lambda function: Kernel(function, tuple(settings.items()), touches_pixels)
