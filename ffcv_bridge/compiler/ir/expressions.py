"""Expressions: symbolic arithmetic for parameters that differ from sample to sample.

`trunc(uniform(-0.1, 0.1) * WIDTH)` says how a library draws a shift, and a kernel evaluates it for
each sample. Within one description, an expression that is used twice has one value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Expression:
    operator: str
    operands: tuple["Value", ...] = ()

    def __add__(self, other: "Value") -> "Expression":
        return Expression("add", (self, other))

    def __sub__(self, other: "Value") -> "Expression":
        return Expression("subtract", (self, other))

    def __rsub__(self, other: "Value") -> "Expression":
        return Expression("subtract", (other, self))

    def __mul__(self, other: "Value") -> "Expression":
        return Expression("multiply", (self, other))

    def __truediv__(self, other: "Value") -> "Expression":
        return Expression("divide", (self, other))

    def __rtruediv__(self, other: "Value") -> "Expression":
        return Expression("divide", (other, self))

    def __floordiv__(self, other: "Value") -> "Expression":
        return floor(self / other)

    def __neg__(self) -> "Expression":
        return self * -1

    def __abs__(self) -> "Expression":
        return maximum(self, -self)

    def __lt__(self, other: "Value") -> "Expression":
        return Expression("less", (self, other))

    def __gt__(self, other: "Value") -> "Expression":
        return Expression("less", (other, self))

    def __round__(self) -> "Expression":
        """Round half to even, as Python does."""
        return Expression("round", (self,))

    def __bool__(self) -> bool:
        raise TypeError("An expression has no value until it is evaluated. Use where().")

    __radd__, __rmul__ = __add__, __mul__


Value = Expression | float
Values = tuple[Value, ...]
# The size of the description's input image.
HEIGHT, WIDTH = Expression("height"), Expression("width")


def argument(number: int) -> Expression:
    """Run-time argument `number`. It is passed on each run, so one program serves any value."""
    return Expression("argument", (number,))


def variable(number: int) -> Expression:
    """Value `number` of the enclosing `Let`, which several descriptions can share."""
    return Expression("variable", (number,))


def floor(value: Value) -> Expression:
    return Expression("floor", (value,))


def ceil(value: Value) -> Expression:
    return -floor(-value)


def trunc(value: Value) -> Expression:
    return Expression("trunc", (value,))


def sqrt(value: Value) -> Expression:
    return Expression("sqrt", (value,))


def cos(degrees: Value) -> Expression:
    return Expression("cos", (degrees * (math.pi / 180),))


def sin(degrees: Value) -> Expression:
    return Expression("sin", (degrees * (math.pi / 180),))


def tan(degrees: Value) -> Expression:
    return sin(degrees) / cos(degrees)


def where(condition: Value, then: Value, otherwise: Value) -> Expression:
    return Expression("where", (condition, then, otherwise))


def minimum(a: Value, b: Value) -> Expression:
    return where(Expression("less", (b, a)), b, a)


def maximum(a: Value, b: Value) -> Expression:
    return where(Expression("less", (a, b)), b, a)


def clamp(value: Value, low: Value, high: Value) -> Expression:
    return minimum(maximum(value, low), high)


def uniform(low: Value, high: Value) -> Expression:
    return Expression("uniform", (low, high))


def log_uniform(low: float, high: float) -> Expression:
    return Expression("exp", (uniform(math.log(low), math.log(high)),))


def integer(low: Value, high: Value) -> Expression:
    """A uniform random integer from `low` to `high`, both included."""
    return floor(uniform(0, high - low + 1)) + low


def normal(mean: float, deviation: float) -> Expression:
    radius = sqrt(-2 * Expression("log", (1 - uniform(0, 1),)))
    return mean + deviation * radius * cos(uniform(0, 360))


def stepped_normal(steps: int) -> Expression:
    """One of `steps` equally likely standard normal values.

    At a fixed quantile this matches NumPy's generator, and `normal` matches Python's.
    """
    return Expression("probit", ((floor(uniform(0, steps)) + 0.5) / steps,))


def chance(probability: float) -> Expression:
    return uniform(0, 1) < probability


def signed(value: Value) -> Expression:
    return where(chance(0.5), value, -value)


def pick(values: Sequence[Value]) -> Value:
    """One of `values`, chosen uniformly at random."""
    number = uniform(0, len(values))

    def bisect(start: int, stop: int) -> Value:  # A chain would be too deep to walk recursively.
        middle = (start + stop) // 2
        if middle == start:
            return values[start]
        return where(number < middle, bisect(start, middle), bisect(middle, stop))

    return bisect(0, len(values))
