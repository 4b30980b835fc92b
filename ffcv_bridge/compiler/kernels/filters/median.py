"""The median filter, for uint8. Every method here works on many bytes at once, without branches."""

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.filters.padding import find_padded_stride, pad_image
from ffcv_bridge.compiler.kernels.filters.vectors import (
    COUNTING_LANES,
    NETWORK_LANES,
    count_to_medians,
    merge_columns,
    sort_columns,
)
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Settings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import STRIPS, reserve, reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import Edge, adopt


@kernel(touches_pixels=True)
def filter_median(frame: Frame, settings: Settings) -> int:
    """Parameters: the square's side, which is odd.

    Sides of 3 and 5 use sorting networks. Each column is sorted once, for all squares that hold it.
    """
    side = int(frame.values[0])
    channels = frame.channels
    length = frame.x.size * channels
    stride = find_padded_stride(frame, side // 2)
    padded = pad_image(frame, frame.pixels, frame.stride, side // 2, Edge.EDGE.value)
    sorted_stride = (stride // NETWORK_LANES + 1) * NETWORK_LANES
    columns = reserve(frame, STRIPS, 5 * sorted_stride)
    canvas = reserve_canvas(frame, frame.y.size * length)
    if not (padded and columns and canvas):
        return Status.OUT_OF_MEMORY
    for y in range(frame.y.size):
        row = padded + y * stride
        out = canvas + y * length
        if side == 3:
            for i in range(0, stride, NETWORK_LANES):
                sort_columns(3, columns + i, sorted_stride, row + i, stride)
            for i in range(0, length, NETWORK_LANES):
                merge_columns(3, out + i, columns + i, sorted_stride, channels)
        elif side == 5:
            for i in range(0, stride, NETWORK_LANES):
                sort_columns(5, columns + i, sorted_stride, row + i, stride)
            for i in range(0, length, NETWORK_LANES):
                merge_columns(5, out + i, columns + i, sorted_stride, channels)
        else:
            for i in range(0, length, COUNTING_LANES):
                count_to_medians(side, out + i, row + i, stride, channels)
    adopt(frame, canvas, length)
    return Status.OK


@lowers(d.Median)
def _lower_median(_: d.Median, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [filter_median()]
