"""Copies an image into a larger one, so that a filter's inner loop needs no case for the edges."""

from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes
from ffcv_bridge.compiler.kernels.vm.jit import helper
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, reserve
from ffcv_bridge.compiler.kernels.vm.viewport import fold


@helper
def find_padded_stride(frame: Frame, margin: int) -> int:
    return (frame.x.size + 2 * margin) * frame.pixel_size


@helper
def pad_image(frame: Frame, pixels: int, stride: int, margin: int, edge: int) -> int:
    """Copy `pixels`, which have the viewport's size, and add `margin` pixels on every side.

    Returns the address of the copy, which is in `BETWEEN_PASSES`, or 0 if memory ran out.
    """
    height, width = frame.y.size, frame.x.size
    size = frame.pixel_size
    padded_stride = find_padded_stride(frame, margin)
    padded = reserve(frame, BETWEEN_PASSES, (height + 2 * margin) * padded_stride)
    for y in range(height + 2 * margin if padded else 0):
        row = pixels + fold(y - margin, height, edge) * stride
        out = padded + y * padded_stride + margin * size
        copy_bytes(out, row, width * size)
        for i in range(2 * margin):
            x = i - margin if i < margin else i - margin + width
            copy_bytes(out + x * size, row + fold(x, width, edge) * size, size)
    return padded
