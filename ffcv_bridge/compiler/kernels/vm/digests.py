"""Digests everything that goes into a compiled function, which names its files in the cache.

Numba compiles in each helper that a function calls, and freezes each global that they read. It
notices a change only in the function's own file. This digest follows the same references, in the
loaded objects. So it holds even if a file is edited after its import, and covers no unused code.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target
from numba.core.typing import Signature

# The versions of these packages stand for their code.
_TOOLCHAIN = frozenset({"llvmlite", "numba", "numpy", *sys.stdlib_module_names})
_NUMBA_SETTINGS = "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE"
_PRINTABLE = (
    *(bool, bytes, complex, float, int, range, slice, str, type(None), type(...)),
    *(np.dtype, np.generic, np.ufunc, BuiltinFunctionType, Signature),
)


class Undigestible(TypeError):
    """A function refers to an object of an unknown kind, so its code must not be cached."""


def digest_inputs(*inputs: object) -> str:
    """Return a digest of `inputs`, of all that they refer to, and of the compiler and the CPU."""
    versions = sys.version_info[:2], llvmlite.__version__, numba.__version__, np.__version__
    settings = [repr(getattr(numba.config, name, None)) for name in _NUMBA_SETTINGS]
    processor = cpu_target.target_context.codegen().magic_tuple()
    tokens = _Walk().describe((versions, settings, processor, inputs))
    return hashlib.sha256("\0".join(tokens).encode()).hexdigest()[:16]


class _Walk:
    """Turns objects into tokens that are equal in every process."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}  # Of the functions and classes described so far.

    def describe(self, value: object) -> Iterator[str]:
        yield type(value).__name__
        if isinstance(value, FunctionType | type):
            yield from self._describe_definition(value)
        elif isinstance(value, Enum):
            yield from self.describe((type(value), value.name))
        elif isinstance(value, _PRINTABLE):
            yield repr(value)
        elif isinstance(value, tuple | list):
            yield str(len(value))
            for item in value:
                yield from self.describe(item)
        elif isinstance(value, np.ndarray):
            yield from self.describe((value.dtype, value.shape, value.strides, value.tobytes()))
        elif isinstance(value, numba.types.Type):
            yield from (str(value), str(getattr(value, "sig", None)))
        elif isinstance(value, ir.Type):
            yield str(value)
        else:
            yield from self.describe(_list_parts(value))

    def _describe_definition(self, definition: FunctionType | type) -> Iterator[str]:
        if definition in self._numbers:
            yield str(self._numbers[definition])
            return
        self._numbers[definition] = len(self._numbers)
        yield f"{definition.__module__}.{definition.__qualname__}"
        if _is_toolchain(definition.__module__):
            return
        if isinstance(definition, FunctionType):
            yield from self.describe(_list_references(definition))
        elif issubclass(definition, Enum):
            yield from self.describe([(member.name, member.value) for member in definition])
        else:
            members = [item for item in vars(definition).items() if _is_written(*item)]
            yield from self.describe((definition.__bases__, members))


def _is_toolchain(module: str) -> bool:
    return module.partition(".")[0] in _TOOLCHAIN


def _is_written(name: str, member: object) -> bool:
    """Whether a class's member comes from its body, rather than from Python or a metaclass."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))


def _list_parts(value: object) -> object:
    if isinstance(value, CodeType):
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        return value.co_code, value.co_consts, value.co_names, value.co_freevars, arguments
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, ModuleType) and _is_toolchain(value.__name__):
        return value.__name__
    if hasattr(value, "__wrapped__"):  # Such as an intrinsic.
        return value.__wrapped__, getattr(value, "_prefer_literal", None)
    raise Undigestible(f"{value!r} cannot be digested")


def _list_references(function: FunctionType) -> list[object]:
    """Return the function's code, and every object that the code can read."""
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = function.__defaults__, function.__kwdefaults__
    references: list[object] = [function.__code__, closure, defaults, vars(function)]
    for name, *attributes in _list_global_reads(function.__code__):
        value = function.__globals__.get(name)  # A builtin is known by its name alone.
        for attribute in attributes:
            if isinstance(value, ModuleType) and not _is_toolchain(value.__name__):
                value = getattr(value, attribute)
        references.append(value)
    return references


@cache
def _list_global_reads(code: CodeType) -> list[list[str]]:
    """Return each global that `code` reads, with the attributes that follow, as in `d.STEPS`."""
    reads: list[list[str]] = []
    is_following = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            reads.append([instruction.argval])
            is_following = True
        elif is_following and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            reads[-1].append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            raise Undigestible(f"{code.co_name} imports {instruction.argval}")
        elif instruction.opname != "EXTENDED_ARG":
            is_following = False
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return reads + [read for inner in nested for read in _list_global_reads(inner)]
