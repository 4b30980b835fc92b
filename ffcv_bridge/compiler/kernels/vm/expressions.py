"""Evaluates a description's parameters for one sample. Expressions are flattened to terms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, auto

import numba
import numpy as np

from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.expressions import Expression, Value
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import draw_uniform, probit
from ffcv_bridge.compiler.kernels.vm.frame import MAX_VALUES, Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import REGISTERS, reserve

# One node of a flattened expression. Its operands `a`, `b` and `c` are indices of earlier terms.
TERM = np.dtype([("opcode", "i4"), ("a", "i4"), ("b", "i4"), ("c", "i4"), ("constant", "f8")])


class Opcode(IntEnum):
    CONSTANT = auto()
    OUTPUT = auto()  # Stores `a` in `frame.values[constant]`.
    ARGUMENT = auto()
    HEIGHT = auto()
    WIDTH = auto()
    UNIFORM = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    LESS = auto()
    WHERE = auto()
    FLOOR = auto()
    TRUNC = auto()
    ROUND = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    COS = auto()
    SIN = auto()
    PROBIT = auto()
    VARIABLE = auto()  # Reads `frame.values`, counting from its end.


@helper
def _apply(frame: Frame, term: KernelSettings, a: float, b: float, c: float) -> float:
    match term.opcode:
        case Opcode.CONSTANT:
            return term.constant
        case Opcode.ARGUMENT:
            return pointer(frame.arguments, np.float64)[int(a)]
        case Opcode.HEIGHT:
            return float(frame.y.size)
        case Opcode.WIDTH:
            return float(frame.x.size)
        case Opcode.UNIFORM:
            return draw_uniform(frame, a, b)
        case Opcode.ADD:
            return a + b
        case Opcode.SUBTRACT:
            return a - b
        case Opcode.MULTIPLY:
            return a * b
        case Opcode.DIVIDE:
            return a / b
        case Opcode.LESS:
            return 1.0 if a < b else 0.0
        case Opcode.WHERE:
            return b if a else c
        case Opcode.FLOOR:
            return np.floor(a)
        case Opcode.TRUNC:
            return np.trunc(a)
        case Opcode.ROUND:
            return np.rint(a)
        case Opcode.SQRT:
            return math.sqrt(a)
        case Opcode.EXP:
            return math.exp(a)
        case Opcode.LOG:
            return math.log(a)
        case Opcode.COS:
            return math.cos(a)
        case Opcode.SIN:
            return math.sin(a)
        case Opcode.PROBIT:
            return probit(a)
        case Opcode.VARIABLE:
            return frame.values[MAX_VALUES - 1 - int(a)]
    frame.values[int(term.constant)] = a
    return a


@helper
def evaluate_terms(frame: Frame, terms: int, count: int) -> None:
    """Set `frame.values`."""
    known = pointer(reserve(frame, REGISTERS, 8 * count), np.float64)
    for number, term in enumerate(numba.carray(pointer(terms, TERM), count)):
        known[number] = _apply(frame, term, known[term.a], known[term.b], known[term.c])


@kernel(terms=int, count=int)
def evaluate(frame: Frame, settings: KernelSettings) -> None:
    evaluate_terms(frame, settings.terms, settings.count)


def set_parameters(salt: int, parameters: Sequence[Value]) -> Instruction:
    """Return the instruction that puts `parameters` in `frame.values`."""
    terms = flatten(parameters)
    return replace(evaluate(salt=salt, terms=terms, count=len(terms)), parameters=tuple(parameters))


def flatten(values: Sequence[Value]) -> np.ndarray:
    """Return the terms that compute `values`. An expression that recurs is computed once."""
    if len(values) > MAX_VALUES:  # The rest would overwrite the frame's picks.
        raise Declined(f"it has {len(values)} parameters, and a kernel takes at most {MAX_VALUES}")
    terms: list[tuple[object, ...]] = []
    numbers: dict[Value, int] = {}

    def add(value: Value) -> int:
        if value not in numbers:
            if isinstance(value, Expression):
                operands = [*map(add, value.operands), 0, 0, 0][:3]
                terms.append((Opcode[value.operator.upper()], *operands, 0))
            else:
                terms.append((Opcode.CONSTANT, 0, 0, 0, value))
            numbers[value] = len(terms) - 1
        return numbers[value]

    for position, value in enumerate(values):
        terms.append((Opcode.OUTPUT, add(value), 0, 0, position))
    return np.array(terms, TERM)
