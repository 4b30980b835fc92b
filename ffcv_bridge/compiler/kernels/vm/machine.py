"""The interpreter loop, which runs a list of instructions on each frame without the GIL."""

from collections.abc import Sequence
from functools import cache

import numba
import numpy as np

from ffcv_bridge.compiler.kernels.vm.draws import derive
from ffcv_bridge.compiler.kernels.vm.frame import FRAME, Status
from ffcv_bridge.compiler.kernels.vm.functions import NativeFunction, load_functions
from ffcv_bridge.compiler.kernels.vm.intrinsics import address_of, call, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, find_function
from ffcv_bridge.compiler.kernels.vm.scratch import find_scratch, needs_trimming, trim_scratch
from ffcv_bridge.compiler.kernels.vm.viewport import reset_axis

_ROW = np.dtype([("kernel", "i8"), ("settings", "i8"), ("salt", "u8")])


def _execute(rows: int, row_count: int, frames: int, frame_count: int, scratch: int) -> int:
    table = numba.carray(pointer(rows, _ROW), row_count)
    for frame in numba.carray(pointer(frames, FRAME), frame_count):
        frame.scratch = scratch
        reset_axis(frame.y, frame.y.source, frame.y.source)
        reset_axis(frame.x, frame.x.source, frame.x.source)
        position = 0
        while position < row_count:
            row = table[position]
            frame.skip = frame.allocations = 0
            if row.kernel:
                frame.random = derive(frame.key, row.salt)
                frame.status = call(row.kernel, (address_of(frame), row.settings))
                if frame.status != Status.OK:
                    frame.instruction = position
                    break
            position += 1 + frame.skip
    return needs_trimming(scratch)


class Program:
    """Instructions, as a table for the interpreter loop. Jumps only go forwards.

    The caller sets each frame's source, `key` and `results`. Each frame gets its own `status`.
    """

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions = tuple(instructions)
        functions = [function for instruction in instructions for function in instruction.functions]
        load_functions([find_function(_execute), *functions])
        rows = [
            (instruction.code.address, instruction.record.ctypes.data, instruction.salt)
            for instruction in instructions
        ]
        self._rows = np.array(rows, _ROW)
        self._dry_rows = self._rows.copy()
        touches_pixels = [instruction.kernel.touches_pixels for instruction in instructions]
        self._dry_rows["kernel"][touches_pixels] = 0
        self._addresses = self._rows.ctypes.data, self._dry_rows.ctypes.data

    def __str__(self) -> str:
        return "\n".join(
            f"{number:3}  {instruction}" for number, instruction in enumerate(self.instructions)
        )

    def dry_run(self, frames: np.ndarray) -> None:
        """Fill in the size of each result that is reached, without touching a pixel."""
        copies = frames.view(np.uint8).copy()
        self.run_at(copies.ctypes.data, len(frames), is_dry=True)

    def run(self, frames: np.ndarray) -> None:
        """Write each result to its `destination`."""
        self.run_at(frames.ctypes.data, len(frames))

    def locate(self) -> tuple[int, int, int]:
        """Return the interpreter's address and its first two arguments, for native callers."""
        return load_interpreter().address, self._addresses[0], len(self.instructions)

    def run_at(self, frames: int, count: int, is_dry: bool = False) -> None:
        """Run on the `count` frames at an address."""
        table = self._addresses[is_dry], len(self.instructions)
        if load_interpreter().ctypes(*table, frames, count, find_scratch()):
            trim_scratch()


@cache
def load_interpreter() -> NativeFunction:
    load_functions([interpreter := find_function(_execute)])
    return interpreter
