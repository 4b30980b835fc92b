"""Works out a transform's parameters for one sample, from a list of terms."""

import math
from enum import IntEnum, auto
from typing import Any

import numba
import numpy as np

from ffcv_bridge.kernels.vm.draws import draw_uniform
from ffcv_bridge.kernels.vm.frame import Status
from ffcv_bridge.kernels.vm.intrinsics import pointer
from ffcv_bridge.kernels.vm.jit import helper, kernel
from ffcv_bridge.kernels.vm.scratch import REGISTERS, reserve

# Operands are the numbers of earlier terms.
TERM = np.dtype([("operation", "i4"), ("a", "i4"), ("b", "i4"), ("c", "i4"), ("constant", "f8")])


class Opcode(IntEnum):
    CONSTANT = auto()
    OUTPUT = auto()  # Makes `a` the frame's value number `constant`.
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


@helper
def _apply(frame: Any, term: Any, a: float, b: float, c: float) -> float:
    match term.operation:
        case Opcode.CONSTANT:
            return term.constant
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
    frame.values[int(term.constant)] = a
    return a


@helper
def evaluate_terms(frame: Any, terms: int, count: int) -> bool:
    """Set `frame.values`. Returns False if memory ran out."""
    memory = reserve(frame, REGISTERS, 8 * count)
    if not memory:
        return False
    known = pointer(memory, np.float64)
    for number, term in enumerate(numba.carray(pointer(terms, TERM), count)):
        known[number] = _apply(frame, term, known[term.a], known[term.b], known[term.c])
    return True


@kernel(terms=int, count=int)
def evaluate(frame: Any, settings: Any) -> int:
    is_done = evaluate_terms(frame, settings.terms, settings.count)
    return Status.OK if is_done else Status.OUT_OF_MEMORY
