"""Records what happens to the pixels inside traced code, for `explain()` and `bench`."""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import FrameType
from typing import Literal, NamedTuple

from ffcv_bridge.adapters.base import NO_KERNEL
from ffcv_bridge.adapters.registry import LIBRARIES, find_adapter
from ffcv_bridge.utils.explanation import PlannedStep

_LIBRARY_CODE = LIBRARIES | {"PIL", "albucore", "copy", "ffcv_bridge", "numpy"}
_DATASET_CODE = re.compile(r"dataset|\.readers|^torch\.utils\.data")  # Counts as the user's.
_ENTRIES = ("ffcv_bridge.lazy.entry", "ffcv_bridge.lazy.records")  # These call the traced code.


class InnerRow(NamedTuple):
    """What `explain()` says about a library transform inside the user's code."""

    name: str
    given: str
    reason: str | None = None  # Why it is not compiled.

    @property
    def runs(self) -> Literal["compiled", "python"]:
        return "python" if self.reason else "compiled"


class _Caller(NamedTuple):
    transform: str | None  # The library transform that the call is part of.
    function: str  # The library function that the transform, or else the user's code, has called.


@dataclass
class Log:
    is_timing: bool = False  # Each recorded call then makes its pixels at once.
    rows: dict[str, InnerRow] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # By row.
    # The functions that the user's code has called itself.
    compiled: set[str] = field(default_factory=set)
    forcing: set[str] = field(default_factory=set)  # They needed the pixels of a lazy value.
    declined: set[str] = field(default_factory=set)  # They ran in their library, on a real value.
    _provisional: set[str] = field(default_factory=set)  # The rows that any other note replaces.

    def note_compiled(self, function: str, given: object, seconds: float = 0.0) -> None:
        transform, function = _find_caller(function)
        if transform is None:
            self.compiled.add(function)
        else:
            self.note_transform(transform, given)
            self.seconds[transform] += seconds

    def note_decoding(self, function: str, is_ours: bool) -> None:
        (self.compiled if is_ours else self.declined).add(f"decoding in {function}")

    def note_forcing(self, function: str, given: object) -> None:
        transform, function = _find_caller(function)
        if transform is None:
            self.forcing.add(function)
        else:
            self.note_transform(transform, given, "it needs the pixels")

    def note_declined(self, function: str, given: object, reason: str) -> None:
        """A transform counts as compiled if only real values, such as masks, ran in its library."""
        transform, function = _find_caller(function)
        if transform is None:
            self.declined.add(function)
        elif transform not in self.rows:
            self.rows[transform] = InnerRow(transform, str(given), reason)
            self._provisional.add(transform)

    def note_transform(self, name: str, given: object, reason: str | None = None) -> None:
        """A transform's row keeps its first reason, even if other calls were compiled."""
        row = self.rows.get(name)
        if row is None or name in self._provisional or (reason and not row.reason):
            self.rows[name] = InnerRow(name, str(given), reason)
            self._provisional.discard(name)

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.compiled or self.forcing or self.declined)

    @property
    def has_kernels(self) -> bool:
        return bool(self.compiled) or any(not row.reason for row in self.rows.values())

    def list_steps(self, field: str, inside: str | None) -> list[PlannedStep]:
        return [
            PlannedStep(field, row.name, row.runs, row.given, row.reason, inside=inside)
            for row in self.rows.values()
        ]

    def summarise(self, reason: str = NO_KERNEL) -> str:
        """Return what `explain()` says about the code itself, which runs in Python for `reason`."""
        if self.is_empty:
            return reason
        groups = {
            "compiled calls": self.compiled,
            "pixels are made for": self.forcing,
            "run in their library": self.declined - self.forcing,
        }
        lists = [f"{title}: {', '.join(sorted(names))}" for title, names in groups.items() if names]
        return "; ".join(["it is your own code" if reason == NO_KERNEL else reason, *lists])


def _find_caller(function: str) -> _Caller:
    """Climb the stack through library code, to the first transform or to the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")) not in _ENTRIES:
        package = module.partition(".")[0]
        if package not in _LIBRARY_CODE or _DATASET_CODE.search(module):
            break
        code = frame.f_code
        names = frame.f_locals  # A hook has the transform as an argument.
        owner = names.get("self", names.get("transform", names.get("processor")))
        if _is_transform(owner):
            return _Caller(type(owner).__name__, function)
        if package not in ("ffcv_bridge", "torch"):
            function = _name_function(module, code.co_qualname)
        frame = frame.f_back
    return _Caller(None, function)


def _is_transform(value: object) -> bool:
    if type(value).__module__.startswith("torch.") or not find_adapter(value).package:
        return False
    is_composition = hasattr(value, "transforms") and not hasattr(value, "apply_with_params")
    return callable(value) and not (hasattr(value, "__name__") or is_composition)


def _name_function(module: str, name: str) -> str:
    name = name.removesuffix(".__init__")
    return f"{module.removeprefix('PIL.')}.{name}" if module == "PIL.ImageOps" else name
