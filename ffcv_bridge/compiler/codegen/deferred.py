"""Lowerings that defer their work on pixels, by editing the viewport or the look-up table."""

from dataclasses import replace

import torch

from ffcv_bridge.compiler.codegen.dispatch import Scope
from ffcv_bridge.compiler.codegen.image_state import Code, ImageState
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour import tones
from ffcv_bridge.compiler.kernels.geometry import crops, windows
from ffcv_bridge.compiler.kernels.lowering import lowers
from ffcv_bridge.compiler.kernels.vm.expressions import set_parameters


@lowers(d.Flip, is_lazy=True)
def _lower_flip(flip: d.Flip, image: ImageState, scope: Scope) -> Code:
    return [crops.flip(vertical=flip.vertical)], replace(image, is_rendered=False)


@lowers(d.FittingWindow, is_lazy=True)
@lowers(d.RandomWindow, is_lazy=True)
def _lower_window(window: d.RandomWindow, image: ImageState, scope: Scope) -> Code:
    scale = {"min_scale": window.scale[0], "max_scale": window.scale[1]}
    ratio = {"min_ratio": window.ratio[0], "max_ratio": window.ratio[1]}
    if isinstance(window, d.FittingWindow):
        area = {"has_uniform_area": window.has_uniform_area}
        cut = windows.cut_fitting_window(salt=scope.salt, **scale, **ratio, **area)
    else:
        cut = crops.cut_random_window(salt=scope.salt, **scale, **ratio)
    return [cut], replace(image, is_rendered=False)


@lowers(d.Crop, is_lazy=True)
def _lower_crop(crop: d.Crop, image: ImageState, scope: Scope) -> Code:
    instructions, image = _prepare_border(crop.border, image) if crop.border else ([], image)
    instructions += [set_parameters(scope.salt, crop.parameters)]
    instructions += [crops.cut(may_pad=crop.border is not None)]
    return instructions, replace(image, is_rendered=False, border=crop.border or image.border)


def _prepare_border(border: d.Border, image: ImageState) -> Code:
    """A viewport has one border, and a non-constant border can only extend its whole source."""
    image.pixels.broadcast(border.fill)
    if border.mode != "constant":
        return ([], image) if image.is_rendered else image.render()
    if image.table is not None and (any(border.fill) or image.table.values[0, 0].any()):
        return image.materialize()  # Otherwise the table would also map the fill.
    return ([], image) if image.border in (None, border) else image.render()


@lowers(d.Resize, is_lazy=True)
def _lower_resize(resize: d.Resize, image: ImageState, scope: Scope) -> Code:
    is_ready = image.is_rendered and image.table is None
    instructions, image = ([], image) if is_ready else image.materialize()
    instructions += [set_parameters(scope.salt, resize.parameters), crops.scale()]
    instructions += [crops.choose_region()] if resize.region else []
    image = replace(image, is_rendered=False, resampling=resize.resampling)
    # FFCV's resize cannot be fused with a later crop or flip.
    rendering, image = image.render() if resize.resampling.arithmetic == "ffcv" else ([], image)
    return instructions + rendering, image


@lowers(d.LookUpTable, is_lazy=True)
def _lower_table(table: d.LookUpTable, image: ImageState, scope: Scope) -> Code:
    if table == d.UNCHANGED:
        return [], image
    if image.pixels.dtype == torch.uint8 and table.function is not None:
        return [], image.compose(table.function)
    if table.mean is None or image.dtype != torch.float32:
        raise d.Declined("it is compiled only for uint8 values and look-up tables of them")
    instructions, image = image.materialize()
    means, deviations = map(image.pixels.broadcast, (table.mean, table.deviation))
    return [*instructions, tones.normalize(means=means, deviations=deviations)], image
