"""Chooses a field's decoder, which is its first step."""

from typing import Any

import torch
from ffcv.fields import JSONField, decoders
from ffcv.pipeline.operation import Operation
from ffcv.transforms import ModuleWrapper, ToTensor

from ffcv_bridge.beton.reading.files import parse_array, parse_as_pillow, parse_json
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.beton.reading.values import choose_parser, holds_numbers
from ffcv_bridge.compiler.ir.roles import LISTS
from ffcv_bridge.loading.plan.entries import ParseJson, ParseValue, WrappedTransform
from ffcv_bridge.loading.steps import Decode, Member
from ffcv_bridge.utils.errors import PipelineError, describe_exception

_ONLY_COPY = (type(None), decoders.BytesDecoder)  # No decoder, or one that parses nothing.


def choose_decoder(name: str, spec: Any, items: list[Any], stored: StoredField) -> Any:
    """Return the field's decoder, or None for our own. A listed one is removed from `items`."""
    default = stored.handler.get_decoder_class()
    decoder = items.pop(0) if items and isinstance(items[0], default) else spec.decoder
    if items and isinstance(items[0], Decode) and type(decoder) in _ONLY_COPY:
        decoder = items.pop(0)
    if isinstance(decoder, Decode):
        return _check_decode(name, decoder, stored)
    if (parser := _choose_implied_parser(stored, decoder, items)) is not None:
        return parser
    if decoder is None and not _wants_our_decoder(stored, items):
        try:
            decoder = default()
        except Exception as error:
            raise PipelineError(
                f"Field {name!r} has no default decoder ({describe_exception(error)}).",
                remedy=f"Start its list with a {default.__name__}.",
            ) from error
    if not (decoder is None or isinstance(decoder, Operation)):
        raise PipelineError(
            f"Field {name!r}: its decoder must be an instance of an FFCV operation."
        )
    return decoder


def may_hold_image_files(stored: StoredField) -> bool:
    return stored.holds_bytes and choose_parser(stored) not in (parse_json, parse_array)


def _has_values(stored: StoredField) -> bool:
    return holds_numbers(stored) or choose_parser(stored) is not None


def _check_decode(name: str, decoder: Decode, stored: StoredField) -> Decode | None:
    if stored.holds_images and decoder.mode in (None, "RGB"):
        return None
    if may_hold_image_files(stored) or (decoder.mode is None and _has_values(stored)):
        return decoder
    if _has_values(stored):
        raise PipelineError(
            f"Field {name!r}: {decoder} converts images, and this field holds none.",
            remedy="Use Decode() without a mode.",
        )
    raise PipelineError(
        f"Field {name!r}: {decoder} cannot read this {type(stored.handler).__name__}.",
        remedy="Leave it out, and convert in a later step.",
    )


def _choose_implied_parser(stored: StoredField, decoder: Any, items: list[Any]) -> Any:
    """Return the parser that a transform or a member implies. FFCV's operations get bytes.

    So does everything after a `BytesDecoder`, except a member that directly follows it.
    """
    if not (items and _has_values(stored)):
        return None
    is_foreign = isinstance(items[0], WrappedTransform) or not isinstance(items[0], Operation)
    items = items if decoder is None else items[: type(decoder) in _ONLY_COPY]
    roles = {item.role for item in items if isinstance(item, Member)}
    if "target" in roles:
        return ParseValue()
    if not (stored.holds_bytes and (roles or (is_foreign and decoder is None))):
        return None
    if choose_parser(stored) in (parse_array, parse_as_pillow):
        return Decode()
    return ParseJson() if stored.written_as is JSONField or roles & LISTS else None


def _wants_our_decoder(stored: StoredField, items: list[Any]) -> bool:
    """Our decoder matches Pillow, but a list that works in FFCV must keep FFCV's pixels."""
    if not stored.holds_images:
        return False
    has_tensors = False
    for item in items:
        is_module = isinstance(item, torch.nn.Module | ModuleWrapper)
        works_in_ffcv = has_tensors if is_module else isinstance(item, Operation)
        if not works_in_ffcv or isinstance(item, WrappedTransform):
            return True
        has_tensors = has_tensors or isinstance(item, ToTensor)
    return stored.sizes_differ
