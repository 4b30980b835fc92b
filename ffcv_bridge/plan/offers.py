"""The forms in which a sample is offered to a foreign transform, best first."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.samples import (
    KINDS,
    NATURAL_LAYOUT,
    PLAIN_MODES,
    Conversion,
    Kind,
    to_torch_dtype,
)
from ffcv_bridge.plan.forms import CPU, Form, Home
from ffcv_bridge.plan.read import Node


@dataclass(frozen=True)
class Offer:
    conversion: Conversion
    form: Form  # Of the converted sample.
    is_as_is: bool = False


def list_offers(node: Node, form: Form) -> list[Offer]:
    transform, adapter = node.transform, find_adapter(node.transform)
    if form.kind is None:
        return [Offer(Conversion(), form, is_as_is=True)]
    as_is = Offer(Conversion(form.kind, tensor_class=form.tensor_class), form, is_as_is=True)
    known = adapter.list_kinds(transform)
    kinds = [node.options.input] if node.options.input else _rank_kinds(form, known)
    offers = [_convert(form, kind, adapter.wants_unit_range) for kind in kinds]
    if node.options.input or adapter.wants_unit_range:
        return [offer for offer in offers[:1] if offer is not None]

    offers = [offer for offer in offers if offer is not None]
    # Doing nothing to a tensor is what a conversion to one should do, if there is no other way.
    idle = [offer for offer in offers if adapter.ignores(transform, offer.form.kind)]
    offers = [offer for offer in offers if offer not in idle]
    offers += [offer for offer in idle if offer.form.kind == "tensor"]

    is_expected = known is None or (node.follows_member and form.kind in (*known, "pil"))
    if form.is_foreign and is_expected:
        return [as_is, *(offer for offer in offers if offer.form != form)]
    return [*offers, as_is] if form.is_rescaled else offers


def _rank_kinds(form: Form, known: tuple[Kind, ...] | None) -> list[Kind]:
    kinds = list(dict.fromkeys([*(known or ()), *KINDS]))
    if form.home.kind == "tensor" and "tensor" in (known or KINDS):
        kinds.sort(key=lambda kind: kind != "tensor")
    return kinds


def _convert(form: Form, kind: Kind, wants_unit_range: bool) -> Any:
    """Return the offer of `form` as `kind`, or None if it cannot be one."""
    rescale: Any = None
    if form.is_rescaled and not wants_unit_range:
        form, rescale = replace(form, dtype=torch.uint8), "to_levels"
    if kind == "pil" and not form.fits_pil:
        return None
    if kind == "pil":
        mode = form.pil_mode or PLAIN_MODES[form.channels]
        converted = replace(form.arrange(Home(layout="hwc")), kind="pil", pil_mode=mode)
        return Offer(Conversion(kind, form.layout, rescale), converted)
    try:
        device = form.device if kind == "tensor" else CPU
        converted = form.arrange(Home(kind, NATURAL_LAYOUT[kind], device))
    except TypeError:  # NumPy and torch each have types that the other has not.
        return None
    if wants_unit_range and form.is_uint8_image:
        converted, rescale = replace(converted, dtype=to_torch_dtype(np.float32)), "to_unit"
    return Offer(Conversion(kind, form.layout, rescale, form.tensor_class), converted)
