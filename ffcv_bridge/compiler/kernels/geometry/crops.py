"""Kernels that crop, resize and flip by editing the viewport. None of them reads a pixel.

`round` is half-to-even here, as it is in the Python code of the libraries.
"""

import math

from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import draw_uniform, draw_up_to
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.jit import helper, kernel
from ffcv_bridge.compiler.kernels.vm.viewport import cut_axis, reset_axis

_MAX_LENGTH = float(1 << 24)  # Limit on a side's length, so that no product of lengths overflows.


@kernel(min_scale=float, max_scale=float, min_ratio=float, max_ratio=float)
def cut_random_window(frame: Frame, settings: KernelSettings) -> int:
    """RandomResizedCrop's crop: ten tries at an area and aspect ratio, then a centre crop."""
    height, width = frame.y.size, frame.x.size
    low, high = math.log(settings.min_ratio), math.log(settings.max_ratio)
    for _ in range(10):
        area = height * width * draw_uniform(frame, settings.min_scale, settings.max_scale)
        ratio = math.exp(draw_uniform(frame, low, high))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            cut_axis(frame.y, draw_up_to(frame, height - rows), rows)
            cut_axis(frame.x, draw_up_to(frame, width - columns), columns)
            return Status.OK
    if width / height < settings.min_ratio:
        height = round(width / settings.min_ratio)
    elif width / height > settings.max_ratio:
        width = round(height * settings.max_ratio)
    cut_axis(frame.y, (frame.y.size - height) // 2, height)
    cut_axis(frame.x, (frame.x.size - width) // 2, width)
    return Status.OK if min(height, width) > 0 else Status.EMPTY


@helper
def _check_size(height: float, width: float) -> int:
    if not (height >= 1 and width >= 1):
        return Status.EMPTY
    return Status.OK if max(height, width) < _MAX_LENGTH else Status.OUT_OF_MEMORY


@kernel(may_pad=int)
def cut(frame: Frame, settings: KernelSettings) -> int:
    """Parameters: height, width, top, left, and whether the image is large enough."""
    height, width = frame.values[0], frame.values[1]
    top, left = frame.values[2], frame.values[3]
    is_inside = 0 <= top <= frame.y.size - height and 0 <= left <= frame.x.size - width
    if not (frame.values[4] and (is_inside or settings.may_pad)):
        return Status.CROP_TOO_LARGE
    status = _check_size(height, width)
    if status == Status.OK:
        cut_axis(frame.y, int(top), int(height))
        cut_axis(frame.x, int(left), int(width))
    return status


@kernel(vertical=int)
def flip(frame: Frame, settings: KernelSettings) -> None:
    axis = frame.y if settings.vertical else frame.x
    axis.flipped = 1 - axis.flipped


@kernel()
def scale(frame: Frame, settings: KernelSettings) -> int:
    """Resize a viewport that has just been reset. Parameters: height, width."""
    status = _check_size(frame.values[0], frame.values[1])
    if status == Status.OK:
        reset_axis(frame.y, frame.y.size, int(frame.values[0]))
        reset_axis(frame.x, frame.x.size, int(frame.values[1]))
    return status


@kernel()
def choose_region(frame: Frame, settings: KernelSettings) -> None:
    """After `scale`, resample only a region. Parameters 2 to 5: top, left, height, width."""
    frame.y.offset, frame.x.offset = frame.values[2], frame.values[3]
    frame.y.extent, frame.x.extent = frame.values[4], frame.values[5]
