"""Seeds, and puts back, every random generator that a transform can draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.contents import walk
from ffcv_bridge.adapters.registry import find_adapter

_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_MASK = (1 << 64) - 1
_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # 2**128 over the golden ratio.


class Generators:
    """The process's global generators, and those that a transform holds itself.

    The latter are albumentations' or the user's. Left alone, their copies would replay one stream
    in every worker and every epoch.
    """

    def __init__(self, transform: Any, device: torch.device | None = None) -> None:
        found: list[Any] = [torch.default_generator]
        self._seeds_all = not find_adapter(transform).draws_from_torch_alone(transform)
        if self._seeds_all:
            found += [vars(random)["_inst"], np.random.mtrand._rand]
            found += [each for each in walk(transform) if issubclass(type(each), _TYPES)]
        if device is not None and device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            found.append(torch.cuda.default_generators[index])
        unique = {id(each): each for each in found if not isinstance(each, random.SystemRandom)}
        self._generators = list(unique.values())

    def seed(self, key: int) -> None:
        for generator in self._generators:
            # Several of them are the same Mersenne Twister, so each needs a seed of its own.
            key = (key * 0xD1342543DE82EF95 + 1) & _MASK
            _seed(generator, key ^ key >> 32)
        if self._seeds_all and (opencv := sys.modules.get("cv2")):
            opencv.setRNGSeed(key >> 33)  # This one belongs to the thread, and cannot be read.

    def read_states(self) -> list[Any]:
        return [_read_state(generator) for generator in self._generators]

    def have_moved(self, states: list[Any]) -> bool:
        """Whether anything was drawn since `read_states` returned `states`."""
        return _flatten(states) != _flatten(self.read_states())

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.read_states()
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                _write_state(generator, state)


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(key & 0xFFFFFFFF)
    elif type(generator.bit_generator) is np.random.PCG64:  # The default, set the quick way.
        generator.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": key * _SPREAD % (1 << 128), "inc": 2 * key + 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
    else:
        generator.bit_generator.state = type(generator.bit_generator)(key).state


def _read_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state()


def _write_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _flatten(state: Any) -> Any:
    if isinstance(state, np.ndarray | torch.Tensor):
        return state.tolist()
    if isinstance(state, dict):
        return _flatten(list(state.values()))
    return [_flatten(part) for part in state] if isinstance(state, list | tuple) else state
