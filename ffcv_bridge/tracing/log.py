"""Records what happens inside traced code, for `explain()` and `bench`."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ffcv_bridge.adapters.base import NO_KERNEL

_LIBRARIES = ("PIL", "copy", "ffcv_bridge", "numpy", "torchvision")


class InnerRow(NamedTuple):
    """What `explain()` says about a library transform inside the user's code."""

    number: int  # Its position among all that the code holds.
    name: str
    given: str
    reason: str | None = None  # Why it is not compiled.

    @property
    def runs(self) -> Any:
        return "python" if self.reason else "compiled"


@dataclass
class Log:
    is_timing: bool = False  # Each library transform then runs alone, and makes its pixels.
    rows: dict[int, InnerRow] = field(default_factory=dict)
    seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    compiled: set[str] = field(default_factory=set)  # The functions and methods that were recorded.
    forcing: set[str] = field(default_factory=set)  # Those that needed the pixels.
    forced: int = 0  # How many calls did.

    def add(self, row: InnerRow) -> None:
        """Keep a transform's first row, unless a later call was not compiled."""
        first = self.rows.setdefault(row.number, row)
        if row.reason and not first.reason:
            self.rows[row.number] = row

    def note_forcing(self, fallback: str) -> None:
        """Name the library function that the user's code called, and that now needs the pixels."""
        frame: Any = sys._getframe(1)
        name = fallback
        while frame and (module := frame.f_globals.get("__name__", "")).startswith(_LIBRARIES):
            if module.endswith(("tracing.stand_ins", "tracing.tracer", "tracing.chains")):
                break
            if not module.startswith("ffcv_bridge"):
                name = frame.f_code.co_qualname.removesuffix(".__init__").removesuffix(".forward")
                name = f"{module[4:]}.{name}" if module == "PIL.ImageOps" else name
            frame = frame.f_back
        self.forcing.add(name)
        self.forced += 1

    def summarise(self, reason: str = NO_KERNEL) -> str:
        """Return what `explain()` says about the code itself, which runs in Python for `reason`."""
        if not (self.rows or self.compiled or self.forcing):
            return reason
        parts = ["it is your own code" if reason == NO_KERNEL else reason]
        parts += [f"compiled calls: {', '.join(sorted(self.compiled))}"] * bool(self.compiled)
        parts += [f"pixels are made for: {', '.join(sorted(self.forcing))}"] * bool(self.forcing)
        return "; ".join(parts)


class _Current(threading.local):
    log: Log | None = None


current = _Current()


@contextmanager
def logging_to(log: Log | None) -> Iterator[None]:
    earlier, current.log = current.log, log
    try:
        yield
    finally:
        current.log = earlier
