"""Loaded dice: generators whose every draw gives the same quantile of its distribution.

Kernels can draw in the same way. A library and a kernel then arrive at the same parameters however
they order their draws, so their pixels can be compared.
"""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ffcv_bridge.calling.redirection import redirecting

NORMAL_SHADES = 1 << 16  # Kernels draw noise from this many equally likely values.


class FixedQuantileRandom(random.Random):
    """Stands in for Python's `random`."""

    def __init__(self, quantile: float = 0.5) -> None:
        super().__init__(0)
        self.quantile = quantile

    def random(self) -> float:
        return self.quantile

    def _randbelow(self, count: int) -> int:
        return int(self.quantile * count)

    def gauss(self, mu: float = 0.0, sigma: float = 1.0) -> float:
        radius = math.sqrt(-2 * math.log(1 - self.quantile))
        return mu + sigma * radius * math.cos(math.tau * self.quantile)

    def shuffle(self, x: Any) -> None:
        x[:] = [x[each] for each in self.pick([1] * len(x), len(x), replace=False)]

    def pick(self, weights: Iterable[float], count: int, replace: bool) -> list[int]:
        left, picks = list(weights), []
        for _ in range(count):
            picks += self.choices(range(len(left)), left)
            left[picks[-1]] *= replace
        return picks


class FixedQuantileGenerator:
    """Stands in for a NumPy generator, and for `np.random`."""

    def __init__(self, quantile: float) -> None:
        self._quantile, self.shuffle = quantile, FixedQuantileRandom(quantile).shuffle

    def default_rng(self, seed: Any = None) -> "FixedQuantileGenerator":
        return self

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return low + np.full(size or (), self._quantile) * (high - low)

    def integers(self, low: Any, high: Any, size: Any = None, dtype: Any = np.int64) -> Any:
        if np.any(high <= low):
            raise ValueError("low >= high")
        return np.floor(self.uniform(low, high, size)).astype(dtype)

    def choice(self, a: Any, size: int | None = None, replace: bool = True, p: Any = None) -> Any:
        options = np.arange(a) if isinstance(a, int) else np.asarray(a)
        weights = np.ones(len(options)) if p is None else p
        picks = FixedQuantileRandom(self._quantile).pick(
            weights, 1 if size is None else size, replace
        )
        return options[picks[0] if size is None else picks]


class _FixedQuantileTorch(TorchFunctionMode):
    def __init__(self, quantile: float) -> None:
        super().__init__()
        self._random = FixedQuantileRandom(quantile)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        fixed, result = self._random, function(*arguments, **keywords or {})
        bounds = (
            [float(each) for each in arguments[1:]] if function is torch.Tensor.uniform_ else []
        )
        match getattr(function, "__name__", None):
            case "rand" | "uniform_":
                value = fixed.uniform(*bounds or (0, 1))  # Kernels draw in float64.
                return result.fill_(value).double().fill_(value)
            case "randint":
                return result.fill_(fixed.randrange(*(n for n in arguments if isinstance(n, int))))
            case "randperm":
                return torch.tensor(fixed.pick([1] * len(result), len(result), replace=False))
            case "multinomial":
                return torch.tensor(fixed.pick(arguments[0].tolist(), len(result), replace=False))
            case "normal_":
                middle = (fixed.randrange(NORMAL_SHADES) + 0.5) / NORMAL_SHADES
                return result.fill_(NormalDist().inv_cdf(middle))
        return result


@contextmanager
def fixing_quantile(quantile: float, modules: Sequence[str]) -> Iterator[None]:
    """Load torch's generator, and Python's and NumPy's as `modules` see them, for this thread."""
    stand_ins = FixedQuantileRandom(quantile), FixedQuantileGenerator(quantile)
    with redirecting(modules, *stand_ins), _FixedQuantileTorch(quantile):
        yield
