"""Numba's generators, from which `random` and `np.random` draw inside compiled functions.

Each thread has its own pair. Python's calls of those modules neither seed nor advance them.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType


class NumbaGenerator:
    """One of the calling thread's generators, with the methods of a `torch.Generator`."""

    def __init__(self, helpers: ModuleType, locate: Callable[[], int]) -> None:
        self._helpers = helpers
        self._locate = locate

    def manual_seed(self, key: int) -> None:
        self._helpers.rnd_seed(self._locate(), key & 0xFFFFFFFF)

    def get_state(self) -> tuple[int, list[int]]:
        return self._helpers.rnd_get_state(self._locate())

    def set_state(self, state: tuple[int, list[int]]) -> None:
        self._helpers.rnd_set_state(self._locate(), state)


def list_numba_generators() -> tuple[NumbaGenerator, ...]:
    """Return both, or none if Numba has not been imported."""
    helpers = sys.modules.get("numba._helperlib")
    return () if helpers is None else _wrap(helpers)


@cache
def _wrap(helpers: ModuleType) -> tuple[NumbaGenerator, ...]:
    locators = helpers.rnd_get_py_state_ptr, helpers.rnd_get_np_state_ptr
    return tuple(NumbaGenerator(helpers, locate) for locate in locators)
