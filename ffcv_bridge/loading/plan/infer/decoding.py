"""Inference for the first step of a field, which reads it from the file."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.generators import Generators
from ffcv_bridge.adapters.shapes import place_in_middle
from ffcv_bridge.beton.reading.files import parse_as_pillow, parse_image, parse_json
from ffcv_bridge.beton.reading.headers import HeaderReader
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.beton.reading.values import Parser, choose_parser, holds_numbers
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, minimum, trunc
from ffcv_bridge.compiler.ir.samples import Layout, find_kind, guess_layout
from ffcv_bridge.compiler.ir.spec import STORED_IMAGE, Array, OutputFormat, SampleSpec, Tensor
from ffcv_bridge.compiler.kernels.png.images import PngDecoder
from ffcv_bridge.loading.plan.actions import ReadImages
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry, ParseJson, ParseValue, name_operation
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.parse.decoders import may_hold_image_files
from ffcv_bridge.loading.plan.probing import SAMPLES, DatasetProber
from ffcv_bridge.loading.runtime.tasks.arrange import TakeInput
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.loading.runtime.tasks.decoders import (
    ReadArrays,
    ReadFiles,
    ReadNumbers,
    ReadPlainNumbers,
)
from ffcv_bridge.loading.runtime.tasks.program import StoredImages, VerifyFirst, make_image_reader
from ffcv_bridge.loading.steps import Decode
from ffcv_bridge.utils.errors import MixedSizesError, PipelineError

_IMAGE_DECODERS = (
    "SimpleRGBImageDecoder",
    "CenterCropRGBImageDecoder",
    "RandomResizedCropRGBImageDecoder",
)
_NUMBER_TYPES = {"IntDecoder": np.dtype(np.int64), "FloatDecoder": np.dtype(np.float64)}
_GIVEN = "the file"
_RGB_JPEG_CHANNELS = {None: (3,), "RGB": (1, 3)}  # By the mode of a `Decode`.


def infer_decoder(context: Context, entry: Entry) -> Step:
    stored = entry.stored
    decoder = entry.transform
    prober = context.prober
    if isinstance(decoder, TakeInput):
        return make_step(entry, (), decoder, decoder.spec, partial(_make_noise, decoder.spec))
    assert stored is not None
    assert isinstance(prober, DatasetProber)
    if (reader := find_file_reader(entry)) is not None:
        return _infer_files(entry, reader, prober.read(reader))
    action: Task | ReadImages
    if isinstance(decoder, Decode | ParseValue) and holds_numbers(stored):
        action = ReadPlainNumbers(stored)
        spec = observe_value(0)
        make_probe = partial(prober.read, action)
    elif decoder is None:
        images = prober.read(make_image_reader(stored, f"Field {stored.name!r}"))
        spec = replace(STORED_IMAGE, shape=images[0].shape)
        return make_step(entry, (), ReadImages(stored), spec, lambda: images, _GIVEN)
    elif name_operation(decoder) in _IMAGE_DECODERS and stored.holds_images:
        (height, width), reading = _read_image_decoder(entry, stored, prober)
        action = ReadImages(stored, reading, uses_fast_dct=True)
        # `is_batch` stays False, as a damaged sample's metadata may give another size.
        spec = replace(
            STORED_IMAGE, shape=(height, width, 3), maker="jit_operation", is_declared=True
        )
        make_probe = partial(_read_with_ffcv_pixels, prober, entry, action)
    else:
        action, spec = _replace_decoder(decoder, stored) or _run_custom(context, entry, stored)
        make_probe = partial(prober.read, action, full_batch=True)
    return make_step(entry, (), action, spec, make_probe, _GIVEN)


def _read_with_ffcv_pixels(prober: DatasetProber, entry: Entry, action: ReadImages) -> object:
    return prober.read(make_image_reader(action.stored, entry.site, action.reading, True))


def _make_noise(spec: SampleSpec) -> np.ndarray | torch.Tensor:
    """Return noise as probe samples, since a stock FFCV loader gives no data before it starts."""
    noise = np.random.default_rng(0).random((SAMPLES, *spec.shape))
    noise *= 256 if spec.is_uint8_image else 1
    if spec.kind == "tensor":
        return torch.from_numpy(noise).to(spec.device, spec.dtype)
    return noise.astype(spec.dtype)


def find_file_reader(entry: Entry) -> ReadFiles | None:
    """Return the task of a decoder that parses files, and so detects damage only by running."""
    stored = entry.stored
    decoder = entry.transform
    if stored is None:
        return None
    if (parse := find_value_parser(stored, decoder)) is not None:
        return ReadFiles(stored, parse)
    if isinstance(decoder, Decode) and stored.holds_bytes:
        mode = decoder.mode
        channels = _RGB_JPEG_CHANNELS.get(decoder.mode, ())
        return ReadFiles(stored, partial(parse_image, mode), channels, pngs=PngDecoder(mode))
    return None


def find_value_parser(stored: StoredField, decoder: object) -> Parser | None:
    """Return the parser of a decoder that gives Python values. `Decode` gives images as arrays."""
    if isinstance(decoder, ParseJson):
        return parse_json
    is_decode = isinstance(decoder, Decode) and not may_hold_image_files(stored)
    return choose_parser(stored) if is_decode or isinstance(decoder, ParseValue) else None


def _infer_files(entry: Entry, reader: ReadFiles, probe: list[object]) -> Step:
    spec = observe_value(probe[0])
    parser = {None: "the json module", "pil": "Pillow"}.get(spec.kind, "NumPy")
    if find_value_parser(reader.field, entry.transform) is None:
        output = OutputFormat(axes="hw" if spec.shape[2] == 1 else "hwc")
        parser = "our PNG and JPEG decoders or else Pillow"
        spec = replace(spec, layout="hwc", output=output, maker="loader")
    reason = f"it is read by {parser}, on the loader's threads"
    return make_step(entry, (), reader, spec, lambda: probe, _GIVEN, reason)


def _read_image_decoder(
    entry: Entry, stored: StoredField, prober: DatasetProber
) -> tuple[tuple[int, int], tuple[d.Description, ...]]:
    """Return the size and reading that replace FFCV's decoder, which ignores errors, exactly."""
    decoder = entry.transform
    if name_operation(decoder) == "SimpleRGBImageDecoder":
        return _find_only_size(entry, stored, prober), ()
    try:
        height, width = map(int, decoder.output_size[:2])
        window: d.Description
        if name_operation(decoder) == "CenterCropRGBImageDecoder":
            side = trunc(float(decoder.ratio) * minimum(HEIGHT, WIDTH))
            window = d.Crop(place_in_middle(side, side))
            is_valid = 0 < decoder.ratio <= 1
        else:
            (low, high), (narrow, wide) = (
                sorted(map(float, bounds)) for bounds in (decoder.scale, decoder.ratio)
            )
            window = d.RandomWindow((low, high), (narrow, wide))
            is_valid = low >= 0 and narrow > 0 and max(high, wide) < 1e6
    except (TypeError, ValueError):
        is_valid = False
    if not (is_valid and min(height, width) > 0):
        raise PipelineError(
            f"{entry.site} has impossible settings.",
            remedy="output_size is (height, width); scale and ratio are positive (min, max) pairs, "
            "and a centre crop's ratio is from 0 to 1.",
        )
    return (height, width), (window, d.Resize(height, width, d.Resampling("area", "ffcv")))


def _find_only_size(entry: Entry, stored: StoredField, prober: DatasetProber) -> tuple[int, int]:
    heights = stored.metadata["height"]
    widths = stored.metadata["width"]
    if not stored.sizes_differ:
        return int(heights[0]), int(widths[0])
    height, width = (int(sides[prober.indices[0]]) for sides in (heights, widths))
    for index in np.flatnonzero((heights != height) | (widths != width)):
        if not prober.find_damage(stored, np.array([index])):
            raise MixedSizesError(
                f"{entry.site} needs images of one size, but there are some of {height} x {width} "
                f"and some of {heights[index]} x {widths[index]} pixels.",
                remedy="Leave the decoder out and resize in a later step, or use one of FFCV's "
                "crop decoders.",
            )
    return height, width


def _replace_decoder(decoder: object, stored: StoredField) -> tuple[Task, SampleSpec] | None:
    """Return the task and sample spec that replace one of FFCV's non-image decoders, or None."""
    if (name := name_operation(decoder)) in _NUMBER_TYPES:
        if stored.metadata.dtype.kind not in "iuf" or stored.metadata.ndim != 1:
            return None
        dtype = getattr(decoder, "dtype", _NUMBER_TYPES[name])
        return ReadNumbers(stored, dtype), _describe((1,), dtype)
    if stored.extents is None or name != stored.format.decoder_name:
        return None
    if name == "BytesDecoder":
        spec = _describe((int(stored.extents.sizes.max()),), np.dtype(np.uint8))
    else:
        spec = _describe(tuple(map(int, stored.format.shape)), stored.format.dtype)
    return ReadArrays(stored, spec.shape, spec.dtype), spec


def _describe(shape: tuple[int, ...], dtype: np.dtype) -> SampleSpec:
    spec = SampleSpec(Array(), guess_stored_layout(shape), shape, dtype, maker="jit_operation")
    output = OutputFormat(axes=spec.axes, is_guessed=True)
    return replace(spec, output=output, is_batch=True, is_declared=True)


def _run_custom(context: Context, entry: Entry, stored: StoredField) -> tuple[Task, SampleSpec]:
    from ffcv_bridge.ffcv_compat.custom import prepare_decoder

    task, state = prepare_decoder(context, entry)
    spec = _describe(tuple(map(int, state.shape)), np.dtype(state.dtype))
    if not state.jit_mode:
        spec = replace(spec, maker="python_operation")
    if stored.holds_images and spec.shape[2:] == (3,):
        spec = replace(spec, layout="hwc", output=STORED_IMAGE.output)
    return (VerifyFirst(StoredImages(stored), task) if stored.holds_images else task), spec


def guess_stored_layout(shape: tuple[int, ...]) -> Layout | None:
    is_bands = len(shape) == 3 and 2 * shape[0] <= min(shape[1:])
    return guess_layout(shape, "chw" if is_bands else "hwc")


def observe_value(value: Any) -> SampleSpec:
    """Return a sample spec whose output format leaves the value's type and axes as they are."""
    kind = find_kind(value)
    likely = guess_stored_layout(value.shape) if kind == "numpy" else "chw"
    spec = SampleSpec.observe(value, likely, OutputFormat())
    axes = spec.axes
    if kind == "pil" and spec.channels == 1:
        axes = "hw"
    elif kind == "tensor" and axes == "chw":
        axes = "contiguous"
    container = Tensor(spec.device) if kind == "tensor" else Array()
    output = OutputFormat(
        container, axes, is_foreign=kind == "tensor", is_guessed=kind != "pil", collation="objects"
    )
    return replace(spec, output=output, maker="transform")


def find_header_reader(step: Step) -> HeaderReader | None:
    """Return what reads the `format` and `info` that the step's image would have in a Dataset.

    Only libraries' operations on PIL images may lie in between. The user's code may have acted on
    the header, and an image that it has turned upright must not get its EXIF orientation back.
    """
    keeps_format = True
    while step.inputs:
        if step.rows:
            are_libraries = (Generators(row.entry.transform).is_library_code for row in step.rows)
            if step.spec.kind != "pil" or not all(are_libraries):
                return None
            keeps_format = False
        elif step.source.spec.kind is None:
            return None
        step = step.source
    reader = step.action
    if not isinstance(reader, ReadFiles) or choose_parser(reader.field) is not parse_as_pillow:
        return None
    return HeaderReader(reader.field, getattr(step.entry.transform, "mode", None), keeps_format)
