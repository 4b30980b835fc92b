"""What reading makes of the user's steps."""

from dataclasses import dataclass, field
from typing import Any

from ffcv.pipeline.operation import Operation

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.calling.calls import DeclaredResult
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.hashing import hash_name
from ffcv_bridge.ir.descriptions import Choice
from ffcv_bridge.ir.samples import Kind


@dataclass(frozen=True)
class Options:
    """The keywords of `wrap`."""

    input: Kind | None = None
    per_sample: bool | None = None
    declared: DeclaredResult = field(default_factory=DeclaredResult)
    compile: bool = True


class Marked(Operation):
    """A foreign transform with options: the part of `wrap`'s result that planning reads."""

    transform: Any
    options: Options


class ParseJson:
    """The decoder of a `JSONField` whose boxes, labels or keypoints go to a `Joint`."""


@dataclass(frozen=True)
class Draw:
    """That a sample draws `option` in one `turn` of the choice that `chooser` makes."""

    chooser: str
    choice: Choice
    salt: int
    turn: int
    option: int


@dataclass(frozen=True, eq=False)
class Entry:
    field: str  # The name of the output.
    position: int  # The decoder is 0, and each member of a composition counts.
    transform: Any  # An operation or a callable; None for our own image decoder.
    parent: "Entry | None"  # None for a decoder.
    stored: StoredField | None
    options: Options = Options()
    follows_member: bool = False  # Whether the step before it is of the same composition.
    view: tuple[int, ...] = ()  # Its number in each `Views` that it is in or after.
    draws: tuple[Draw, ...] = ()  # What a sample must draw to reach a member of a choice,
    member: tuple[int, ...] = ()  # and that member's place in it.
    origin: tuple[Any, ...] = ()  # Stands for field and position where fields share their draws.
    joint_images: int = 0  # How many images its Joint has, if that has several fields.

    @property
    def name(self) -> str:
        return "Decode" if self.transform is None else name_transform(self.transform)

    @property
    def site(self) -> str:
        """How messages begin."""
        views = "".join(f", view {number}" for number in self.view)
        return f"Field {self.field!r}{views}, step {self.position} ({self.name})"

    @property
    def salt(self) -> int:
        origin = self.origin or (self.field, self.position, *map(str, self.view))
        return hash_name(*origin, *self.member)

    @property
    def is_operation(self) -> bool:
        return isinstance(self.transform, Operation)


@dataclass(frozen=True, eq=False)
class End:
    """Where a list of steps has got to. Views that have no step yet share a node."""

    entry: Entry
    view: tuple[int, ...] = ()


@dataclass(frozen=True)
class Forest:
    entries: list[Entry]  # Each comes after its parent.
    outputs: tuple[Any, ...]  # Shaped like a batch: an `End`, or a tuple of them, for each field.
