"""Builds the descriptions of colour effects that several libraries' readers share."""

from typing import Literal

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import Value
from ffcv_bridge.compiler.ir.spec import InputSpec

Quality = Literal["brightness", "contrast", "saturation", "sharpness", "hue"]

# The names of Pillow's `ImageEnhance` classes, which the policies use for their ops.
ENHANCERS: dict[str, Quality] = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}


def adjust(quality: Quality, amount: Value, arithmetic: d.Arithmetic) -> d.Description:
    if quality == "brightness":
        return d.Scale(amount)
    if quality == "hue":
        return d.TurnHue(amount, arithmetic)
    return d.Enhance(quality, amount, arithmetic)


def shuffle_channels(given: InputSpec) -> d.Reading:
    """Put the channels in a random order: each is drawn from those that are left."""
    if given.channels == 1:
        return ()
    first = e.integer(0, 2)
    among_rest = e.integer(0, 1)
    second = e.where(among_rest < first, among_rest, among_rest + 1)
    return (d.PickChannels(first, second, 3 - first - second),)


def compress_as_jpeg(quality: Value, given: InputSpec, is_bgr: bool = False) -> d.Reading:
    """A JPEG round trip. With `is_bgr`, the encoder takes the first channel for blue."""
    compression = d.CompressAsJpeg(quality)
    if given.channels == 1:  # As RGB it has the same luma and no chroma, so nothing is rounded.
        return d.Grey(3, "opencv"), compression, d.Grey(1, "opencv")
    swap = d.PickChannels(2, 1, 0)
    return (swap, compression, swap) if is_bgr else (compression,)
