"""`compile`: a faster version of a transform, as a plain callable."""

import sys
from typing import Any

from ffcv_bridge.adapters.base import Adapter, CompiledTransform, name_transform
from ffcv_bridge.calling.contents import search
from ffcv_bridge.explanation import Plan, PlannedStep
from ffcv_bridge.tracing.lazy_image import defer, materialize
from ffcv_bridge.tracing.log import Log, logging_to
from ffcv_bridge.tracing.settings import Settings
from ffcv_bridge.tracing.stand_ins import find_target
from ffcv_bridge.tracing.tracer import Tracer
from ffcv_bridge.trees import list_leaves

_LOGGED_CALLS = 64  # `explain()` describes this many calls. Logging all would slow them down.
_FREE_BUILDS, _CALLS_PER_BUILD = 16, 1024
_MAX_SEARCHED = 256  # Limits the search for lazy images in a result of an unknown class.
_COMPOSITIONS = ("torch.nn.modules.", "torchvision.transforms.")


def compile(transform: Any) -> "Compiled":
    """Return a callable with the arguments and results of `transform`, which runs compiled.

    Use it wherever the transform would go, such as in a torch Dataset. It can be pickled, starts no
    thread or process, and survives a fork. Compiled library transforms draw from torch's global
    generator. Later changes to `transform` take effect, as they would without `compile`.
    """
    if not callable(transform):
        raise TypeError(
            f"compile() takes a transform or a function, not {transform!r:.60}. For a list of "
            "transforms, pass a Compose of them."
        )
    return transform if isinstance(transform, Compiled) else Compiled(transform)


class Compiled(CompiledTransform):
    """Its public attributes, apart from `explain`, are the transform's."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        self._reseeding: set[str] = set()  # The functions that its callers seed generators with.
        self._differences: dict[Any, str | None] = {}
        self._calls = self._builds = 0
        self._build()

    def __call__(self, *args: Any, **kw: Any) -> Any:
        self._calls += 1
        args, kw = tuple(map(defer, args)), {name: defer(it) for name, it in kw.items()}
        if names := _list_reseeding(sys._getframe(1)) - self._reseeding:
            self._reseeding |= names
            self._build()
        self._follow_changes()
        with logging_to(self._log if self._calls <= self._last_logged else None):
            result = self._tracer(*args, **kw)
        self._settings.accept_changes()  # The code's own changes are no reason to compile again.
        for leaf in list_leaves(result):
            if hasattr(materialize(leaf), "__dataclass_fields__") or isinstance(leaf, tuple | dict):
                for found in search(leaf, _MAX_SEARCHED):
                    materialize(found.value)
        return result

    def explain(self) -> Plan:
        """Return where each library transform in it runs, judging by the first calls, if any."""
        self._follow_changes()
        log = Log(rows=dict(self._log.rows))
        self._tracer.plan(log)
        stand_in: Any = self._tracer.stand_ins.get(id(self._transform))
        name = None if stand_in else name_transform(self._transform)
        others = [self._transform] if name else stand_in.list_others()
        label = ", ".join(map(name_transform, others))
        own = PlannedStep("image", label, "python", "its arguments", self._log.summarise())
        rows = [
            PlannedStep("image", it.name, it.runs, it.given, it.reason, inside=name)
            for it in sorted(log.rows.values())
        ]
        return Plan((own, *rows) if others else tuple(rows))

    def _build(self) -> None:
        tracer = Tracer(self._transform, self._differences, self._reseeding)
        tracer.plan(Log())  # Forked workers then inherit the kernels and the parity check.
        self._settings = Settings([it.original for it in tracer.stand_ins.values()], find_target)
        self._log, self._last_logged = Log(), self._calls + _LOGGED_CALLS
        self._tracer, self._builds = tracer, self._builds + 1

    def _follow_changes(self) -> None:
        """Compile again after a change from outside. Too often would be slower than not at all."""
        is_stale = self._settings.have_changed() or self._tracer.is_stale()
        if is_stale and self._builds <= _FREE_BUILDS + self._calls // _CALLS_PER_BUILD:
            self._build()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._transform, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._transform, name, value)

    def __repr__(self) -> str:
        return f"compile({self._transform!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return compile, (self._transform,)


def _list_reseeding(frame: Any) -> frozenset[str]:
    """Return the functions that the caller seeds or restores generators with.

    A Dataset does that to give an image and its mask equal draws, so they must be the library's.
    """
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_COMPOSITIONS):
        frame = frame.f_back
    return Adapter.reseeding.intersection(frame.f_code.co_names)
