"""The description that lets several others share a draw, or the size of their first input."""

from collections.abc import Sequence
from dataclasses import dataclass

from ffcv_bridge.compiler.ir.descriptions.base import Branching, Reading, Size
from ffcv_bridge.compiler.ir.expressions import Value


@dataclass(frozen=True)
class Let(Branching):
    """Evaluate `values` once, then apply `reading`, in which `variable(n)` is `values[n]`."""

    values: tuple[Value, ...]
    reading: Reading
    keeps_size: bool = False  # The reading ends by restoring the size of its input.

    @property
    def branches(self) -> Sequence[Reading]:
        return (self.reading,)

    @property
    def parameters(self) -> tuple[Value, ...]:
        return self.values

    def find_size(self, size: Size) -> Size:
        return size if self.keeps_size else None
