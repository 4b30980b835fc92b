"""Runs Numba, with our own C entry point, and without the work that a kernel never uses.

Numba would give each helper a C wrapper and machine code of its own, although a kernel takes only
its LLVM IR.
"""

import gc
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import ClassVar, TypeVar

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.funcdesc import FunctionDescriptor

from ffcv_bridge.compiler.kernels.vm.frame import Status
from ffcv_bridge.utils.undoing import Undo

Function = TypeVar("Function", bound=Callable[..., object])

OPTIONS = {"error_model": "numpy"}  # Arithmetic never raises, so loops can vectorise.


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


def register_helper(function: Function, **options: object) -> Function:
    """Let compiled functions call `function`."""
    options |= OPTIONS
    vars(function)["options"] = options  # For the digests of its callers.
    numba.extending.register_jitable(
        **options, no_cfunc_wrapper=True, pipeline_class=_HelperCompiler
    )(function)
    return function


def add_c_wrapper(
    context: BaseContext, library: JITCodeLibrary, function: FunctionDescriptor, *_: object
) -> None:
    """Add an entry point that returns the function's integer, or `OK` if it returns nothing.

    The only exception that kernels raise is `MemoryError`, so an exception gives `OUT_OF_MEMORY`.
    Numba's own wrapper would print it and return 0, which passes for success.
    """
    word = ir.IntType(64)
    signature = function.restype, function.argtypes
    module = context.create_module("c_wrapper")
    callee_type = context.call_conv.get_function_type(*signature)
    callee = ir.Function(module, callee_type, function.llvm_func_name)
    wrapper_type = ir.FunctionType(word, list(map(context.get_value_type, function.argtypes)))
    wrapper = ir.Function(module, wrapper_type, function.llvm_cfunc_wrapper_name)
    builder = ir.IRBuilder(wrapper.append_basic_block())
    call = context.call_conv.call_function
    status, result = call(builder, callee, *signature, wrapper.args, attrs=("noinline",))
    if function.restype == numba.void:
        result = word(Status.OK.value)
    else:
        result = context.cast(builder, result, function.restype, numba.int64)
    builder.ret(builder.select(status.is_error, word(Status.OUT_OF_MEMORY.value), result))
    library.add_ir_module(module)


class _EntryCompiler(Compiler):
    def compile_extra(self, function: Callable[..., object]) -> CompileResult:
        context = self.state.targetctx
        add_wrapper = partial(add_c_wrapper, context)
        self.state.targetctx = context.subtarget(create_cfunc_wrapper=add_wrapper)
        result = super().compile_extra(function)
        if isinstance(result.signature.return_type, numba.types.Optional):  # It gets no wrapper.
            raise TypeError(f"{function.__name__} must return an integer always, or never.")
        return result


def run_numba(
    function: Callable[..., object], arguments: tuple[numba.types.Type, ...], is_c_function: bool
) -> CompileResult:
    """Compile a C function with an int64 result, or else a function that Python can call."""
    options = {**OPTIONS, "no_cpython_wrapper": True, "pipeline_class": _EntryCompiler}
    dispatcher = numba.njit(function, **(options if is_c_function else {}))
    with Undo() as undo:
        if gc.isenabled():  # Numba's many objects would set off collections of the whole heap.
            undo.add(gc.enable)
            gc.disable()
        dispatcher.compile(arguments)
    return dispatcher.overloads[arguments]
