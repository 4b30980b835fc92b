"""Inference for the step after a `JSONField`'s decoder, which gets either bytes or parsed JSON."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ffcv.fields import JSONField
from ffcv.fields.decoders import BytesDecoder

from ffcv_bridge.errors import PipelineError
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.entries import Entry, ParseJson
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.plan.infer.decoding import infer_decoder

_ADVICE = (
    "gets the raw bytes of a JSONField. Start the list with Decode() to get the parsed JSON, or "
    "with BytesDecoder() if you want the bytes"
)

Infer = Callable[[Context, Entry, Step], Step]


def follows_implied_json_decoder(source: Step) -> bool:
    stored = source.entry.stored
    return source.entry.is_implied and stored is not None and stored.written_as is JSONField


def infer_after_json(context: Context, entry: Entry, source: Step, infer: Infer) -> Step:
    """Call `infer`, and tell the user if their own code gets bytes that they did not ask for."""
    decoder = source.entry.transform
    if isinstance(decoder, BytesDecoder):
        return _infer_on_bytes(context, entry, source, infer)
    try:
        return infer(context, entry, source)
    except PipelineError:
        if isinstance(decoder, ParseJson) and decoder.is_optional:
            raw = infer_decoder(context, replace(source.entry, transform=BytesDecoder()))
            with contextlib.suppress(PipelineError):
                return _infer_on_bytes(context, entry, raw, infer)
        raise


def _infer_on_bytes(context: Context, entry: Entry, source: Step, infer: Infer) -> Step:
    if entry.is_operation:
        return infer(context, entry, source)
    try:
        step = infer(context, entry, source)
    except PipelineError as error:
        raise PipelineError(error.problem, remedy=f"It {_ADVICE}.") from error.__cause__
    context.warn_once(entry, f"it {_ADVICE}")
    return step
