"""The tracer: a transform with its stand-ins and overrides in place."""

from collections.abc import Callable, Iterable
from typing import Any

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.transformers import TransformersAdapter
from ffcv_bridge.tracing.lazy_image import LazyImage
from ffcv_bridge.tracing.log import Log
from ffcv_bridge.tracing.overrides import Override, list_overrides
from ffcv_bridge.tracing.processors import ProcessorStandIn
from ffcv_bridge.tracing.stand_ins import StandIn, find_target, make_method
from ffcv_bridge.tracing.substitution import Substitution, Target, is_copy_class


class Tracer:
    """Calls like `transform`. PIL results may be lazy, and so should PIL arguments be.

    `differences` caches the results of the parity check. `names` are those that its callers use.
    """

    def __init__(
        self, transform: Any, differences: dict[Any, str | None], names: Iterable[str] = ()
    ) -> None:
        self.differences = differences
        self.stand_ins: dict[int, StandIn] = {}
        overrides = list_overrides() | {id(type): Override(type, _find_type)}
        self._substitution = Substitution(transform, overrides, find_target, self._intercept)
        self._substitution.names.update(names)
        self._substitution.mirrors.start()
        for stand_in in self.stand_ins.values():
            stand_in.start()

    @property
    def names(self) -> set[str]:
        return self._substitution.names

    @property
    def has_replacements(self) -> bool:
        """Whether the code holds a library transform, or uses a function that we override."""
        return bool(self.stand_ins or self._substitution.overridden - {id(type)})

    @property
    def may_compile(self) -> bool:
        """Whether any of those replacements could lead to a kernel."""
        return bool(self._substitution.overridden - {id(type)}) or any(
            type(each) is not StandIn or each.base.__name__ in find_adapter(each.original).readers
            for each in self.stand_ins.values()
        )

    def get_copy(self, value: Any) -> Any:
        return self._substitution.get_copy(value)

    def __call__(self, *args: Any, **kw: Any) -> Any:
        mirrors = self._substitution.mirrors
        mirrors.pull()
        try:
            return self._substitution.root(*args, **kw)
        finally:
            mirrors.push()

    def is_stale(self) -> bool:
        """Whether the objects that it copied have been changed from outside since the last call."""
        return self._substitution.mirrors.are_stale()

    def plan(self, log: Log) -> None:
        """Add a row for each library transform that no call has reached, guessing its input."""
        inner = {child.number for each in self.stand_ins.values() for child in each.list_inner()}
        for stand_in in self.stand_ins.values():
            if stand_in.number not in inner and stand_in.number not in log.rows:
                stand_in.plan(log)

    def _intercept(self, original: Any, target: Target, library: Any) -> Callable[..., Any]:
        is_processor = isinstance(find_adapter(original), TransformersAdapter)
        cls = ProcessorStandIn if is_processor else StandIn
        stand_in = self.stand_ins[id(original)] = cls(self, original, target, library)
        return make_method(stand_in)


def _find_type(value: Any, *rest: Any, **kw: Any) -> type:
    """`type`, except that lazy images and our copies give the class that they pass for."""
    cls = type(value, *rest, **kw)
    return value.__class__ if not rest and (cls is LazyImage or is_copy_class(cls)) else cls
