"""A transform's settings as its reader sees them: validated, or declined with their own name."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.descriptions import Declined, Reading
from ffcv_bridge.compiler.ir.spec import InputSpec

Option = TypeVar("Option")

POSITIVE = 1e-9  # A minimum that excludes zero.
LIMIT = (1 << 16) - 1  # Of any number's size, unless the reader gives another.


@dataclass(frozen=True)
class Setting:
    """One named value. Each method raises `Declined` unless the value is of the form it returns."""

    name: str
    value: Any

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, key: str) -> "Setting":
        return Setting(self.name, self.value[key])

    def __iter__(self) -> Iterator["Setting"]:
        return (Setting(self.name, entry) for entry in self.value)

    @property
    def is_sequence(self) -> bool:
        return isinstance(self.value, list | tuple)

    def decline(self) -> Declined:
        return Declined(f"there is no kernel for {self.name}={self.value!r:.60}")

    def require(self, *options: Option) -> Option:
        """Return the option that the value equals."""
        if not (isinstance(self.value, Hashable) and self.value in options):
            raise self.decline()
        return options[options.index(self.value)]

    def numbers(self, *lengths: int, low: float = -LIMIT, high: float = LIMIT) -> list[float]:
        """A single number counts as a list of one. Without `lengths`, any but 0 is allowed."""
        values = self.value if self.is_sequence else [self.value]
        are_valid = all(isinstance(value, Real) and low <= float(value) <= high for value in values)
        if not (are_valid and len(values) in (lengths or range(1, LIMIT))):
            raise self.decline()
        return list(map(float, values))

    def number(self, low: float = -LIMIT, high: float = LIMIT) -> float:
        return self.numbers(1, low=low, high=high)[0]

    def integers(self, *lengths: int, low: int = -LIMIT, high: int = LIMIT) -> list[int]:
        values = self.numbers(*lengths, low=low, high=high)
        if not all(value.is_integer() for value in values):
            raise self.decline()
        return list(map(int, values))

    def integer(self, low: int = -LIMIT, high: int = LIMIT) -> int:
        return self.integers(1, low=low, high=high)[0]

    def range(self, low: float = -LIMIT, high: float = LIMIT) -> tuple[float, float]:
        first, last = self.numbers(2, low=low, high=high)
        if first > last:
            raise self.decline()
        return first, last

    def integer_range(self, low: int = -LIMIT, high: int = LIMIT) -> tuple[int, int]:
        first, last = self.integers(2, low=low, high=high)
        if first > last:
            raise self.decline()
        return first, last

    def draw(self, low: float = -LIMIT, high: float = LIMIT) -> e.Expression:
        """A uniform draw from the range."""
        return e.uniform(*self.range(low, high))

    def draw_integer(
        self, low: int = -LIMIT, high: int = LIMIT, includes_end: bool = True
    ) -> e.Expression:
        first, last = self.integer_range(low, high)
        if first == last and not includes_end:
            raise self.decline()
        return e.integer(first, last if includes_end else last - 1)

    def colour(self, given: InputSpec) -> tuple[float, ...]:
        """One number, or one for each channel.

        For uint8 it must be integers, as libraries round fractions differently.
        """
        return tuple(self.numbers() if given.is_float else self.integers(low=0, high=255))

    def sides(self) -> list[int]:
        """Left, top, right and bottom, from one, two or four numbers."""
        return (self.integers(1, 2, 4, low=0) * 4)[:4]


class Settings:
    """Gives each attribute of a transform as a `Setting`, as in `settings.scale.range(low=0)`."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self.class_name = type(transform).__name__

    def __getattr__(self, name: str) -> Setting:
        return Setting(name, getattr(self.transform, name))

    def get(self, name: str, default: object = None) -> Setting:
        """Return a setting that some classes or releases lack."""
        return getattr(self, name, Setting(name, default))

    def override(self, **changes: Setting) -> "Settings":
        changed = Settings(self.transform)
        vars(changed).update(vars(self), **changes)
        return changed


Reader = Callable[[Settings, InputSpec], Reading]
