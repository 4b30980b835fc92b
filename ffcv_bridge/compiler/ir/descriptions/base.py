"""The base classes of descriptions, control flow, and functions of readings."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, dataclass_transform

from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value, Values

# The library whose rounding to match. "torch" is torchvision v2.
Arithmetic = Literal["pillow", "torch_v1", "torch", "opencv"]


Size = tuple[int, int] | None  # Height and width, or None if they vary between samples.

NORMAL_STEPS = 1 << 16  # Normal noise is drawn from this many equally likely values.


class Declined(Exception):
    """A transform cannot be compiled. The message says why, and `explain()` shows it."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Description(ABC):
    """One effect on an image. Each subclass is made a frozen dataclass.

    Output buffers are allocated from `find_size` and `count_channels`, so neither has a default.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @abstractmethod
    def find_size(self, size: Size) -> Size:
        """Return the size of the result, for an input of `size`."""

    @abstractmethod
    def count_channels(self, channels: int) -> int:
        """Return the number of channels of the result."""

    @property
    def parameters(self) -> Values:
        """The values that are computed per sample, and passed to the kernel in `frame.values`.

        By default these are the fields that are annotated as `Value` or `Values`, in order.
        """
        parameters: list[Value] = []
        for member in fields(self):  # type: ignore[arg-type]
            if member.type is Value:
                parameters.append(getattr(self, member.name))
            elif member.type is Values:
                parameters += getattr(self, member.name)
        return tuple(parameters)

    @property
    def copies_pixels(self) -> bool:
        """Whether every output value is an input value or a fill."""
        return False

    @property
    def is_exact(self) -> bool:
        """Whether the uint8 result is unambiguous, so the parity check allows no tolerance."""
        return self.copies_pixels

    @property
    def has_ties(self) -> bool:
        """Whether a few values hinge on a tie, which the library's rounding breaks either way."""
        return False

    @property
    def has_own_draws(self) -> bool:
        """Whether its kernel draws random numbers, besides those in its parameters."""
        return False


class SameShape(Description):
    """A description that changes neither the size nor the number of channels."""

    def find_size(self, size: Size) -> Size:
        return size

    def count_channels(self, channels: int) -> int:
        return channels


class Geometric(Description):
    """A description whose first two parameters are the height and the width of its result."""

    def find_size(self, size: Size) -> Size:
        height, width, *_ = self.parameters
        if isinstance(height, int) and isinstance(width, int):
            return height, width
        return size if height is HEIGHT and width is WIDTH else None

    def count_channels(self, channels: int) -> int:
        return channels


class Branching(Description):
    """Control flow: each sample goes through some of the `branches`."""

    @property
    @abstractmethod
    def branches(self) -> Sequence["Reading"]: ...

    def find_size(self, size: Size) -> Size:
        return None  # Lowering may still find the size, as it follows each branch.

    def count_channels(self, channels: int) -> int:
        counts = {count_channels(branch, channels) for branch in self.branches}
        if len(counts) > 1:
            raise Declined("only some of its draws change the number of channels")
        return counts.pop() if counts else channels


class Choice(Branching):
    """Draw `count` of the `options` by `weights` and apply them, in listed order if `sort`.

    Each option is a reading or, when an adapter splits up a composition, a tuple of transforms.
    """

    options: tuple[tuple[Any, ...], ...]
    weights: tuple[float, ...]
    count: int = 1
    replace: bool = True
    sort: bool = False

    @property
    def branches(self) -> Sequence["Reading"]:
        return self.options if self.count else ()

    @property
    def has_own_draws(self) -> bool:
        return len(self.options) > 1

    @classmethod
    def evenly(cls, options: Iterable[Any], **settings: Any) -> "Choice":
        listed = tuple(map(tuple, options))
        return cls(listed, (1.0,) * len(listed), **settings)

    @classmethod
    def gate(cls, probability: float, option: Iterable[object]) -> "Choice":
        probability = min(max(float(probability), 0.0), 1.0)
        return cls((tuple(option), ()), (probability, 1 - probability))


class When(Branching):
    condition: Value
    then: "Reading"
    otherwise: "Reading" = ()

    @property
    def branches(self) -> Sequence["Reading"]:
        return self.then, self.otherwise


@dataclass(frozen=True)
class Pick:
    """The event that a sample picks `option` in draw number `turn` of the choice with `salt`."""

    chooser: str  # The name of the transform that makes the choice.
    choice: Choice
    salt: int
    turn: int
    option: int


class IfPicked(Branching):
    """One option of a choice that was split into steps, as only some options can be compiled."""

    pick: Pick
    reading: "Reading"
    has_own_draws = True

    @property
    def branches(self) -> Sequence["Reading"]:
        return self.reading, ()


Reading = tuple[Description, ...]


def sometimes(probability: float, *descriptions: Description) -> Reading:
    return descriptions if probability >= 1 else (Choice.gate(probability, descriptions),)


def count_channels(reading: Reading, channels: int) -> int:
    for description in reading:
        channels = description.count_channels(channels)
    return channels


def list_effects(reading: Reading) -> Iterator[Description]:
    """Yield the descriptions, at any depth, that are not control flow."""
    for description in reading:
        if isinstance(description, Branching):
            for branch in description.branches:
                yield from list_effects(branch)
        else:
            yield description


def draws(reading: Reading) -> bool:
    """Whether the result depends on random numbers."""
    expressions = [parameter for description in reading for parameter in description.parameters]
    seen = set()
    while expressions:
        if isinstance(value := expressions.pop(), Expression) and value not in seen:
            seen.add(value)
            expressions += value.operands
    return any(expression.operator == "uniform" for expression in seen) or any(
        description.has_own_draws
        or (isinstance(description, Branching) and any(map(draws, description.branches)))
        for description in reading
    )


class Let(Branching):
    """Evaluate `values` once, then apply `reading`, in which `variable(n)` is `values[n]`."""

    values: Values
    reading: Reading
    keeps_size: bool = False  # The reading ends by restoring the size of its input.

    @property
    def branches(self) -> Sequence[Reading]:
        return (self.reading,)

    def find_size(self, size: Size) -> Size:
        return size if self.keeps_size else None


class BlendChains(Branching):
    """AugMix: blend the image with `width` versions of it, each made by a chain of random `ops`.

    A chain's length is uniform in `depths`, both included. The chains' weights follow a Dirichlet
    distribution, and the weight of all chains together a Beta distribution, both with `alpha`.
    """

    ops: tuple[Reading, ...]  # None may change the image's size or type.
    width: int
    depths: tuple[int, int]
    alpha: float
    # Where values are rounded: "once", at the end; "twice", also after summing the chains; or
    # "each_chain", as each is blended into the image.
    rounding: Literal["once", "twice", "each_chain"]
    has_own_draws = True

    @property
    def branches(self) -> Sequence[Reading]:
        return self.ops

    def find_size(self, size: Size) -> Size:
        return size
