"""The steps inferred so far, and the conversions that all kinds of step share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ffcv_bridge.calling.calls import Call
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.dataset.storage import Storage
from ffcv_bridge.ir.spec import OutputFormat, SampleSpec
from ffcv_bridge.plan.entries import Entry
from ffcv_bridge.plan.graph import EachSample, Ready, Step
from ffcv_bridge.plan.probing import Prober, make_alike
from ffcv_bridge.runtime.tasks.arrange import Arrange
from ffcv_bridge.trees import copy_sample


@dataclass
class Context:
    """What planning needs besides the pipelines. It lasts from epoch to epoch."""

    prober: Prober
    threads: int
    compile: bool
    # None inside a stock loader, where we run no workers and seed no generators.
    storage: Storage | None = None
    code: dict[Any, Any] = field(default_factory=dict)  # What custom operations generated.
    disagreements: dict[Any, str | None] = field(default_factory=dict)  # Of checked readings.
    repeated: set[int] = field(default_factory=set)  # Salts of steps whose draws were checked.
    whole_joints: set[Any] = field(default_factory=set)  # Those that are not taken apart.
    warned: set[tuple[str, str]] = field(default_factory=set)

    def warn_once(self, entry: Entry, text: str) -> None:
        if (entry.site, text) not in self.warned:
            self.warned.add((entry.site, text))
            warnings.warn(f"{entry.site}: {text}.", stacklevel=1)


class Draft:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.steps: list[Step] = []

    def add(
        self,
        entry: Entry,
        source: Step | None,
        action: Any,
        spec: SampleSpec,
        make_probe: Callable[[], Any] | None = None,
        given: str | None = None,
    ) -> Step:
        def run_trial() -> Any:
            assert source is not None
            return self.context.prober.run(action.task, make_alike(source.probe))

        self.steps.append(Step(entry, source, action, spec, make_probe or run_trial, given))
        return self.steps[-1]

    def convert(
        self,
        source: Step,
        spec: SampleSpec,
        entry: Entry | None = None,
        taken_as: SampleSpec | None = None,
        casts: bool = False,
    ) -> Step:
        """Add a step that makes `spec`: the work of `entry`, or else a conversion of our own."""
        action = Ready(Arrange(source.entry.site, taken_as or source.spec, spec, casts))
        given = None if entry is None else str(source.spec)
        return self.add(entry or source.entry, source, action, spec, given=given)

    def arrange(self, source: Step, output: OutputFormat) -> Step:
        """Return a step whose value is one batch, held as `output` says."""
        source = self._undo_rescaling(source)
        before, after = source.spec, source.spec.arrange(output)
        if before.kind is None and not before.is_batch:  # Numbers, say, make a tensor.
            step = self.convert(source, after)
            if isinstance(batch := step.probe, torch.Tensor):
                output = OutputFormat("tensor", device=batch.device, is_foreign=True)
                step.spec = replace(SampleSpec.observe(batch[0], None, output), is_batch=True)
            return step
        if before.kind != after.kind == "tensor":
            after = after.view_as_float16()
        held = [(each.kind, each.layout, each.shape, each.device) for each in (before, after)]
        return source if before.is_batch and held[0] == held[1] else self.convert(source, after)

    def to_output_format(self, source: Step) -> Step:
        return self.arrange(source, source.spec.output)

    def _undo_rescaling(self, source: Step) -> Step:
        if not source.spec.is_rescaled:
            return source
        call = Call(torch.nn.Identity(), Conversion("tensor", None, "to_uint8"), draws=False)
        results = [call.conversion(copy_sample(sample)) for sample in source.probe]
        action = EachSample(call, False, None, None)
        spec = replace(source.spec, dtype=torch.uint8, is_rescaled=False)
        return self.add(source.entry, source, action, spec, lambda: results)
