"""Static types of the values that Numba gives a kernel. They exist only for mypy."""

from typing import Protocol, SupportsFloat, TypeVar

import numpy as np

Number_co = TypeVar("Number_co", covariant=True)


class Pointer(Protocol[Number_co]):
    """The result of `pointer()`: indexed like a C pointer, without checks or wraparound."""

    def __getitem__(self, index: int | np.integer, /) -> Number_co: ...
    def __setitem__(self, index: int | np.integer, value: SupportsFloat, /) -> None: ...


class KernelSettings(Protocol):
    """A record with the numbers that `@kernel` declares. An `int` also passes for a `float`."""

    def __getattr__(self, name: str, /) -> int: ...


Integers = Pointer[int]
Floats = Pointer[float]
Colour = tuple[float, float, float]
