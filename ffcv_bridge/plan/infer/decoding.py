"""Inference for the first step of a field."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ffcv.fields import decoders
from ffcv.pipeline.graph import INITIAL_STATE

from ffcv_bridge.adapters import descriptions as d
from ffcv_bridge.adapters.formulas import HEIGHT, WIDTH, minimum, trunc
from ffcv_bridge.adapters.samples import guess_layout
from ffcv_bridge.adapters.shapes import place_in_middle
from ffcv_bridge.dataset.files import parse_image, parse_json
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.decode import Decode
from ffcv_bridge.errors import MixedSizesError, PipelineError
from ffcv_bridge.plan.forms import STORED_IMAGE, Form, Home
from ffcv_bridge.plan.infer.custom import declare_custom, prepare_custom
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.trials import DatasetTrials
from ffcv_bridge.plan.lower.programs.builder import ProgramBuilder
from ffcv_bridge.plan.read.nodes import Node, ParseJson
from ffcv_bridge.plan.steps import ReadImages, Ready, Step
from ffcv_bridge.tasks.decoders import ReadArrays, ReadFiles, ReadNumbers
from ffcv_bridge.tasks.program import StoredImages, VerifyFirst

_IMAGE_DECODERS = (
    decoders.SimpleRGBImageDecoder,
    decoders.CenterCropRGBImageDecoder,
    decoders.RandomResizedCropRGBImageDecoder,
)
_GIVEN = "the file"


def infer_decoder(draft: Draft, node: Node) -> Step:
    stored, decoder, trials = node.stored, node.transform, draft.context.trials
    assert stored is not None
    assert isinstance(trials, DatasetTrials)
    if decoder is None:
        shape = trials.read_images(stored)[0].shape
        form = replace(STORED_IMAGE, shape=shape)
        return draft.add(
            node, None, ReadImages(stored), form, lambda: trials.read_images(stored), _GIVEN
        )

    if (reader := find_file_reader(node)) is not None:
        return _infer_files(draft, node, reader, trials.read(reader))

    if type(decoder) in _IMAGE_DECODERS and stored.holds_images:
        (height, width), descriptions = _read_image_decoder(node, stored, trials)
        reading = ReadImages(stored, True, descriptions)
        # Not yet sure to be one batch: the metadata of a damaged sample may give another size.
        form = replace(STORED_IMAGE, shape=(height, width, 3), is_declared=True, jit_mode=True)

        def make_trial() -> Any:
            return trials.read(
                ProgramBuilder.start_reading(reading, node.site, node.salt).finish(form)
            )

        return draft.add(node, None, reading, form, make_trial, _GIVEN)

    action, form = _stand_in(decoder, stored) or _run_custom(draft, node, stored)
    return draft.add(
        node, None, action, form, lambda: trials.read(action.task, in_full=True), _GIVEN
    )


def find_file_reader(node: Node) -> ReadFiles | None:
    """Return the task of a decoder that finds damage only by parsing."""
    if node.stored is not None and isinstance(node.transform, Decode):
        return ReadFiles(node.stored, partial(parse_image, node.transform.mode))
    if node.stored is not None and isinstance(node.transform, ParseJson):
        return ReadFiles(node.stored, parse_json)
    return None


def _infer_files(draft: Draft, node: Node, reader: ReadFiles, trial: list[Any]) -> Step:
    form, parser = Form.observe(trial[0], None, Home()), "the json module"
    if isinstance(node.transform, Decode):
        home, parser = Home(layout="hwc", is_flat=form.shape[2] == 1), "Pillow"
        form = replace(form, layout="hwc", home=home)
    action = Ready(reader, "spread", f"it is read by {parser}, on the loader's threads")
    return draft.add(node, None, action, form, lambda: trial, _GIVEN)


def _read_image_decoder(
    node: Node, stored: StoredField, trials: DatasetTrials
) -> tuple[tuple[int, int], tuple[d.Description, ...]]:
    """FFCV's image decoders ignore errors, so we decode for them, to the very same pixels."""
    decoder = node.transform
    if type(decoder) is decoders.SimpleRGBImageDecoder:
        return _find_only_size(node, stored, trials), ()
    try:
        height, width = map(int, decoder.output_size[:2])
        window: d.Description
        if type(decoder) is decoders.CenterCropRGBImageDecoder:
            side = trunc(float(decoder.ratio) * minimum(HEIGHT, WIDTH))
            window, is_sound = d.Crop(place_in_middle(side, side)), 0 < decoder.ratio <= 1
        else:
            (low, high), (narrow, wide) = (
                sorted(map(float, each)) for each in (decoder.scale, decoder.ratio)
            )
            window = d.RandomWindow((low, high), (narrow, wide))
            is_sound = low >= 0 and narrow > 0 and max(high, wide) < 1e6
    except (TypeError, ValueError):
        is_sound = False
    if not (is_sound and min(height, width) > 0):
        raise PipelineError(
            f"{node.site} has impossible settings. output_size is (height, width); scale and ratio "
            "are positive (least, most) pairs, and a centre crop's ratio is a number from 0 to 1."
        )
    return (height, width), (window, d.Resize(height, width, d.Resampling("area", "ffcv")))


def _find_only_size(node: Node, stored: StoredField, trials: DatasetTrials) -> tuple[int, int]:
    heights, widths = stored.metadata["height"], stored.metadata["width"]
    if not stored.sizes_differ:
        return int(heights[0]), int(widths[0])
    height, width = (int(each[trials.indices[0]]) for each in (heights, widths))
    for index in np.flatnonzero((heights != height) | (widths != width)):
        if not trials.find_damage(stored, np.array([index])):
            raise MixedSizesError(
                f"{node.site} needs images of one size, but there are some of {height} x {width} "
                f"and some of {heights[index]} x {widths[index]} pixels. Leave the decoder out "
                "and resize in a later step, or use one of FFCV's crop decoders."
            )
    return height, width


def _stand_in(decoder: Any, stored: StoredField) -> tuple[Ready, Form] | None:
    """Return the action and form for one of FFCV's other decoders, if that is what this is."""
    if type(decoder) in (decoders.IntDecoder, decoders.FloatDecoder):
        if stored.metadata.dtype.kind not in "iuf" or stored.metadata.ndim != 1:
            return None
        return Ready(ReadNumbers(stored, decoder.dtype)), _describe((1,), decoder.dtype)
    if stored.extents is None or type(decoder) is not stored.handler.get_decoder_class():
        return None
    if type(decoder) is decoders.BytesDecoder:
        form = _describe((int(stored.extents.sizes.max()),), np.dtype(np.uint8))
    else:
        form = _describe(tuple(map(int, stored.handler.shape)), stored.handler.dtype)
    return Ready(ReadArrays(stored, form.shape, form.dtype), "spread"), form


def _describe(shape: tuple[int, ...], dtype: Any) -> Form:
    is_bands = len(shape) == 3 and 2 * shape[0] <= min(shape[1:])
    layout = guess_layout(shape, "chw" if is_bands else "hwc")
    home = Home(layout=layout, is_guessed=True, is_flat=len(shape) == 2)
    return Form("numpy", layout, shape, dtype, home, is_batch=True, is_declared=True, jit_mode=True)


def _run_custom(draft: Draft, node: Node, stored: StoredField) -> tuple[Ready, Form]:
    state, query = declare_custom(draft.context, node, INITIAL_STATE)
    task = prepare_custom(draft.context, node, INITIAL_STATE, query, compiles=True)
    form = replace(
        _describe(tuple(map(int, state.shape)), np.dtype(state.dtype)), jit_mode=state.jit_mode
    )
    if stored.holds_images and form.shape[2:] == (3,):
        form = replace(form, layout="hwc", home=STORED_IMAGE.home)
    task = replace(task, decodes=stored)
    return Ready(VerifyFirst(StoredImages(stored), task) if stored.holds_images else task), form
