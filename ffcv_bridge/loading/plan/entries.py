"""Entries: places in the user's lists. A step's entry names it and salts its draws."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ffcv.pipeline.operation import Operation

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.adapters.calling.calls import DeclaredResult
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.roles import Role
from ffcv_bridge.compiler.ir.samples import Kind
from ffcv_bridge.utils.hashing import hash_name


@dataclass(frozen=True)
class Options:
    """The keywords of `wrap`."""

    input: Kind | None = None
    per_sample: bool | None = None
    declared: DeclaredResult = dataclasses.field(default_factory=DeclaredResult)
    compile: bool = True
    takes_list: bool = False  # `input="list"`.


class WrappedTransform(Operation):
    """A foreign transform with options: the base class of `wrap`'s result, as planning sees it."""

    transform: Any
    options: Options


class ParseJson:
    """The decoder of JSON that goes to a transform or a `Joint`."""


class ParseValue:
    """The decoder of a `Joint`'s target. It gives what a torch Dataset would."""


@dataclass(frozen=True, eq=False)
class Entry:
    field: str  # The name of the output.
    position: int  # The decoder is 0, and each child of a composition counts.
    transform: Any  # An operation or a callable; None for our own image decoder.
    stored: StoredField | None
    number: int = 0  # Its index among the entries of all fields.
    options: Options = Options()
    follows_sibling: bool = False  # The previous entry is a child of the same composition.
    view: tuple[int, ...] = ()  # Its number in each `Views` that it is in or after.
    after_role: Role | None = None  # The role of the last `Joint` member before it.
    picks: tuple[d.Pick, ...] = ()  # What a sample must pick to reach this child of a choice.
    path: tuple[int, ...] = ()  # The child's turn, option and position in each enclosing choice.
    origin: tuple[Any, ...] = ()  # Replaces field and position in the salt, to share draws.
    joint_images: int = 0  # The number of images in its Joint, or 0 if that has one field.
    is_implied: bool = False  # A decoder that the user did not list.

    @property
    def name(self) -> str:
        return "Decode" if self.transform is None else name_transform(self.transform)

    @property
    def site(self) -> str:
        """The prefix of messages about this entry."""
        views = "".join(f", view {number}" for number in self.view)
        return f"Field {self.field!r}{views}, step {self.position} ({self.name})"

    @property
    def salt(self) -> int:
        origin = self.origin or (self.field, self.position, *map(str, self.view))
        return hash_name(*origin, *self.path)

    @property
    def is_operation(self) -> bool:
        return isinstance(self.transform, Operation)
