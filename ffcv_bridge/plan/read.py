"""The first pass: the user's `pipelines` become a forest of nodes, one for each single step."""

import difflib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from ffcv.fields import decoders
from ffcv.fields.basics import BasicDecoder
from ffcv.pipeline import PipelineSpec
from ffcv.pipeline.operation import Operation
from ffcv.transforms import ModuleWrapper, ToTensor

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.adapters.calls import Promise
from ffcv_bridge.adapters.descriptions import Choice
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.samples import Kind
from ffcv_bridge.adapters.targets import LISTS
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.decode import Decode
from ffcv_bridge.errors import PipelineError, describe_exception
from ffcv_bridge.joint import Joint, Member
from ffcv_bridge.runtime.keys import hash_name
from ffcv_bridge.runtime.slots import map_leaves
from ffcv_bridge.views import Views

_DECODERS = (
    decoders.SimpleRGBImageDecoder,
    decoders.BytesDecoder,
    decoders.NDArrayDecoder,
    BasicDecoder,
)
_ONLY_COPY = (type(None), decoders.BytesDecoder)  # No decoder, or one that parses nothing.


@dataclass(frozen=True)
class Options:
    """The keywords of `wrap`."""

    input: Kind | None = None
    per_sample: bool | None = None
    promise: Promise = field(default_factory=Promise)
    compile: bool = True


class Marked(Operation):
    """A foreign transform with options: the part of `wrap`'s result that planning reads."""

    transform: Any
    options: Options


class ParseJson:
    """The decoder of a `JSONField` whose boxes, labels or keypoints go to a `Joint`."""


@dataclass(frozen=True)
class Draw:
    """That a sample draws `option` in one `turn` of the choice that `chooser` makes."""

    chooser: str
    choice: Choice
    salt: int
    turn: int
    option: int


@dataclass(frozen=True, eq=False)
class Node:
    field: str  # The name of the output.
    position: int  # The decoder is 0, and each member of a composition counts.
    transform: Any  # An operation or a callable; None for our own image decoder.
    parent: "Node | None"  # None for a decoder.
    stored: StoredField | None
    options: Options = Options()
    follows_member: bool = False  # Whether the step before it is of the same composition.
    view: tuple[int, ...] = ()  # Its number in each `Views` that it is in or after.
    draws: tuple[Draw, ...] = ()  # What a sample must draw to reach a member of a choice,
    member: tuple[int, ...] = ()  # and that member's place in it.
    origin: tuple[Any, ...] = ()  # Stands for field and position where fields share their draws.

    @property
    def name(self) -> str:
        return "Decode" if self.transform is None else name_transform(self.transform)

    @property
    def site(self) -> str:
        """How messages begin."""
        views = "".join(f", view {number}" for number in self.view)
        return f"Field {self.field!r}{views}, step {self.position} ({self.name})"

    @property
    def salt(self) -> int:
        origin = self.origin or (self.field, self.position, *map(str, self.view))
        return hash_name(*origin, *self.member)

    @property
    def is_operation(self) -> bool:
        return isinstance(self.transform, Operation)


@dataclass(frozen=True, eq=False)
class End:
    """Where a list of steps has got to. Views that have no step yet share a node."""

    node: Node
    view: tuple[int, ...] = ()


@dataclass(frozen=True)
class Forest:
    nodes: list[Node]  # Each comes after its parent.
    outputs: tuple[Any, ...]  # Shaped like a batch: an `End`, or a tuple of them, for each field.


def list_specs(pipelines: Any, fields: Mapping[str, StoredField]) -> dict[str, Any]:
    """Return a `PipelineSpec` of our own for each output, in FFCV's order."""
    if not isinstance(pipelines, Mapping):
        raise PipelineError(
            f"pipelines is a {type(pipelines).__name__}. "
            f"Pass a dict with a list of steps for each field, out of {list(fields)}."
        )
    specs = {}
    for name in [*fields, *(name for name in pipelines if name not in fields)]:
        given = pipelines.get(name, [])
        if isinstance(given, PipelineSpec):
            specs[name] = PipelineSpec(given.source, given.decoder, list(given.transforms))
        elif given is not None:
            is_list = isinstance(given, Sequence) and not isinstance(given, str)
            specs[name] = PipelineSpec(name, None, list(given) if is_list else [given])
    for name, spec in specs.items():
        if isinstance(spec.source, str) and spec.source not in fields:
            near = difflib.get_close_matches(spec.source, fields, 1)
            raise PipelineError(
                f"Field {spec.source!r} is not in the dataset, whose fields are {list(fields)}. "
                + (f"Did you mean {near[0]!r}?" if near else "Use one of those names.")
            )
        if spec.default_pipeline:
            spec.transforms.append(ToTensor())
        for position, step in enumerate(spec.transforms):
            check_step(step, f"Field {name!r}, entry {position} of its list")
    return specs


def check_step(step: Any, site: str) -> None:
    if inspect.isclass(step):
        name = step.__name__
        raise PipelineError(f"{site} is the class {name}. Pass an instance of it: {name}(...).")
    if isinstance(step, list | tuple):
        raise PipelineError(f"{site} is a list. Unpack it with *, or put it in a Compose.")
    if isinstance(step, Joint):
        raise PipelineError(f"{site} is a Joint. List one of its members there, such as .image.")
    if not (callable(step) or isinstance(step, Operation | Views | Member | Decode)):
        raise PipelineError(
            f"{site} is {step!r:.60}, which cannot be called. "
            "Pass a transform, a function or an FFCV operation."
        )


def read(specs: Mapping[str, Any], fields: Mapping[str, StoredField]) -> Forest:
    nodes: list[Node] = []
    ends: dict[str, Any] = {}
    results: dict[int, list[Any]] = {}  # By the id of what the user listed.
    waiting = dict(specs)
    while waiting:
        name, spec = _pick_ready(waiting, specs, results)
        steps = list(waiting.pop(name).transforms)
        if isinstance(spec.source, str):
            nodes.append(_read_decoder(name, spec, steps, fields[spec.source]))
            last = End(nodes[-1])
            results.setdefault(id(nodes[-1].transform), []).append(last)
        else:
            (last,) = results[id(spec.source)]
        for step in steps:
            last = expand(step, name, last, nodes)
            results.setdefault(id(step), []).append(last)
        ends[name] = last
    return Forest(nodes, tuple(ends[name] for name in specs))


def _pick_ready(
    waiting: Mapping[str, Any], specs: Mapping[str, Any], results: Mapping[int, list[Any]]
) -> tuple[str, Any]:
    listed = [step for spec in specs.values() for step in (spec.decoder, *spec.transforms)]
    for name, spec in waiting.items():
        if isinstance(spec.source, str):
            return name, spec
        uses = sum(step is spec.source for step in listed if step is not None)
        if uses != 1 or spec.decoder is not None:
            raise PipelineError(
                f"Field {name!r} branches from {name_transform(spec.source)}, which stands {uses} "
                "times in the pipelines. A branch has no decoder, and its source is a field's name "
                "or a step that stands exactly once."
            )
        if id(spec.source) in results:
            return name, spec
    raise PipelineError(f"Fields {list(waiting)} branch from each other. Start one from a field.")


def _read_decoder(name: str, spec: Any, steps: list[Any], stored: StoredField) -> Node:
    """Return the field's first node, taking the decoder out of `steps` if it is there."""
    default = stored.handler.get_decoder_class()
    decoder = steps.pop(0) if steps and isinstance(steps[0], default) else spec.decoder
    if steps and isinstance(steps[0], Decode) and type(decoder) in _ONLY_COPY:
        decoder = steps.pop(0)
    if isinstance(decoder, Decode):
        return _read_decode(name, decoder, stored)
    if stored.holds_bytes and _wants_json(decoder, steps):
        return Node(name, 0, ParseJson(), None, stored)
    if decoder is None and not _wants_our_decoder(stored, steps):
        try:
            decoder = default()
        except Exception as error:
            raise PipelineError(
                f"Field {name!r} has no default decoder ({describe_exception(error)}). "
                f"Start its list with a {default.__name__}."
            ) from error
    if not (decoder is None or isinstance(decoder, Operation)):
        raise PipelineError(
            f"Field {name!r}: its decoder must be an instance of an FFCV operation."
        )
    return Node(name, 0, decoder, None, stored)


def _read_decode(name: str, decoder: Decode, stored: StoredField) -> Node:
    if stored.holds_images and decoder.mode in (None, "RGB"):
        return Node(name, 0, None, None, stored)
    if not stored.holds_bytes:
        raise PipelineError(
            f"Field {name!r}: {decoder} reads files from a BytesField, and this is a "
            f"{type(stored.handler).__name__}. Leave it out, and convert in a later step."
        )
    return Node(name, 0, decoder, None, stored)


def _wants_json(decoder: Any, steps: list[Any]) -> bool:
    """After a `BytesDecoder` that is listed, a step of the user's gets the bytes."""
    steps = steps if decoder is None else steps[: type(decoder) in _ONLY_COPY]
    return any(isinstance(step, Member) and step.role in LISTS for step in steps)


def _wants_our_decoder(stored: StoredField, steps: list[Any]) -> bool:
    """Ours decodes as Pillow does, but a list that works in FFCV must keep FFCV's pixels."""
    if not stored.holds_images:
        return False
    has_tensors = False
    for step in steps:
        is_module = isinstance(step, torch.nn.Module | ModuleWrapper)
        if not (has_tensors if is_module else isinstance(step, Operation)) or isinstance(
            step, Marked
        ):
            return True
        has_tensors = has_tensors or isinstance(step, ToTensor)
    return stored.sizes_differ


def expand(step: Any, name: str, ends: Any, nodes: list[Node], compile: bool = True) -> Any:
    """Add a node for `step`, or for each member of a plain composition, after each of `ends`.

    `ends` is an `End` or, after `Views`, a tuple of ends. Returns the new ones.
    """
    for transform, options, follows_member in take_apart(step, Options(compile=compile)):
        ends = map_leaves(partial(_extend, transform, options, follows_member, name, nodes), ends)
    return ends


def _extend(
    transform: Any, options: Options, follows: bool, name: str, nodes: list[Node], end: End
) -> Any:
    if isinstance(transform, Views):
        branches = []
        for number, view in enumerate(transform.views):
            ends = End(end.node, (*end.view, number))
            for step in view if isinstance(view, list | tuple) else [view]:
                ends = expand(step, name, ends, nodes, options.compile)
            branches.append(ends)
        return tuple(branches)
    parent = end.node
    node = Node(
        name, parent.position + 1, transform, parent, parent.stored, options, follows, end.view
    )
    check_step(transform, node.site)
    if isinstance(transform, (*_DECODERS, Decode)) and node.stored is not None:
        raise PipelineError(
            f"{node.site} is a decoder out of place. A list has one at most, first, and "
            f"for this field it is a {node.stored.handler.get_decoder_class().__name__}"
            + (" or Decode." if node.stored.holds_bytes else ".")
        )
    nodes.append(node)
    return End(node, end.view)


def take_apart(step: Any, options: Options) -> Iterator[tuple[Any, Options, bool]]:
    if isinstance(step, Marked):
        step, options = (
            step.transform,
            replace(step.options, compile=step.options.compile & options.compile),
        )
    if type(step) is ModuleWrapper:
        step = step.module
    members = None if options.per_sample is False else find_adapter(step).split(step)
    if not members:
        yield step, options, False
        return
    if not isinstance(step, torch.nn.Sequential):  # A library's composition is written for samples.
        options = replace(options, per_sample=True)
    for number, member in enumerate(members):
        own = replace(
            options,
            input=options.input if number == 0 else None,
            promise=options.promise if number == len(members) - 1 else Promise(),
        )
        for inner, (transform, inner_options, follows) in enumerate(take_apart(member, own)):
            yield transform, inner_options, follows if inner else number > 0
