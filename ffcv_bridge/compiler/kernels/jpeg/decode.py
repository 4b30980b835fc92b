"""The kernel that decodes the needed region of a stored JPEG."""

from ffcv_bridge.compiler.kernels.geometry.taps import Filter, find_span
from ffcv_bridge.compiler.kernels.jpeg._jpeg import FAST_DCT, VERIFY
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import MESSAGE_OFFSET, Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import address_of, call
from ffcv_bridge.compiler.kernels.vm.jit import kernel
from ffcv_bridge.compiler.kernels.vm.scratch import reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import is_blank


@kernel(touches_pixels=True, decoder=int, fast=int, filter=int, is_result=int)
def decode_viewport(frame: Frame, settings: KernelSettings) -> int:
    """If the source is a JPEG, decode the region that the viewport needs with this `filter`.

    If the whole image `is_result`, it is decoded straight to the destination.
    """
    if not frame.jpeg_size:
        return Status.OK
    top, bottom, left, right = 0, 1, 0, 1
    if settings.filter == Filter.ANY or not is_blank(frame):
        top, bottom = find_span(frame.y, settings.filter)
        left, right = find_span(frame.x, settings.filter)
    size = (bottom - top) * frame.stride
    canvas = frame.destination if settings.is_result else reserve_canvas(frame, size)
    if not canvas:
        return Status.OUT_OF_MEMORY
    jpeg = frame.pixels, frame.jpeg_size, frame.y.source, frame.x.source
    flags = FAST_DCT * settings.fast + VERIFY * frame.verify
    request = top, bottom, left, right, flags, canvas, address_of(frame) + MESSAGE_OFFSET
    seek_table = frame.seek_table, frame.seek_table_size
    first_column = call(settings.decoder, jpeg + request + seek_table)
    if first_column < 0:
        return Status.DAMAGED
    frame.pixels = canvas - top * frame.stride - first_column * frame.channels
    frame.jpeg_size = frame.verify = 0
    return Status.OK
