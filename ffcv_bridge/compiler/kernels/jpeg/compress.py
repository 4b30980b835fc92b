"""The kernel that gives an image the artefacts of JPEG compression."""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.jpeg import _jpeg
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import call
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import adopt


@kernel(touches_pixels=True, round_trip=int, vector_bits=int)
def compress_as_jpeg(frame: Frame, settings: KernelSettings) -> int:
    """Parameters: the quality, from 1 to 100."""
    stride = 3 * frame.x.size
    canvas = reserve_canvas(frame, frame.y.size * stride)
    image = frame.pixels, frame.stride, frame.y.size, frame.x.size
    request = int(frame.values[0]), settings.vector_bits, canvas
    if call(settings.round_trip, image + request) < 0:
        return Status.OUT_OF_MEMORY
    adopt(frame, canvas, stride)
    return Status.OK


@lowers(d.CompressAsJpeg, channels=[3])
def _lower(_: d.CompressAsJpeg, pixels: PixelFormat, salt: int) -> list[Instruction]:
    if pixels.element is not np.uint8:
        raise d.Declined("its input is not uint8")
    if not _jpeg.VECTOR_BITS:
        raise d.Declined("this processor lacks the vector instructions that its kernel needs")
    return [compress_as_jpeg(round_trip=np.uintp(_jpeg.ROUND_TRIP), vector_bits=_jpeg.VECTOR_BITS)]
