"""Flattens formulas to the list of terms that the kernel works through."""

from typing import Any

import numpy as np

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.ir.descriptions import Box
from ffcv_bridge.ir.expressions import Expression, Value
from ffcv_bridge.kernels.vm.expressions import TERM, Opcode, evaluate
from ffcv_bridge.kernels.vm.frame import MOST_VALUES
from ffcv_bridge.kernels.vm.jit import Instruction


def flatten(*values: Value) -> np.ndarray:
    """Return terms that leave `values` in the frame. A formula that recurs is worked out once."""
    if len(values) > MOST_VALUES:  # The rest would overwrite the frame's picks.
        raise Declined(f"it has {len(values)} parameters, and a kernel takes at most {MOST_VALUES}")
    terms: list[tuple[Any, ...]] = []
    numbers: dict[Value, int] = {}

    def add(value: Value) -> int:
        if value not in numbers:
            if isinstance(value, Expression):
                operands = [*map(add, value.operands), 0, 0, 0][:3]
                terms.append((Opcode[value.operation.upper()], *operands, 0))
            else:
                terms.append((Opcode.CONSTANT, 0, 0, 0, value))
            numbers[value] = len(terms) - 1
        return numbers[value]

    for position, value in enumerate(values):
        terms.append((Opcode.OUTPUT, add(value), 0, 0, position))
    return np.array(terms, TERM)


def set_values(salt: int, *values: Value) -> Instruction:
    terms = flatten(*values)
    return evaluate(salt=salt, terms=terms, count=len(terms))


def list_values(box: Box) -> tuple[Value, ...]:
    return box.height, box.width, box.top, box.left, box.fits
