"""The forms in which a sample is offered to a foreign transform, best first."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.adapters.samples import (
    KINDS,
    NATURAL_LAYOUT,
    PLAIN_MODES,
    Conversion,
    Kind,
    guess_layout,
)
from ffcv_bridge.plan.forms import CPU, Form, Home
from ffcv_bridge.plan.read.nodes import Node


@dataclass(frozen=True)
class Offer:
    conversion: Conversion
    form: Form  # Of the converted sample.
    is_as_is: bool = False  # Just what the foreign transform before returned.

    def describe(self) -> str:
        return "a number" if self.conversion.to_number else str(self.form)


def list_offers(node: Node, form: Form) -> list[Offer]:
    return [_mark(node, offer) for offer in _list_unmarked(node, form)]


def _mark(node: Node, offer: Offer) -> Offer:
    """Give a tensor the class that tells a library which of several fields is an image.

    A plain tensor that an earlier member made stays plain, as settings may go by its class. Of
    several images it cannot, as torchvision would then transform only the first.
    """
    is_members_own = offer.is_as_is and node.follows_member and node.joint_images == 1
    if not node.joint_images or offer.form.kind != "tensor" or is_members_own:
        return offer
    cls = find_joint_adapter(node.transform).find_image_class()
    return Offer(replace(offer.conversion, tensor_class=cls), replace(offer.form, tensor_class=cls))


def _list_unmarked(node: Node, form: Form) -> list[Offer]:
    transform, adapter = node.transform, find_adapter(node.transform)
    if form.kind is None:
        return [Offer(Conversion(), form, is_as_is=True)]
    known, wanted = adapter.list_kinds(transform), node.options.input
    # We hold a mask or a grey file with a channel axis, which the user's code does not expect.
    flattens = known is None and form.home.is_flat and (len(form.shape), form.channels) == (3, 1)

    def offer(kind: Kind) -> Offer | None:
        # An array that need not be an image reaches the user's code with its axes as they are.
        is_hwc_for_sure = wanted == "tensor" and guess_layout(form.shape, "chw") == "hwc"
        keeps_axes = known is None and form.home.is_guessed
        keeps_axes = keeps_axes and not (is_hwc_for_sure and len(form.shape) == 3)
        made = convert_form(form, kind, adapter.wants_unit_range, keeps_axes and not flattens)
        return _flatten(made) if made and flattens and kind in ("numpy", form.home.kind) else made

    offers = list(filter(None, map(offer, [wanted] if wanted else _rank_kinds(form, known))))
    if wanted or adapter.wants_unit_range:
        return offers
    if adapter.misreads(transform, form.pil_mode):
        return [each for each in offers if each.form.kind != "pil"]

    # Doing nothing to a tensor is what a conversion to one should do, if there is no other way.
    idle = [each for each in offers if adapter.ignores(transform, each.form.kind)]
    offers = [each for each in offers if each not in idle]
    offers += [each for each in idle if each.form.kind == "tensor"]
    if known is None and form.shape in ((), (1,)):  # A label, as a `target_transform` takes it.
        offers.append(Offer(Conversion(to_number=True), Form(None, None, (), None, form.home)))

    as_is = Offer(Conversion(form.kind, tensor_class=form.tensor_class), form, is_as_is=True)
    is_marked = form.tensor_class is not torch.Tensor  # As a mask, say, which must not be lost.
    is_expected = known is None or (
        (node.follows_member or is_marked) and form.kind in (*known, "pil")
    )
    if form.is_foreign and flattens:
        return sorted(offers, key=lambda each: each.form.kind != form.kind)
    if form.is_foreign and is_expected:
        return [as_is, *offers]
    return [*offers, as_is] if form.is_rescaled else offers


def _flatten(offer: Offer) -> Offer:
    form = replace(offer.form, shape=offer.form.size, layout="hwc")
    return Offer(replace(offer.conversion, flattens=True), form)


def _rank_kinds(form: Form, known: tuple[Kind, ...] | None) -> list[Kind]:
    home = form.home
    first: tuple[Kind, ...] = ()
    if known is not None:
        first = ("tensor",) if home.kind == "tensor" and "tensor" in known else ()
    elif home.is_guessed or home.is_torch_image:
        first = (home.kind,)
    return list(dict.fromkeys([*first, *(known or ()), *KINDS]))


def convert_form(form: Form, kind: Kind, wants_unit_range: bool, keeps_axes: bool) -> Offer | None:
    """Return the offer of `form` as `kind`, or None if it cannot be one."""
    rescale: Any = None
    channels = form.channels if len(form.shape) == 3 else None
    if form.is_rescaled and not (wants_unit_range and kind == "tensor"):
        form, rescale = replace(form, dtype=torch.uint8), "to_levels"
    if kind == "pil":
        if not form.fits_pil:
            return None
        mode = form.pil_mode or PLAIN_MODES[form.channels]
        converted = replace(form.arrange(Home(layout="hwc")), kind="pil", pil_mode=mode)
        return Offer(Conversion(kind, form.layout, rescale, channels=channels), converted)
    try:
        device = form.device if kind == "tensor" else CPU
        converted = form.arrange(Home(kind, None if keeps_axes else NATURAL_LAYOUT[kind], device))
    except TypeError:  # NumPy and torch each have types that the other has not.
        return None
    if kind == "tensor":
        converted = replace(converted, tensor_class=form.tensor_class)
        if wants_unit_range and form.is_uint8_image:
            converted, rescale = replace(converted, dtype=torch.float32), "to_unit"
    layout = None if keeps_axes else form.layout
    return Offer(Conversion(kind, layout, rescale, form.tensor_class, channels=channels), converted)
