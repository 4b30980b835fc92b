"""Runs Numba, without the work that a kernel never uses.

Numba would give each helper a C wrapper and machine code of its own, although a kernel takes only
its LLVM IR.
"""

import gc
from collections.abc import Callable
from types import SimpleNamespace
from typing import ClassVar

import numba
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult

from ffcv_bridge.utils.undoing import Undo

OPTIONS = {"error_model": "numpy"}  # Kernels never raise; they return a status.


class _HelperLibrary(JITCodeLibrary):
    """Holds LLVM IR for its callers to link. It never becomes machine code."""

    @property
    def codegen(self) -> SimpleNamespace:
        return SimpleNamespace(set_env=lambda name, environment: None)

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    """Compiles a helper once for all its callers, whose irrelevant flags Numba tells apart."""

    _results: ClassVar[dict[tuple[object, ...], CompileResult]] = {}

    def compile_extra(self, function: Callable[..., object]) -> CompileResult:
        state = self.state
        flags = self.state.flags
        key = function, tuple(state.args), flags.forceinline, flags.nrt, repr(flags.fastmath)
        if key not in self._results:
            state.library = _HelperLibrary(state.targetctx.codegen(), function.__qualname__)
            self._results[key] = super().compile_extra(function)
        return self._results[key]._replace(metadata={})  # Each caller adds its own timers.


def register_helper(function: Callable[..., object], options: dict[str, object]) -> None:
    """Let compiled functions call `function`."""
    options = {**options, "no_cfunc_wrapper": True, "pipeline_class": _HelperCompiler}
    numba.extending.register_jitable(**options)(function)


def run_numba(
    function: Callable[..., object], arguments: tuple[numba.types.Type, ...], is_c_function: bool
) -> CompileResult:
    """Compile a C function with an int64 result, or else a function that Python can call."""
    with Undo() as undo:
        if gc.isenabled():  # Numba's many objects would set off collections of the whole heap.
            undo.add(gc.enable)
            gc.disable()
        if not is_c_function:
            dispatcher = numba.njit(function)
            dispatcher.compile(arguments)
            return dispatcher.overloads[arguments]
        compiled = CFunc(function, (arguments, numba.int64), {}, dict(OPTIONS))
        result = compiled._compile_uncached()
        result.library._ensure_finalized()
        return result
