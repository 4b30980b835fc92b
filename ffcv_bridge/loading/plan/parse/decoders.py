"""Chooses a field's decoder, which is its first step."""

import torch

from ffcv_bridge.beton.reading.files import parse_array, parse_as_pillow, parse_json
from ffcv_bridge.beton.reading.format import FieldType
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.beton.reading.values import choose_parser, holds_numbers
from ffcv_bridge.compiler.ir.roles import LISTS
from ffcv_bridge.loading.plan.entries import (
    Implied,
    ParseJson,
    ParseValue,
    WrappedTransform,
    is_operation,
    name_operation,
)
from ffcv_bridge.loading.plan.parse.specs import PipelineSpec
from ffcv_bridge.loading.steps import Decode, Member
from ffcv_bridge.utils.errors import PipelineError, describe_exception
from ffcv_bridge.utils.ffcv_classes import extends_ffcv


def choose_decoder(
    name: str, spec: PipelineSpec, items: list[object], stored: StoredField
) -> object:
    """Return the field's decoder, or None for our own. A listed one is removed from `items`."""
    decoder = items.pop(0) if items and _is_decoder_of(stored, items[0]) else spec.decoder
    if items and isinstance(items[0], Decode) and _only_copies(decoder):
        decoder = items.pop(0)
    if isinstance(decoder, Decode):
        return _check_decode(name, decoder, stored)
    if (parser := _choose_implied_parser(stored, decoder, items)) is not None:
        return parser
    if decoder is None and not _wants_our_decoder(stored, items):
        decoder = _make_default_decoder(name, stored)
    if not (decoder is None or is_operation(decoder)):
        raise PipelineError(
            f"Field {name!r}: its decoder must be an instance of an FFCV operation."
        )
    return decoder


def _is_decoder_of(stored: StoredField, item: object) -> bool:
    if (custom := stored.format.custom) is not None:
        return isinstance(item, custom.get_decoder_class())
    return extends_ffcv(type(item), str(stored.format.decoder_name))


def _make_default_decoder(name: str, stored: StoredField) -> object:
    if (custom := stored.format.custom) is None:
        return Implied(str(stored.format.decoder_name))
    default = custom.get_decoder_class()
    try:
        return default()
    except Exception as error:
        raise PipelineError(
            f"Field {name!r} has no default decoder ({describe_exception(error)}).",
            remedy=f"Start its list with a {default.__name__}.",
        ) from error


def _only_copies(decoder: object) -> bool:
    """Whether there is no decoder, or one that parses nothing."""
    return decoder is None or name_operation(decoder) == "BytesDecoder"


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
    custom = stored.format.custom
    found = stored.written_as.name if custom is None else type(custom).__name__
    raise PipelineError(
        f"Field {name!r}: {decoder} cannot read this {found}.",
        remedy="Leave it out, and convert in a later step.",
    )


def _choose_implied_parser(stored: StoredField, decoder: object, items: list[object]) -> object:
    """Return the parser that a transform or a member implies. FFCV's operations get bytes.

    So does everything after a `BytesDecoder`, except a member that directly follows it.
    """
    if not (items and _has_values(stored)):
        return None
    is_foreign = isinstance(items[0], WrappedTransform) or not is_operation(items[0])
    items = items if decoder is None else items[: _only_copies(decoder)]
    roles = {item.role for item in items if isinstance(item, Member)}
    if "target" in roles:
        return ParseValue()
    if not (stored.holds_bytes and (roles or (is_foreign and decoder is None))):
        return None
    if choose_parser(stored) in (parse_array, parse_as_pillow):
        return Decode()
    return ParseJson() if stored.written_as is FieldType.JSONField or roles & LISTS else None


def _wants_our_decoder(stored: StoredField, items: list[object]) -> bool:
    """Our decoder matches Pillow, but a list that works in FFCV must keep FFCV's pixels."""
    if not stored.holds_images:
        return False
    has_tensors = False
    for item in items:
        is_module = isinstance(item, torch.nn.Module) or extends_ffcv(type(item), "ModuleWrapper")
        works_in_ffcv = has_tensors if is_module else is_operation(item)
        if not works_in_ffcv or isinstance(item, WrappedTransform):
            return True
        has_tensors = has_tensors or extends_ffcv(type(item), "ToTensor")
    return stored.sizes_differ
