"""The kernel that mixes the images of a finished batch with each other, in place.

A batch is treated as *lines*: the rows of each plane in turn, or the rows of interleaved pixels.
A value depends only on values at its own position, so threads can divide the lines among them,
whatever the pairing is. A few lines at a time go around each cycle of partners, so every value
travels from and to memory only once.

Rounding is torch's: each product and the sum are rounded to a float batch's dtype. uint8 is blended
in float32 and then rounded half to even.
"""

from collections.abc import Sequence

import numba
import numpy as np
import torch

from ffcv_bridge.compiler.ir.batch_mixes import IMAGE_MIX
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.elements import list_elements, narrow, widen
from ffcv_bridge.compiler.kernels.vm.frame import FRAME, Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Element, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.machine import Program
from ffcv_bridge.compiler.kernels.vm.scratch import allocate

_STRIP_BYTES = 1 << 13  # Three strips stay in the L1 cache.


@inlined
def _weigh(value: float, weight: float, element: object) -> float:
    product = widen(value, element) * weight
    return widen(narrow(product, element), element) if size_of(element) == 2 else product


@inlined
def _blend(strip: int, partner: int, size: int, mix: KernelSettings, element: object) -> None:
    own = pointer(strip, element)
    other = pointer(partner, element)
    weight, partners_weight = mix.weight, mix.partners_weight
    for i in range(size // size_of(element)):
        total = _weigh(own[i], weight, element) + _weigh(other[i], partners_weight, element)
        own[i] = narrow(total, element)


@helper
def _paste(
    frame: Frame, strip: int, partner: int, first: int, count: int, mix: KernelSettings
) -> None:
    """Copy the part of the box that is in the `count` lines from `first` on."""
    size = (mix.right - mix.left) * frame.pixel_size
    y = first % frame.y.source
    for line in range(count if size > 0 else 0):
        if mix.top <= y < mix.bottom:
            offset = line * frame.stride + mix.left * frame.pixel_size
            copy_bytes(strip + offset, partner + offset, size)
        y = y + 1 if y + 1 < frame.y.source else 0


@kernel(touches_pixels=True, mixes=int, images=int, step=int, start=int, stop=int, element=Element)
def mix_batch(frame: Frame, settings: KernelSettings) -> None:
    """Mix lines `start` to `stop`. The frame has the first image, and the next is `step` later."""
    mixes = numba.carray(pointer(settings.mixes, IMAGE_MIX), settings.images)
    lines_per_strip = max(_STRIP_BYTES // frame.stride, 1)
    saved = allocate(frame, lines_per_strip * frame.stride)
    for leader in range(settings.images):
        last = leader
        while mixes[last].partner > leader:
            last = mixes[last].partner
        if mixes[last].partner < leader:  # The cycle was done from its lowest row.
            continue
        for first in range(settings.start, settings.stop, lines_per_strip):
            count = min(lines_per_strip, settings.stop - first)
            strips = frame.pixels + first * frame.stride
            size = count * frame.stride
            # The leader is overwritten first, so save what the last image needs from it.
            if mixes[last].blends:
                copy_bytes(saved, strips + leader * settings.step, size)
            else:
                _paste(frame, saved, strips + leader * settings.step, first, count, mixes[last])
            row = leader
            while True:
                mix = mixes[row]
                strip = strips + row * settings.step
                partner = saved if row == last else strips + mix.partner * settings.step
                if mix.blends:
                    _blend(strip, partner, size, mix, settings.element)
                else:
                    _paste(frame, strip, partner, first, count, mix)
                if row == last:
                    break
                row = mix.partner


def can_mix(images: object) -> bool:
    """Whether the kernel takes this batch: NCHW, in either of torch's memory formats."""
    if type(images) is not torch.Tensor or images.ndim != 4 or not images.numel():
        return False
    is_dense = images.is_contiguous() or images.is_contiguous(memory_format=torch.channels_last)
    is_plain = images.is_cpu and not images.requires_grad
    return is_dense and is_plain and images.dtype in list_elements()


def mix_images(images: torch.Tensor, mixes: Sequence[np.ndarray], share: slice) -> None:
    """Apply the mixes in turn, without the GIL, to a batch that `can_mix` accepts.

    `share` is a slice of the batch's rows. It stands for the same fraction of every image.
    """
    count, channels, height, width = images.shape
    planes = channels if images.is_contiguous() else 1
    pixel_size = channels // planes * images.element_size()
    frames = np.zeros(1, FRAME)
    frames["pixels"] = images.data_ptr()
    frames["y"]["source"] = height
    frames["pixel_size"] = pixel_size
    frames["stride"] = width * pixel_size
    start, stop = (planes * height * row // count for row in share.indices(count)[:2])
    settings = {"images": count, "step": images.nbytes // count, "start": start, "stop": stop}
    element = list_elements()[images.dtype]
    Program([mix_batch(mixes=mix, element=element, **settings) for mix in mixes]).run(frames)
    if frames["status"][0]:
        raise MemoryError("There is no memory left to mix a batch.")
