"""Splits up a choice that cannot be compiled whole, such as a `RandomApply` of a function.

Each child becomes a step that runs only on the samples that pick it. Other samples bypass the step,
so this works only if no child changes the sample spec.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ffcv_bridge.adapters.calling.calls import Converting
from ffcv_bridge.adapters.compositions import find_choice
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.compiler.kernels.vm.frame import MAX_PICKS
from ffcv_bridge.loading.plan.actions import get_candidate
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry, Options
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.infer.foreign import infer_each_sample
from ffcv_bridge.loading.plan.parse.pipelines import take_apart
from ffcv_bridge.utils.errors import PipelineError

# Limit on the number of options multiplied by the number of draws. Each of those is a step, and
# each one that is not compiled costs a worker call.
_MAX_CHILDREN = 64


def expand_choice(context: Context, step: Step, select_step: Callable[[Step], Step]) -> Step | None:
    """Return the last of the steps that replace `step`, or None if it must stay whole."""
    choice = find_choice(step.entry.transform)
    held = step.source.spec
    given = get_candidate(step).spec
    if choice is None or choice.count * len(choice.options) > _MAX_CHILDREN:
        return None
    is_same_format = (held.kind == "tensor", held.layout) == (given.kind == "tensor", given.layout)
    fits = held.fits_kernels and held.encoding != "rescaled" and choice.count <= MAX_PICKS
    if not (is_same_format and fits and step.spec.is_like(given)):
        return None
    last = step.source
    for entry in _list_entries(step.entry, choice, given):
        try:
            child = infer_each_sample(context, entry, last)
        except PipelineError:
            return None
        if not child.spec.is_like(given) or child.spec.encoding == "rescaled":
            return None
        last = select_step(child)
    if last is step.source:
        return None
    return replace(last, spec=step.spec, make_probe=step.make_probe)


def _list_entries(entry: Entry, choice: d.Choice, given: SampleSpec) -> Iterator[Entry]:
    bare = replace(choice, options=())
    for turn, (number, option) in itertools.product(range(choice.count), enumerate(choice.options)):
        picks = *entry.picks, d.Pick(entry.name, bare, entry.salt, turn, number)
        children = [part for child in option for part in take_apart(child, Options())]
        for place, (transform, options, _) in enumerate(children):
            if options.input not in (None, given.kind):
                transform = Converting(transform, options.input)
            options = replace(options, input=given.kind, unit="sample")
            path = *entry.path, turn, number, place
            yield replace(entry, transform=transform, options=options, picks=picks, path=path)
