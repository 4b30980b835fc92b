"""The instructions for each description that works on a rendered view."""

from functools import cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.calling.fixed_quantile import NORMAL_SHADES
from ffcv_bridge.codegen.image_state import View
from ffcv_bridge.codegen.terms import flatten, list_values, set_values
from ffcv_bridge.hashing import hash_name
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.expressions import Value
from ffcv_bridge.kernels.colour import blend, blur, hue, paint, tones
from ffcv_bridge.kernels.geometry import crops, warp
from ffcv_bridge.kernels.vm.jit import Instruction
from ffcv_bridge.kernels.vm.lanes import PIXEL_LANES
from ffcv_bridge.kernels.vm.viewport import Edge

_ENHANCERS = {
    "contrast": blend.adjust_contrast,
    "saturation": blend.adjust_saturation,
    "sharpness": blend.adjust_sharpness,
}


def lower_effect(description: d.Description, view: View, salt: int) -> list[Instruction]:
    element, is_grey = view.element, view.channels == 1

    def given(instruction: Instruction, *values: Value) -> list[Instruction]:
        return [set_values(salt, *values), instruction]

    def follow(arithmetic: d.Arithmetic) -> dict[str, Any]:
        return {"arithmetic": blend.Arithmetic[arithmetic.upper()], "element": element}

    match description:
        case d.Warp(height, width, matrix):
            values = set_values(salt, height, width, *matrix)
            return [values, crops.scale(), _lower_warp(description, view)]
        case d.GaussianBlur(sigma, height, width):
            return given(blur.blur_gaussian(element=element), sigma, height, width)
        case d.BoxBlur(sigma):
            return given(blur.blur_with_boxes(), sigma)
        case d.Paint():
            dtype = torch.uint8 if element == np.uint8 else torch.float32
            return lower_paint(description, view, salt, dtype)
        case d.LookUpTable(mean, deviation) if mean is not None:
            return [tones.normalize(means=view.spread(mean), deviations=view.spread(deviation))]
        case _ if view.channels not in (1, 3):
            raise Declined(f"its input has {view.channels} channels")
        case d.Scale(gain, offset, is_relative, below):
            scaling = tones.scale_values(is_relative=is_relative, element=element)
            return given(scaling, gain, offset, below)
        case d.Solarize(threshold):
            return given(tones.solarize(element=element), threshold)
        case d.Posterize(bits):
            return given(tones.posterize(element=element), bits)
        case d.AutoContrast():
            return [tones.autocontrast(element=element)]
        case d.Equalize():
            return [tones.equalize(element=element)]
        case d.Enhance("saturation") | d.TurnHue() | d.Grey(None | 1) if is_grey:
            return []
        case d.Enhance(quality, factor, arithmetic):
            return given(_ENHANCERS[quality](**follow(arithmetic)), factor)
        case d.Grey(channels, arithmetic):
            return [blend.make_grey(channels=channels or view.channels, **follow(arithmetic))]
        case d.TurnHue(turns, "pillow"):
            return given(hue.turn_hue_as_pillow(), turns)
        case d.TurnHue(turns):
            return given(hue.turn_hue_as_torch(element=element), turns)
        case d.ShiftHsv(turn, saturation, value) if not is_grey:
            return given(hue.shift_hsv_as_opencv(), turn, saturation, value)
    raise Declined("there is no kernel for it on grey images")


def _lower_warp(description: d.Warp, view: View) -> Instruction:
    border = description.border
    outside: dict[str, Any] = {
        "edge": Edge[border.mode.upper()],
        "fill": view.make_pixel(border.fill),
    }
    if description.filter == "nearest":
        rounding = warp.Rounding[description.rounding.upper()]
        fuses = rounding == warp.Rounding.TORCH and _torch_fuses_products()
        return warp.warp_nearest(rounding=rounding, fuses=fuses, **outside)
    if view.channels > PIXEL_LANES:
        raise Declined(f"its input has {view.channels} channels")
    kernel = warp.warp_bilinear if description.filter == "bilinear" else warp.warp_bicubic
    return kernel(rim=warp.Rim[description.rim.upper()], element=view.element, **outside)


@cache
def _torch_fuses_products() -> bool:
    """Ask the installed torch how it multiplies a grid by a matrix, which depends on the CPU."""
    random = np.random.default_rng(0)
    grid, matrix = (random.random(shape, np.float32) for shape in [(1, 999, 3), (1, 3, 2)])
    products = grid[0] * matrix[0, :, 0]
    result = torch.from_numpy(grid).bmm(torch.from_numpy(matrix))[0, :, 0].numpy()
    return not np.array_equal(result, products[:, 0] + products[:, 1] + products[:, 2])


def lower_paint(
    description: d.Paint, view: View, salt: int, dtype: torch.dtype, planar: bool | None = None
) -> list[Instruction]:
    """With `planar` True or False, it is the stored result that is painted."""
    if isinstance(description.fill, str):
        palette = _list_shades(description.fill, dtype)
    else:
        palette = torch.from_numpy(view.spread(description.fill)).float().to(dtype)
    is_drawn, terms = isinstance(description.fill, str), flatten(*list_values(description.box))
    painting = paint.paint_boxes(
        salt=hash_name(salt, "boxes"),
        terms=terms,
        count=len(terms),
        tries=description.tries,
        palette=palette.view(torch.uint8).numpy(),
        shades=len(palette) if is_drawn else 1,
        palette_step=not is_drawn,
        is_noise=description.is_noise,
        on_result=planar is not None,
        planar=bool(planar),
        element=f"u{dtype.itemsize}",
    )
    return [set_values(salt, description.count), painting]


@cache
def _list_shades(distribution: str, dtype: torch.dtype) -> torch.Tensor:
    """Values that are equally likely."""
    if distribution == "levels":
        return torch.arange(256, device="cpu").to(dtype)
    middles = torch.from_numpy((np.arange(NORMAL_SHADES) + 0.5) / NORMAL_SHADES)
    return torch.special.ndtri(middles).float().to(dtype)
