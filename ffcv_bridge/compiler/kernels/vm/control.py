"""Control-flow kernels: random choices, jumps, and saving an image for several results."""

import numpy as np

from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import draw_uniform
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import KEPT, find_entry
from ffcv_bridge.compiler.kernels.vm.viewport import reset_axis


@helper
def _weigh_option(frame: Frame, settings: KernelSettings, option: int, end: int) -> float:
    for index in range(settings.first_pick, settings.first_pick if settings.replace else end):
        if frame.picks[index] == option:
            return 0.0
    return pointer(settings.weights, np.float64)[option]


@kernel(weights=int, options=int, count=int, replace=int, sort=int, first_pick=int)
def draw_picks(frame: Frame, settings: KernelSettings) -> None:
    """Draw `count` options by their weights, into `frame.picks` from index `first_pick` on."""
    for index in range(settings.first_pick, settings.first_pick + settings.count):
        total = 0.0
        for option in range(settings.options):
            total += _weigh_option(frame, settings, option, index)
        rest = draw_uniform(frame, 0.0, total)
        pick = 0
        for option in range(settings.options):
            weight = _weigh_option(frame, settings, option, index)
            if weight > 0 and rest >= 0:
                rest = rest - weight
                pick = option
        place = index
        while settings.sort and place > settings.first_pick and frame.picks[place - 1] > pick:
            frame.picks[place] = frame.picks[place - 1]
            place -= 1
        frame.picks[place] = pick


@kernel(pick_index=int, skips=int)
def jump_by_pick(frame: Frame, settings: KernelSettings) -> None:
    frame.skip = pointer(settings.skips, np.int64)[frame.picks[settings.pick_index]]


@kernel(if_true=int, if_false=int)
def jump_by_value(frame: Frame, settings: KernelSettings) -> None:
    frame.skip = settings.if_true if frame.values[0] else settings.if_false


@kernel(skipped=int)
def start_fragment(frame: Frame, settings: KernelSettings) -> None:
    """Move past `skipped` bytes of arguments, to the next fragment's key and then its arguments."""
    frame.key = pointer(frame.arguments + settings.skipped, np.uint64)[0]
    frame.arguments += settings.skipped + 8


@kernel()
def keep_image(frame: Frame, settings: KernelSettings) -> None:
    """Save the rendered viewport. If it is on a canvas, that buffer moves to the `KEPT` slot."""
    canvas = find_entry(frame, frame.canvas)
    kept = find_entry(frame, KEPT)
    for i in range(2):
        canvas[i], kept[i] = kept[i], canvas[i]
    image = frame.y.size, frame.x.size, frame.channels, frame.pixel_size, frame.pixels, frame.stride
    for i, number in enumerate(image):
        frame.kept[i] = number


@kernel()
def resume_image(frame: Frame, settings: KernelSettings) -> None:
    """Restore the image that `keep_image` saved."""
    kept = frame.kept
    reset_axis(frame.y, kept[0], kept[0])
    reset_axis(frame.x, kept[1], kept[1])
    frame.channels = kept[2]
    frame.pixel_size = kept[3]
    frame.pixels = kept[4]
    frame.stride = kept[5]
