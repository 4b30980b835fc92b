"""Lists the input candidates for a foreign transform (PIL image, array, tensor), best first."""

from dataclasses import replace
from typing import Literal

import torch

from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.compiler.ir.samples import KINDS, NATURAL_LAYOUT, PLAIN_MODES, Kind, guess_layout
from ffcv_bridge.compiler.ir.spec import Array, OutputFormat, PilImage, SampleSpec, Tensor
from ffcv_bridge.loading.plan.actions import Candidate
from ffcv_bridge.loading.plan.entries import Entry


def list_candidates(entry: Entry, spec: SampleSpec) -> list[Candidate]:
    return [_mark(entry, candidate) for candidate in _list_unmarked(entry, spec)]


def _mark(entry: Entry, candidate: Candidate) -> Candidate:
    """Give a tensor the subclass that tells a library which of several fields is an image.

    A plain tensor that an earlier child returned stays plain, as settings may depend on its class.
    The exception is a Joint of several images, where torchvision would transform only the first.
    """
    is_from_sibling = candidate.is_as_is and entry.follows_sibling and entry.joint_images == 1
    if not entry.joint_images or candidate.spec.kind != "tensor" or is_from_sibling:
        return candidate
    cls = find_joint_adapter(entry.transform).find_image_class()
    spec = replace(candidate.spec, container=Tensor(candidate.spec.device, cls))
    return Candidate(replace(candidate.conversion, tensor_class=cls), spec)


def _list_unmarked(entry: Entry, spec: SampleSpec) -> list[Candidate]:
    transform = entry.transform
    adapter = find_adapter(entry.transform)
    if spec.kind is None:
        return [Candidate(Conversion(), spec, is_as_is=True)]
    known = adapter.list_kinds(transform)
    wanted = entry.options.input
    # We hold masks and grey images with a channel axis, which the user's code does not expect.
    flattens = (
        known is None and spec.output.axes == "hw" and len(spec.shape) == 3 and spec.channels == 1
    )

    def candidate(kind: Kind) -> Candidate | None:
        # An array that may not be an image reaches the user's code with its axes unchanged.
        is_hwc_for_sure = wanted == "tensor" and guess_layout(spec.shape, "chw") == "hwc"
        keeps_axes = known is None and spec.output.is_guessed
        keeps_axes = keeps_axes and not (is_hwc_for_sure and len(spec.shape) == 3)
        made = convert_spec(spec, kind, adapter.wants_unit_range, keeps_axes and not flattens)
        return _flatten(made) if made and flattens and kind in ("numpy", spec.output.kind) else made

    candidates = list(
        filter(None, map(candidate, [wanted] if wanted else _rank_kinds(spec, known)))
    )
    if wanted or adapter.wants_unit_range:
        return candidates
    if adapter.misreads(transform, spec.pil_mode):
        return [candidate for candidate in candidates if candidate.spec.kind != "pil"]

    # Drop input types that the transform ignores. Keep tensors last, as ToTensor may ignore one.
    ignored = [
        candidate for candidate in candidates if adapter.ignores(transform, candidate.spec.kind)
    ]
    candidates = [candidate for candidate in candidates if candidate not in ignored]
    candidates += [candidate for candidate in ignored if candidate.spec.kind == "tensor"]
    if known is None and spec.shape in ((), (1,)):  # A label, as a `target_transform` takes it.
        candidates.append(Candidate(Conversion(to_number=True), SampleSpec(output=spec.output)))

    as_is = Candidate(Conversion(spec.kind, tensor_class=spec.tensor_class), spec, is_as_is=True)
    is_marked = spec.tensor_class is not torch.Tensor  # A subclass such as Mask must be kept.
    is_expected = known is None or (
        (entry.follows_sibling or is_marked) and spec.kind in (*known, "pil")
    )
    if spec.maker == "transform" and flattens:
        return sorted(candidates, key=lambda candidate: candidate.spec.kind != spec.kind)
    if spec.maker == "transform" and is_expected:
        return [as_is, *candidates]
    return [*candidates, as_is] if spec.encoding == "rescaled" else candidates


def _flatten(candidate: Candidate) -> Candidate:
    spec = replace(candidate.spec, shape=candidate.spec.size, layout="hwc")
    return Candidate(replace(candidate.conversion, flattens=True), spec)


def _rank_kinds(spec: SampleSpec, known: tuple[Kind, ...] | None) -> list[Kind]:
    output = spec.output
    first: tuple[Kind, ...] = ()
    if known is not None:
        first = ("tensor",) if output.kind == "tensor" and "tensor" in known else ()
    elif output.is_guessed or output.torch_image:
        first = (output.kind,)
    return list(dict.fromkeys([*first, *(known or ()), *KINDS]))


def convert_spec(
    spec: SampleSpec, kind: Kind, wants_unit_range: bool, keeps_axes: bool
) -> Candidate | None:
    """Return the candidate that converts `spec` to `kind`, or None if that is impossible."""
    rescale: Literal["to_unit", "to_uint8"] | None = None
    channels = spec.channels if len(spec.shape) == 3 else None
    if spec.encoding == "rescaled" and not (wants_unit_range and kind == "tensor"):
        spec = replace(spec, dtype=torch.uint8)
        rescale = "to_uint8"
    if kind == "pil":
        if not spec.fits_pil:
            return None
        mode = spec.pil_mode or PLAIN_MODES[spec.channels]
        converted = replace(spec.arrange(OutputFormat(axes="hwc")), container=PilImage(mode))
        return Candidate(Conversion(kind, spec.layout, rescale, channels=channels), converted)
    container = Tensor(spec.device, spec.tensor_class) if kind == "tensor" else Array()
    try:
        converted = spec.arrange(
            OutputFormat(container, None if keeps_axes else NATURAL_LAYOUT[kind])
        )
    except TypeError:  # NumPy and torch each have dtypes that the other lacks.
        return None
    if kind == "tensor" and wants_unit_range and spec.is_uint8_image:
        converted = replace(converted, dtype=torch.float32)
        rescale = "to_unit"
    layout = None if keeps_axes else spec.layout
    return Candidate(
        Conversion(kind, layout, rescale, spec.tensor_class, channels=channels), converted
    )
