"""Inference for a first transform, which gets parsed values but may be written for bytes."""

import contextlib
from dataclasses import replace

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry, Implied, ParseJson
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.infer.decoding import infer_decoder
from ffcv_bridge.loading.plan.infer.foreign import infer_foreign
from ffcv_bridge.loading.steps import Decode
from ffcv_bridge.utils.errors import PipelineError


def follows_implied_parser(source: Step) -> bool:
    return source.entry.is_implied and isinstance(source.entry.transform, Decode | ParseJson)


def infer_after_parser(context: Context, entry: Entry, source: Step) -> Step:
    """A function that takes no decoded form of a file gets its bytes, as it must be a decoder.

    JSON has no such fallback: `value[0]` fails on a dict by mistake, but would work on its bytes.
    """
    try:
        return infer_foreign(context, entry, source)
    except PipelineError as error:
        if find_adapter(entry.transform).list_kinds(entry.transform) is not None:
            raise
        if isinstance(source.entry.transform, Decode):
            raw = infer_decoder(context, replace(source.entry, transform=Implied("BytesDecoder")))
            with contextlib.suppress(PipelineError):
                return infer_foreign(context, entry, raw)
        remedy = f"{error.remedy} If it needs the stored bytes, start the list with BytesDecoder()."
        raise PipelineError(error.problem, remedy=remedy) from error.__cause__
