"""Entries: places in the user's lists. A step's entry names it and salts its draws."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.adapters.calling.calls import Converting, DeclaredResult
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.roles import Role
from ffcv_bridge.compiler.ir.samples import Kind, materialize
from ffcv_bridge.lazy.scope import run_unhooked
from ffcv_bridge.utils.ffcv_classes import extends_ffcv, name_ffcv_class
from ffcv_bridge.utils.hashing import hash_name


@dataclass(frozen=True)
class Options:
    """The keywords of `wrap`."""

    input: Kind | None = None
    unit: Literal["sample", "batch", "list"] | None = None  # What one call gets, if it is fixed.
    declared: DeclaredResult = dataclasses.field(default_factory=DeclaredResult)
    compile: bool = True

    @property
    def is_probed(self) -> bool:
        """Probing is needless if the input type and the result's shape and dtype are all given."""
        return None in (self.input, self.declared.shape, self.declared.dtype)


class WrappedTransform:
    """A foreign transform with options: the result of `wrap`."""

    def __init__(self, transform: object, options: Options) -> None:
        super().__init__()
        self.transform = transform
        self.options = options

    def __repr__(self) -> str:
        return f"wrap({self.transform!r})"

    def __call__(self, sample: object) -> object:
        """Apply the transform, as a child of a composition that is called whole."""
        convert = Converting(self.transform, self.options.input)
        if self.options.compile:
            return convert(sample)
        return run_unhooked(lambda: convert(materialize(sample)))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.transform, self.options)


@dataclass(frozen=True, eq=False)
class Implied:
    """An operation that the user did not list. It acts as FFCV's of that name, without FFCV."""

    name: str
    device: torch.device | str | int | None = None  # For "ToDevice".


def name_operation(item: object) -> str | None:
    """Return the name of a built-in operation. A subclass of one has none, as it may differ."""
    return item.name if isinstance(item, Implied) else name_ffcv_class(type(item))


def is_operation(item: object) -> bool:
    return isinstance(item, Implied) or extends_ffcv(type(item), "Operation")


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
    origin: tuple[object, ...] = ()  # Replaces field and position in the salt, to share draws.
    joint_images: int = 0  # The number of images in its Joint, or 0 if that has one field.
    is_implied: bool = False  # A decoder that the user did not list.

    @property
    def name(self) -> str:
        if self.transform is None:
            return "Decode"
        return name_operation(self.transform) or name_transform(self.transform)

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
        return is_operation(self.transform)
