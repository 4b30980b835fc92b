"""Seeds and restores every random generator that a transform can draw from."""

import hashlib
import pickle
import random
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.albumentationsx.generators import bind_to_thread, is_owner, list_state
from ffcv_bridge.adapters.calling.contents import (
    GENERATORS,
    Found,
    has_type,
    is_users_module,
    search,
    uses_any_name,
    walk,
)
from ffcv_bridge.adapters.calling.numba_generators import list_numba_generators
from ffcv_bridge.adapters.calling.redirection import TORCH_DRAWS, RedirectTorch, redirecting
from ffcv_bridge.adapters.registry import ADAPTERS, find_adapter
from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.utils.undoing import Undo

_MASK = (1 << 64) - 1
_MULTIPLIER = 0xD1342543DE82EF95  # Of a 64-bit linear congruential generator.
_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # 2**128 over the golden ratio.
_PACKAGES = tuple(adapter.package for adapter in ADAPTERS if adapter.package != "torch")
# Modules whose draws `redirection` intercepts. Other torch modules, such as Dropout, draw in C++.
_LIBRARY_CODE = tuple(
    f"{name}."
    for name in (
        *_PACKAGES,
        *("albucore", "ffcv_bridge", "functools"),
        *("torch.nn.modules.container", "torch.nn.modules.linear"),
    )
)
_DRAWING_NAMES = TORCH_DRAWS | {"Generator", "Random", "default_rng", "dropout", "random"}
_DRAWING_NAMES |= {"rand_like", "randint_like", "randn_like"}
_MAX_SEARCHED_OBJECTS = 2000  # Limits the search for new generators, which runs for every batch.
_MAX_NEW_GENERATORS = 256
_seed_twister = vars(random.Random.__mro__[1])["seed"]

# Generators that a transform created during a call, by id. The main process may call the transform
# in every epoch, and must then seed them as it would in the first epoch of a resumed run.
_created_in_calls: dict[int, Any] = {}


class _ThreadGenerators(threading.local):
    """Per-thread replacements for the global generators. Equal seeds give the same draws."""

    def __init__(self) -> None:
        self.are_in_use = False
        self.python = random.Random(0)
        self.numpy = np.random.RandomState(0)
        self._by_device: dict[torch.device, torch.Generator] = {}

    def find_for(self, device: torch.device) -> torch.Generator | None:
        if device.type not in ("cpu", "cuda"):
            return None
        device = CPU if device.type == "cpu" else _add_index(device)
        if device not in self._by_device:
            self._by_device[device] = torch.Generator(device)
        return self._by_device[device]


_local = _ThreadGenerators()


class Generators:
    """The process's global generators, and those that a transform holds itself.

    The latter belong to albumentations or the user. Without reseeding, their copies would repeat
    the same stream in every worker and every epoch. An AlbumentationsX transform is held in place
    of its generators, which depend on the thread and may not exist yet.

    Samplers are seeded by this class too. A saved loader state expects the same order of samples,
    so the seed that each known generator gets for a key must not change between releases.
    """

    def __init__(self, *transforms: object, device: torch.device | None = None) -> None:
        self._transforms = transforms
        self._cuda = _add_index(device) if device is not None and device.type == "cuda" else None
        self._seeds_all = not all(
            find_adapter(transform).draws_from_torch_alone(transform) for transform in transforms
        )
        found = list(search(transforms)) if self._seeds_all else []
        contents = [content.value for content in found]
        modules = {f"{_name_module(content)}." for content in contents if _is_code(content)}
        self.is_library_code = all(module.startswith(_LIBRARY_CODE) for module in modules)
        self._held: list[Any] = []
        # Pairs of an AlbumentationsX transform and the composition whose generators it borrows if
        # the user's code calls it alone. Seeding a pair for each would be much slower.
        self._borrowers: list[tuple[Any, Any]] = []
        for seedable in _select_seedable(found):
            if id(seedable.value) in _created_in_calls:
                continue
            if (lender := _find_lender(seedable)) is None:
                self._held.append(seedable.value)
            elif not self.is_library_code:
                self._borrowers.append((seedable.value, lender))
        self._held += _wrap_bit_generators(contents, self._held)
        self._has_owners = any(map(is_owner, self._held))
        self._twins = {} if self._has_owners else _find_twins(self._held)
        self._new: dict[int, Any] = {}  # By a hash of each generator's path from the transform.
        self.packages = {
            package for package in _PACKAGES if any(n.startswith(f"{package}.") for n in modules)
        }
        self.mentions_rng = uses_any_name(contents, _DRAWING_NAMES)
        self.was_seeded = False
        self._numba = () if self.is_library_code else list_numba_generators()
        if any(id(content) in _created_in_calls for content in contents):
            self.adopt_new()

    def seed(self, key: int) -> None:
        self.was_seeded = True
        for borrower, lender in self._borrowers:
            bind_to_thread(borrower, lender)
        for path, new in self._new.items():
            for number, generator in enumerate(_list_generators([new])):
                seed_generator(generator, (key ^ (path + number)) * _MULTIPLIER >> 32 & _MASK)
        seeds: dict[int, int] = {}
        for generator in self._list_known():
            # Several are Mersenne Twisters, which would give equal streams for equal seeds.
            key = (key * _MULTIPLIER + 1) & _MASK
            seed = key ^ key >> 32
            if self._twins:
                seed = seeds.setdefault(self._twins.get(id(generator), id(generator)), seed)
            seed_generator(generator, seed)
        if self._seeds_all and not _local.are_in_use and (opencv := sys.modules.get("cv2")):
            opencv.setRNGSeed(key >> 33)  # OpenCV's state is per thread, and cannot be read.

    def adopt_new(self) -> bool:
        """Track generators that the user's code has created since. Return whether any is new.

        Workers may create them in any order, so each is seeded by its path from the transform.
        """
        if self.is_library_code or len(self._new) >= _MAX_NEW_GENERATORS:
            return False
        has_imported_numba = self._numba != (numba := list_numba_generators())
        self._numba = numba
        known = {*map(id, self._held), *(id(borrower) for borrower, _ in self._borrowers)}
        new = {}
        for found in _select_seedable(list(search(self._transforms, _MAX_SEARCHED_OBJECTS))):
            if id(found.value) not in known:
                digest = hashlib.blake2b(repr(found.path).encode(), digest_size=8).digest()
                path = int.from_bytes(digest, "little")
                while path in new:  # Paths omit non-string keys, such as pids, so can collide.
                    path = (path * _MULTIPLIER + 1) & _MASK
                new[path] = found.value
        fresh = {id(new[path]): new[path] for path in new.keys() - self._new.keys()}
        _created_in_calls.update(fresh)
        self._new |= new
        return bool(fresh) or has_imported_numba

    def read_states(self) -> list[tuple[Any, Any]]:
        generators = self._list_known() + _list_generators(self._new.values())
        return [(generator, _read_state(generator)) for generator in generators]

    def have_advanced(self, states: list[tuple[Any, Any]]) -> bool:
        """Whether anything was drawn since `read_states` returned `states`."""
        return any(
            _flatten(state) != _flatten(_read_state(generator)) for generator, state in states
        )

    def _list_known(self) -> list[Any]:
        if _local.are_in_use:
            shared = [_local.find_for(CPU), _local.python, _local.numpy]
            on_device = [_local.find_for(self._cuda)] if self._cuda else []
        else:
            shared = list(_GLOBALS)
            on_device = [torch.cuda.default_generators[self._cuda.index]] if self._cuda else []
        held = _list_generators(self._held) if self._has_owners else self._held
        return (shared if self._seeds_all else shared[:1]) + held + on_device + list(self._numba)


_GLOBALS = torch.default_generator, vars(random)["_inst"], np.random.mtrand._rand


@contextmanager
def preserving_rng_state(
    sets: Sequence[Generators], redirects: bool | None = None
) -> Iterator[None]:
    """Restore the state of all generators on exit.

    For library code, or with `redirects`, the global generators are not touched at all. Other code
    has to use them, which is safe only while no other thread draws from them.
    """
    if redirects is None:
        redirects = all(generators.is_library_code for generators in sets)
    packages = sorted({name for generators in sets for name in generators.packages if redirects})
    with Undo() as undo, redirecting(packages, _local.python, _local.numpy):
        if redirects:
            RedirectTorch(_local.find_for).activate(undo)
            undo.set(_local, "are_in_use", True)
        for generators in sets:
            for generator, state in generators.read_states():
                undo.add(_write_state, generator, state)
        yield


def _find_twins(generators: list[Any]) -> dict[int, int]:
    """Map the id of each generator to that of an earlier one in the same state, if there is one.

    Code may rely on their equal draws, as with a `Compose(seed=7)` each for images and masks.
    """
    firsts: dict[bytes, int] = {}
    twins = {}
    for generator in generators:
        first = firsts.setdefault(pickle.dumps(_flatten(_read_state(generator))), id(generator))
        if first != id(generator):
            twins[id(generator)] = first
    return twins


def _add_index(device: torch.device) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _can_seed(value: object) -> bool:
    """Whether `value` is a generator, other than a global one or `SystemRandom`."""
    is_generator = has_type(value, GENERATORS) and not has_type(value, random.SystemRandom)
    return is_generator and not any(value is generator for generator in _GLOBALS)


def _select_seedable(found: list[Found]) -> list[Found]:
    """Select the generators, with AlbumentationsX's transforms in place of those that they own."""
    owners = {id(content.value): content.value for content in found if is_owner(content.value)}
    owned = set(map(id, walk(list(map(list_state, owners.values())))))
    return [
        content
        for content in found
        if id(content.value) in owners
        or (_can_seed(content.value) and id(content.value) not in owned)
    ]


def _find_lender(found: Found) -> Any:
    """The outermost AlbumentationsX transform around this one, if any.

    A user's subclass has none, as it may read its own generators in any call.
    """
    lender = None
    is_library = type(found.value).__module__.startswith("albumentations.")
    while is_library and found.holder is not None:
        found = found.holder
        lender = found.value if is_owner(found.value) else lender
    return lender


def _list_generators(held: Iterable[object]) -> list[Any]:
    """Replace each AlbumentationsX transform with its generators, unless they are fixed ones."""
    groups = (bind_to_thread(holder, holder) if is_owner(holder) else [holder] for holder in held)
    return [generator for group in groups for generator in group if has_type(generator, GENERATORS)]


def _is_code(value: Any) -> bool:
    """Whether `value` is code that may draw. A method is judged by its object and its function."""
    if has_type(value, type):
        return is_users_module(value.__module__)
    if has_type(value, types.BuiltinFunctionType) and value.__module__ == "torch":
        return value.__name__ not in TORCH_DRAWS
    return callable(value) and not has_type(value, types.MethodType)


def _name_module(code: object) -> str | None:
    is_named = has_type(code, (type, types.FunctionType, types.BuiltinFunctionType))
    return (code if is_named else type(code)).__module__


def _wrap_bit_generators(contents: list[Any], held: list[Any]) -> list[np.random.Generator]:
    """Return a generator around each bit generator that is not inside one of `held` already."""
    inside = {id(getattr(generator, "_bit_generator", None)) for generator in (*held, *_GLOBALS)}
    bits = (content for content in contents if has_type(content, np.random.BitGenerator))
    return [np.random.Generator(source) for source in bits if id(source) not in inside]


def seed_generator(generator: Any, key: int) -> None:
    if (cls := type(generator)) is random.Random:  # Its `seed`, without checks of the key's type.
        _seed_twister(generator, key)
        generator.gauss_next = None
    elif issubclass(cls, np.random.RandomState):
        if isinstance(generator._bit_generator, np.random.MT19937):
            generator.seed(key & 0xFFFFFFFF)
        else:  # Its `seed` takes no other bit generator.
            generator.set_state(type(generator._bit_generator)(key).state)
    elif issubclass(cls, random.Random):
        generator.seed(key)
    elif not issubclass(cls, np.random.Generator):  # A check for torch's class is slow.
        generator.manual_seed(key)
    elif type(generator.bit_generator) is np.random.PCG64:  # A fast path for the default.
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
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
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
    is_nested = isinstance(state, list | tuple) and len(state) < 9  # A twister has 625 numbers.
    return [_flatten(part) for part in state] if is_nested else state
