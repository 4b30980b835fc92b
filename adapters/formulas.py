"""Parameters that differ from sample to sample, written as arithmetic.

`trunc(uniform(-0.1, 0.1) * WIDTH)` says how a library draws a shift, and a kernel works it out for
each sample. Within one description, a formula that is used twice has one value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Formula:
    operation: str
    operands: tuple["Value", ...] = ()

    def __add__(self, other: "Value") -> "Formula":
        return Formula("add", (self, other))

    def __sub__(self, other: "Value") -> "Formula":
        return Formula("subtract", (self, other))

    def __rsub__(self, other: "Value") -> "Formula":
        return Formula("subtract", (other, self))

    def __mul__(self, other: "Value") -> "Formula":
        return Formula("multiply", (self, other))

    def __truediv__(self, other: "Value") -> "Formula":
        return Formula("divide", (self, other))

    def __rtruediv__(self, other: "Value") -> "Formula":
        return Formula("divide", (other, self))

    def __floordiv__(self, other: "Value") -> "Formula":
        return floor(self / other)

    def __neg__(self) -> "Formula":
        return self * -1

    def __abs__(self) -> "Formula":
        return maximum(self, -self)

    def __lt__(self, other: "Value") -> "Formula":
        return Formula("less", (self, other))

    def __gt__(self, other: "Value") -> "Formula":
        return Formula("less", (other, self))

    def __round__(self) -> "Formula":
        """Half to even, as in Python."""
        return Formula("round", (self,))

    def __bool__(self) -> bool:
        raise TypeError("A formula has no value until a sample is there. Use where().")

    __radd__, __rmul__ = __add__, __mul__


Value = Formula | float
HEIGHT, WIDTH = Formula("height"), Formula("width")  # Of the image that the description is given.


def floor(value: Value) -> Formula:
    return Formula("floor", (value,))


def ceil(value: Value) -> Formula:
    return -floor(-value)


def trunc(value: Value) -> Formula:
    return Formula("trunc", (value,))


def sqrt(value: Value) -> Formula:
    return Formula("sqrt", (value,))


def cos(degrees: Value) -> Formula:
    return Formula("cos", (degrees * (math.pi / 180),))


def sin(degrees: Value) -> Formula:
    return Formula("sin", (degrees * (math.pi / 180),))


def tan(degrees: Value) -> Formula:
    return sin(degrees) / cos(degrees)


def where(condition: Value, then: Value, otherwise: Value) -> Formula:
    return Formula("where", (condition, then, otherwise))


def minimum(a: Value, b: Value) -> Formula:
    return where(Formula("less", (b, a)), b, a)


def maximum(a: Value, b: Value) -> Formula:
    return where(Formula("less", (a, b)), b, a)


def clamp(value: Value, low: Value, high: Value) -> Formula:
    return minimum(maximum(value, low), high)


def uniform(low: Value, high: Value) -> Formula:
    return Formula("uniform", (low, high))


def log_uniform(low: float, high: float) -> Formula:
    return Formula("exp", (uniform(math.log(low), math.log(high)),))


def integer(low: Value, high: Value) -> Formula:
    """Both ends are included."""
    return floor(uniform(0, high - low + 1)) + low


def normal(mean: float, deviation: float) -> Formula:
    radius = sqrt(-2 * Formula("log", (1 - uniform(0, 1),)))
    return mean + deviation * radius * cos(uniform(0, 360))


def chance(probability: float) -> Formula:
    return uniform(0, 1) < probability


def signed(value: Value) -> Formula:
    return where(chance(0.5), value, -value)


def pick(values: Sequence[Value]) -> Value:
    """One of `values`, each as likely."""
    number, picked = uniform(0, len(values)), values[-1]
    for position in reversed(range(len(values) - 1)):
        picked = where(number < position + 1, values[position], picked)
    return picked
