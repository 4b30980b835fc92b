"""Fixed-quantile RNGs, whose every draw returns the same quantile of its distribution.

Kernels have the same mode. A library and a kernel then get the same parameters in whatever order
they draw them, so the parity check can compare their pixels.
"""

import math
import random
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.calls import copy_transform, isolate
from ffcv_bridge.adapters.calling.contents import has_type, is_users_module, walk
from ffcv_bridge.adapters.calling.redirection import ScopedMode, redirecting
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.descriptions import NORMAL_STEPS
from ffcv_bridge.utils.locks import make_global_lock
from ffcv_bridge.utils.undoing import Undo

_opencv_lock = make_global_lock()


def _snap(quantile: float) -> float:
    """The nearest of the quantiles that a kernel draws its noise from."""
    return (int(quantile * NORMAL_STEPS) + 0.5) / NORMAL_STEPS


def _find_normal_quantile(quantile: float) -> float:
    """The value that a kernel's normal noise has at this quantile."""
    return NormalDist().inv_cdf(_snap(quantile))


class FixedQuantileRandom(random.Random):
    """Fixed-quantile replacement for Python's `random`."""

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
        x[:] = [x[index] for index in self.pick([1] * len(x), len(x), replace=False)]

    def pick(self, weights: Iterable[float], count: int, replace: bool) -> list[int]:
        remaining = list(weights)
        picks = []
        for _ in range(count):
            picks += self.choices(range(len(remaining)), remaining)
            remaining[picks[-1]] *= replace
        return picks


class FixedQuantileGenerator:
    """Fixed-quantile replacement for a NumPy generator, and for `np.random`."""

    def __init__(self, quantile: float) -> None:
        self._quantile = quantile
        self._python = FixedQuantileRandom(quantile)
        self.shuffle = self._python.shuffle

    def default_rng(self, seed: object = None) -> "FixedQuantileGenerator":
        return self

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return low + np.full(size or (), self._quantile) * (high - low)

    def random(self, size: object = None, dtype: object = np.float64) -> Any:
        return self.uniform(size=size).astype(dtype)

    def rand(self, *size: int) -> Any:
        return self.uniform(size=size)

    def integers(
        self, low: Any, high: Any = None, size: object = None, dtype: object = np.int64
    ) -> Any:
        low, high = (0, low) if high is None else (low, high)
        if np.any(high <= low):
            raise ValueError("low >= high")
        return np.floor(self.uniform(low, high, size)).astype(dtype)

    randint = integers
    random_sample = random

    def standard_normal(self, size: object = None, dtype: object = np.float64) -> Any:
        return np.full(size or (), _find_normal_quantile(self._quantile), dtype)

    def normal(self, loc: object = 0.0, scale: object = 1.0, size: object = None) -> Any:
        return loc + scale * self.standard_normal(size)

    def poisson(self, lam: object = 1.0, size: object = None) -> Any:
        mean = np.asarray(lam).item()
        count = 0
        below = 0.0
        while mean > 0:
            below += math.exp(count * math.log(mean) - mean - math.lgamma(count + 1))
            if not below < _snap(self._quantile):
                break
            count += 1
        return np.full(size or (), count)

    def dirichlet(self, alpha: Any) -> Any:
        """Equal Gamma quantiles would cancel, and hide `alpha`. So these weights rise instead."""
        weights = np.add(alpha, np.arange(np.shape(alpha)[-1]) * self._quantile)
        return weights / weights.sum(axis=-1, keepdims=True)

    def beta(self, a: float, b: float) -> Any:
        return self.dirichlet([a, b])[0]

    def permutation(self, x: Any) -> Any:
        count = x if isinstance(x, int) else len(x)
        return self.choice(x, count, replace=False)

    def choice(self, a: Any, size: int | None = None, replace: bool = True, p: Any = None) -> Any:
        options = np.arange(a) if isinstance(a, int) else np.asarray(a)
        weights = np.ones(len(options)) if p is None else p
        picks = self._python.pick(weights, 1 if size is None else size, replace)
        return options[picks[0] if size is None else picks]


class _FixedQuantileTorch(ScopedMode):
    def __init__(self, quantile: float) -> None:
        super().__init__()
        self._random = FixedQuantileRandom(quantile)

    def __torch_function__(
        self, function: Any, classes: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        fixed = self._random
        result = function(*arguments, **keywords or {})
        match getattr(function, "__name__", None) if self.is_active else None:
            case "rand" | "uniform_":
                bounds = arguments[1:] if function is torch.Tensor.uniform_ else ()
                value = fixed.uniform(*map(float, bounds or (0, 1)))  # Kernels draw in float64.
                return result.fill_(value).double().fill_(value)
            case "randint":
                ends = [*arguments, *map((keywords or {}).get, ("low", "high"))]
                return result.fill_(fixed.randrange(*(end for end in ends if isinstance(end, int))))
            case "_sample_dirichlet":
                weights = FixedQuantileGenerator(fixed.quantile).dirichlet(arguments[0].tolist())
                return result.copy_(torch.from_numpy(weights)).clamp_(max=1 - 2.0**-24)  # As torch.
            case "randperm":
                return torch.tensor(fixed.pick([1] * len(result), len(result), replace=False))
            case "multinomial":
                return torch.tensor(fixed.pick(arguments[0].tolist(), len(result), replace=False))
            case "normal_" | "randn" | "randn_like":
                return result.fill_(_find_normal_quantile(fixed.quantile))
        return result


def _fix_opencv(undo: Undo, quantile: float) -> None:
    """Fix `cv2.randn`, which albumentations draws noise with, and keep OpenCV's seed as it is.

    OpenCV takes no generator, so its functions are replaced. Other threads get the real ones.
    """

    def fill_with_normal(dst: np.ndarray, mean: Any, stddev: Any) -> np.ndarray:
        dst[...] = np.add(mean, np.multiply(stddev, _find_normal_quantile(quantile)))
        return dst

    def dispatch(name: str, *arguments: object, **keywords: object) -> Any:
        functions = fixed if threading.get_ident() == thread else real
        return functions[name](*arguments, **keywords)

    if (opencv := sys.modules.get("cv2")) is None:
        return
    fixed: dict[str, Any] = {"randn": fill_with_normal, "setRNGSeed": lambda seed: None}
    undo.hold(_opencv_lock)
    real = {name: getattr(opencv, name) for name in fixed}
    thread = threading.get_ident()
    undo.add(fixed.update, real)  # In case a module has imported a replacement meanwhile.
    for name in real:
        undo.set(opencv, name, partial(dispatch, name))


@contextmanager
def fixing_quantile(quantile: float, modules: Sequence[str]) -> Iterator[None]:
    """On this thread, fix torch's and OpenCV's RNGs, and Python's and NumPy's in `modules`."""
    replacements = FixedQuantileRandom(quantile), FixedQuantileGenerator(quantile)
    with Undo() as undo, redirecting(modules, *replacements):
        _FixedQuantileTorch(quantile).activate(undo)
        _fix_opencv(undo, quantile)
        yield


def copy_with_fixed_quantile(transform: object, quantile: float, has_users_code: bool) -> Any:
    """Return an equivalent transform whose own RNGs are replaced by fixed-quantile RNGs."""
    python = FixedQuantileRandom(quantile)
    numpy = FixedQuantileGenerator(quantile)
    if not has_users_code:
        find_adapter(transform).set_generators(transform := isolate(transform), python, numpy)
        return transform
    substitutes = {
        id(content): python if has_type(content, random.Random) else numpy
        for content in walk(transform)
        if has_type(content, (random.Random, np.random.Generator, np.random.RandomState))
    }
    for content in list(walk(transform := copy_transform(transform, substitutes))):
        find_adapter(content).set_generators(content, python, numpy)
    return transform


def list_code_modules(transform: object) -> list[str]:
    """The modules that define the user's classes and functions inside a transform."""
    code = [
        content if has_type(content, (type, types.FunctionType)) else type(content)
        for content in walk(transform)
    ]
    own = {cls.__module__ for cls in type(transform).__mro__[:-1]}  # Even if in site-packages.
    names = own | {part.__module__ for part in code if is_users_module(part.__module__)}
    return sorted(name for name in names if name in sys.modules and not name.startswith("torch."))
