"""What a library transform does inside traced code: it records its reading, where it has one."""

import ctypes
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE, Adapter
from ffcv_bridge.adapters.compositions import list_children
from ffcv_bridge.adapters.registry import ADAPTERS, find_adapter
from ffcv_bridge.caching import cache_by_class
from ffcv_bridge.calling.describing import Described, describe
from ffcv_bridge.codegen.builder import Part
from ffcv_bridge.codegen.parity import check_parity
from ffcv_bridge.errors import SampleError
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.spec import InputSpec
from ffcv_bridge.tracing.lazy_image import LazyImage, find_node
from ffcv_bridge.tracing.log import InnerRow, Log, current
from ffcv_bridge.tracing.programs import Fragment
from ffcv_bridge.tracing.settings import Settings
from ffcv_bridge.tracing.substitution import Target
from ffcv_bridge.tracing.values import find_pixel_format, find_spec, finish_node, start_node

Specs = tuple[InputSpec, ...]  # Of an image, and perhaps of its mask.

OTHER_DATA = "it is called with other data than an image that the kernels take"
CHANGED_SETTINGS = "the code changes its settings"

_CHECKED_SIZE = (1024, 1024)  # For the parity check, if the library rejects its small probes.
_HARMLESS = frozenset({"__call__", "__doc__", "__init__", "__module__", "__repr__", "__str__"})
_HARMLESS |= {"InitSchema", "__abstractmethods__", "__annotations__", "_abc_impl", "extra_repr"}
_HARMLESS |= {"__dict__", "__firstlineno__", "__static_attributes__", "__weakref__"}
_HARMLESS |= {"_v1_transform_cls"}


def find_target(value: Any) -> Target | None:
    """Return where to intercept `value`, if it is a transform of a library that we compile."""
    cls: Any = type(value)
    found = _find_target(cls) if callable(value) else None
    return found and Target(cls.__mro__[found[0]], *found[1:])


@cache_by_class
def _find_target(cls: type) -> tuple[int, str, Any] | None:
    """Return the fields of the `Target`, with its class as a position in the MRO."""
    for position, base in enumerate(cls.__mro__):
        for adapter in ADAPTERS:
            if adapter.has_stand_ins and f"{base.__module__}.".startswith(f"{adapter.package}."):
                is_module = issubclass(base, torch.nn.Module)
                entry = adapter.entry or ("forward" if is_module else "__call__")
                is_callable = any(entry in vars(each) for each in base.__mro__)
                return (position, entry, adapter.call_state) if is_callable else None
    return None


class Owner(Protocol):
    """What stand-ins need from their tracer."""

    stand_ins: dict[int, "StandIn"]  # By the id of the original.
    differences: dict[Any, str | None]

    @property
    def names(self) -> set[str]: ...

    def get_copy(self, value: Any) -> Any: ...


class _Keys(threading.local):
    """Draws keys from torch's global generator, with as few calls into torch as possible."""

    def __init__(self) -> None:
        self._key = ctypes.c_int64()
        with torch.inference_mode(False):  # Such a tensor could not be changed outside that mode.
            self._tensor = torch.frombuffer(self._key, dtype=torch.int64)

    def draw(self) -> int:
        self._tensor.random_()
        return self._key.value


_keys = _Keys()


@dataclass(frozen=True)
class _Run:
    """The consecutive transforms, up to index `stop`, that are recorded together."""

    stop: int
    fragments: tuple[Fragment, ...]  # For the image and its mask. Empty if none can be recorded.
    rows: tuple[InnerRow, ...]
    draws: bool = False


class StandIn:
    """Handles the calls of one library transform. `library` is its original method."""

    returns_image = True  # If not, it is never recorded together with its neighbours.

    def __init__(self, owner: Owner, original: Any, target: Target, library: Any) -> None:
        self._owner, self.original, self._target, self._library = owner, original, target, library
        self._adapter: Adapter = find_adapter(original)
        self.number, self.base = len(owner.stand_ins), target.base

    def start(self) -> None:
        """Call this once the copy is complete. The current settings are the ones to compile."""
        self._copy = self._owner.get_copy(self.original)
        self._runs: dict[tuple[int, Specs, bool], _Run] = {}
        self._settings = Settings([self.original, self._copy], find_target)
        self._sequence = self._list_sequence()
        self._is_leaf = len(self._sequence) == 1 and self._sequence[0] is self.original

    def call(self, transform: Any, /, *args: Any, **kw: Any) -> Any:
        takes_keywords = self._adapter.takes_keywords
        is_usual = not args if takes_keywords else len(args) == 1 and not kw
        data = kw if takes_keywords else args and args[0]
        if not (call := is_usual and self._read_call(data)):
            reason = OTHER_DATA
        elif transform is not self._copy or self._settings.have_changed():
            reason = CHANGED_SETTINGS
        else:
            return self._apply(data, call)
        if current.log and self._is_leaf:
            current.log.add(self._make_row(describe_value(data), reason))
        if current.log:
            self._log_bypassed(current.log, self.original, describe_value(data))
        return self._library(transform, *args, **kw)

    def plan(self, log: Log, given: InputSpec | None = None) -> None:
        """Describe and check it ahead of a call, and log the rows that no call has logged."""
        if given is None:
            kind = (self._adapter.list_kinds(self.original) or ("pil",))[0]
            kind = "pil" if kind == "numpy" and not self._adapter.takes_keywords else kind
            given = InputSpec(kind, "float32" if kind == "tensor" else "uint8")
        position = 0
        while position < len(self._sequence):
            run = self._find_run(position, (given,), False)
            for row in run.rows:
                log.rows.setdefault(row.number, row)
            if not run.fragments:
                self._log_bypassed(log, self._sequence[position], str(given))
            for child in () if run.fragments else self._list_inner(self._sequence[position]):
                child.plan(log, given)
            position, given = run.stop, run.fragments[0].result if run.fragments else given

    def list_inner(self) -> list["StandIn"]:
        return self._list_inner(self.original)

    def list_others(self) -> list[Any]:
        """Return the steps of a plain composition that are no library's transforms."""
        return [each for each in self._sequence if id(each) not in self._owner.stand_ins]

    def _list_inner(self, transform: Any) -> list["StandIn"]:
        children = list_children(transform) if find_target(transform) else ()
        children = getattr(transform, "transforms", children) if children else ()
        found = (self._owner.stand_ins.get(id(each)) for each in children)
        return [each for each in found if each and each.returns_image]

    def _log_bypassed(self, log: Log, composition: Any, given: str) -> None:
        """Log the transforms inside a composition that runs them without their stand-ins."""
        children = getattr(composition, "transforms", ())
        for child in children if self._adapter.bypasses_stand_ins else ():
            if (stand_in := self._owner.stand_ins.get(id(child))) and stand_in._is_leaf:
                log.add(stand_in._make_row(given, "its composition runs whole in its library"))
            self._log_bypassed(log, child, given)

    def _read_call(self, data: Any) -> tuple[Any, ...] | None:
        """Return the call's image and mask with their specs, or None if kernels cannot run."""
        if not self._adapter.takes_keywords:
            spec = find_spec(data)
            return spec and ((data,), (spec,))
        if "image" not in data or len(data) != 1 + ("mask" in data):
            return None
        values = tuple(data[name] for name in ("image", "mask") if name in data)
        specs = tuple(find_spec(value, bool(number)) for number, value in enumerate(values))
        is_valid = all(specs) and specs[0].kind == "numpy"
        return (values, specs) if is_valid and values[-1].shape[:2] == values[0].shape[:2] else None

    def _apply(self, data: Any, call: Any) -> Any:
        log, position, sequence = current.log, 0, self._sequence
        is_timing = log is not None and log.is_timing
        while position < len(sequence):
            if is_timing and type(data) is LazyImage:
                find_node(data).keep()  # The earlier steps are not part of this one's time.
            start, forced = is_timing and time.perf_counter(), log and log.forced
            call = self._read_call(data) if position else call
            run = call and self._find_run(position, call[1], is_timing)
            results = self._record(run, *call) if run and call and run.fragments else None
            if results is None:
                data = self._call_library(sequence[position], data)
            elif self._adapter.takes_keywords:
                data = {**data, **dict(zip(("image", "mask"), results, strict=False))}
            else:
                data = results[0]
            if log and run and call:
                is_lazy = type(call[0][0]) is type(data) is LazyImage and log.forced == forced
                self._log(log, run, is_lazy, data, start)
            position = run.stop if run and results else position + 1
        return data

    def _log(self, log: Log, run: _Run, is_lazy: bool, result: Any, start: float) -> None:
        # The library's own code may have made only calls that were recorded, as a crop does.
        is_recorded = is_lazy and not self.list_inner()
        # A child that was called through its own stand-in has logged itself.
        if run.fragments or self._is_leaf or self._adapter.bypasses_stand_ins:
            for row in run.rows:
                log.add(row._replace(reason=None) if is_recorded else row)
            if log.is_timing and run.rows:
                if type(result) is LazyImage:
                    find_node(result).keep()
                log.seconds[run.rows[0].number] += time.perf_counter() - start

    def _record(self, run: _Run, values: tuple[Any, ...], specs: Specs) -> list[Any] | None:
        """Return the results, or None if the library should raise its error for this image."""
        key = _keys.draw() if run.draws else 0
        results = []
        for value, spec, fragment in zip(values, specs, run.fragments, strict=True):
            node = start_node(value, spec, is_kept=fragment.result.kind == "pil")
            try:
                results.append(finish_node(value, node.then(fragment, key)))
            except SampleError:
                return None
        return results

    def _call_library(self, transform: Any, data: Any) -> Any:
        if transform is not self.original:
            return self._adapter.call_child(self._copy, self._owner.get_copy(transform), data)
        args, kw = ((), data) if self._adapter.takes_keywords else ((data,), {})
        return self._library(self._copy, *args, **kw)

    def _list_sequence(self) -> list[Any]:
        """The transforms that it calls in turn, if it is a plain composition, or else itself."""

        def flatten(transform: Any) -> list[Any]:
            adapter = find_adapter(transform)
            children = adapter.split(transform) if find_target(transform) else None
            if children is None or adapter.records_calls(transform):
                return [transform]
            return [each for child in children for each in flatten(child)]

        plain = self._make_plain()
        return [self.original if each is plain else each for each in flatten(plain)]

    def _make_plain(self) -> Any:
        """Return an instance of the library's class, if the subclass does not alter its work."""
        cls, base = type(self.original), self.base
        for owner in cls.__mro__:
            for name, value in {} if issubclass(base, owner) else vars(owner).items():
                is_altered = hasattr(base, name) or hasattr(value, "__set__")
                if is_altered and name not in _HARMLESS and name != self._target.entry:
                    return self.original
        plain: Any = object.__new__(base)
        vars(plain).update(vars(self.original))
        return self.original if cls is base else plain

    def _find_run(self, position: int, specs: Specs, is_alone: bool) -> _Run:
        key = position, specs, is_alone
        if key not in self._runs:
            self._runs[key] = self._make_run(position, specs, is_alone)
        return self._runs[key]

    def _make_run(self, start: int, first: Specs, is_alone: bool) -> _Run:
        run, specs = _Run(start + 1, (), ()), first
        parts: list[list[Part]] = [[] for _ in first]
        for position in range(start, start + 1 if is_alone else len(self._sequence)):
            stand_in = self._owner.stand_ins.get(id(self._sequence[position]))
            if stand_in is None or not (stand_in.returns_image or stand_in is self):
                break
            try:
                described = [stand_in._describe(self, it, position == start) for it in specs]
                for own, each in zip(parts, described, strict=True):
                    own.append(Part(each.reading, type(each.transform).__name__, position))
                fragments = tuple(
                    Fragment(tuple(own), find_pixel_format(spec), each.result)
                    for own, spec, each in zip(parts, first, described, strict=True)
                )
            except d.Declined as declined:
                if position == start and stand_in._is_leaf:
                    run = replace(run, rows=(stand_in._make_row(str(specs[0]), str(declined)),))
                break
            rows = *run.rows, stand_in._make_row(str(specs[0]))
            draws = run.draws or any(d.draws(each.reading) for each in described)
            run = _Run(position + 1, fragments, rows, draws)
            specs = tuple(each.result for each in described)
        return run

    def _describe(self, caller: "StandIn", given: InputSpec, is_first: bool) -> Described:
        """Describe it as `caller` would call it, and check that. Raises `Declined`."""
        described = self._read(caller, given, is_first)
        check_parity(described, _CHECKED_SIZE, self._owner.differences)
        return described

    def _read(self, caller: "StandIn", given: InputSpec, is_first: bool) -> Described:
        cls, (base, entry, _) = type(self.original), self._target
        is_wrapped = any(getattr(cls, it) is not getattr(base, it) for it in (entry, "__call__"))
        if is_wrapped and caller is not self:
            raise d.Declined("its subclass wraps the library's method")  # So it must be called.
        if self._adapter.ignores(self.original, given.kind):
            raise d.Declined(f"its input is a {given}")
        if self._adapter.records_calls(self.original):
            raise d.Declined("it records its parameters")
        try:
            described = describe(self._make_plain(), given)
        except UNEXPECTED_RELEASE as error:
            raise d.Declined(f"its settings are not as expected ({error})") from None
        for part in described.walk():
            if part.is_registered:
                raise d.Declined("it contains a registered class")
            if is_first and getattr(part.transform, "inplace", False):
                raise d.Declined("it changes its input in place")
        if d.draws(described.reading) and (names := self._adapter.reseeding & self._owner.names):
            raise d.Declined(f"the code uses `{min(names)}`, so it keeps its library's draws")
        return described

    def _make_row(self, given: str, reason: str | None = None) -> InnerRow:
        base = self.base.__name__
        name = base if base in self._adapter.readers else type(self.original).__name__
        return InnerRow(self.number, name, given, reason)


def describe_value(data: Any) -> str:
    return str(find_spec(data) or "a Python object")


def make_method(stand_in: StandIn) -> Callable[..., Any]:
    def method(transform: Any, /, *args: Any, **kw: Any) -> Any:
        return stand_in.call(transform, *args, **kw)

    return method
