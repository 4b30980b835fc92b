"""The steps inferred so far, and the conversions that all kinds of step share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ffcv_bridge.adapters.calls import Call
from ffcv_bridge.adapters.samples import Conversion
from ffcv_bridge.dataset.storage import Storage
from ffcv_bridge.plan.forms import Form, Home
from ffcv_bridge.plan.infer.trials import Trials, make_alike
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.plan.steps import EachSample, Ready, Step
from ffcv_bridge.runtime.slots import copy_sample
from ffcv_bridge.tasks.arrange import Arrange


@dataclass
class Context:
    """What planning needs besides the pipelines. It lasts from epoch to epoch."""

    trials: Trials
    threads: int
    compile: bool
    # None inside a stock loader, where we run no workers and seed no generators.
    storage: Storage | None = None
    code: dict[Any, Any] = field(default_factory=dict)  # What custom operations generated.
    disagreements: dict[Any, str | None] = field(default_factory=dict)  # Of checked readings.
    repeated: set[int] = field(default_factory=set)  # Salts of steps whose draws were checked.
    whole_joints: set[Any] = field(default_factory=set)  # Those that are not taken apart.
    warned: set[tuple[str, str]] = field(default_factory=set)

    def warn_once(self, node: Node, text: str) -> None:
        if (node.site, text) not in self.warned:
            self.warned.add((node.site, text))
            warnings.warn(f"{node.site}: {text}.", stacklevel=1)


class Draft:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.steps: list[Step] = []

    def add(
        self,
        node: Node,
        source: Step | None,
        action: Any,
        form: Form,
        make_trial: Callable[[], Any] | None = None,
        given: str | None = None,
    ) -> Step:
        def run_trial() -> Any:
            assert source is not None
            return self.context.trials.run(action.task, make_alike(source.trial))

        self.steps.append(Step(node, source, action, form, make_trial or run_trial, given))
        return self.steps[-1]

    def convert(
        self,
        source: Step,
        form: Form,
        node: Node | None = None,
        taken_as: Form | None = None,
        casts: bool = False,
    ) -> Step:
        """Add a step that makes `form`: the work of `node`, or else a conversion of our own."""
        action = Ready(Arrange(source.node.site, taken_as or source.form, form, casts))
        given = None if node is None else str(source.form)
        return self.add(node or source.node, source, action, form, given=given)

    def arrange(self, source: Step, home: Home) -> Step:
        """Return a step whose value is one batch, held as `home` says."""
        source = self._undo_rescaling(source)
        before, after = source.form, source.form.arrange(home)
        if before.kind is None and not before.is_batch:  # Numbers, say, make a tensor.
            step = self.convert(source, after)
            if isinstance(batch := step.trial, torch.Tensor):
                home = Home("tensor", device=batch.device, is_foreign=True)
                step.form = replace(Form.observe(batch[0], None, home), is_batch=True)
            return step
        if before.kind != after.kind == "tensor":
            after = after.reveal_halves()
        held = [(each.kind, each.layout, each.shape, each.device) for each in (before, after)]
        return source if before.is_batch and held[0] == held[1] else self.convert(source, after)

    def bring_home(self, source: Step) -> Step:
        return self.arrange(source, source.form.home)

    def _undo_rescaling(self, source: Step) -> Step:
        if not source.form.is_rescaled:
            return source
        call = Call(torch.nn.Identity(), Conversion("tensor", None, "to_levels"), draws=False)
        results = [call.conversion(copy_sample(sample)) for sample in source.trial]
        action = EachSample(call, False, None, None)
        form = replace(source.form, dtype=torch.uint8, is_rescaled=False)
        return self.add(source.node, source, action, form, lambda: results)
