"""The table of lowerings, which says how each description becomes instructions.

Each kernel module registers its own lowerings. `codegen` imports those modules, and dispatches.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, Kernel
from ffcv_bridge.compiler.kernels.vm.lanes import PIXEL_LANES

Rule = TypeVar("Rule", bound=Callable[..., object])


class Lowering(NamedTuple):
    rule: Callable[..., Any]
    channels: Container[int] | None
    is_lazy: bool


LOWERINGS: dict[type[d.Description], Lowering] = {}


def lowers(
    description: type[d.Description],
    channels: Container[int] | None = None,
    is_lazy: bool = False,
) -> Callable[[Rule], Rule]:
    """Register the function that lowers a class of descriptions.

    The function takes a description, a `PixelFormat` and a salt for the kernel's own draws. It
    returns instructions, or raises `Declined`. Before the instructions run, the viewport is
    rendered and the description's parameters are put in `frame.values`.

    Args:
        description: The description class.
        channels: The channel counts that the kernel supports. By default, any.
        is_lazy: For `codegen`'s own rules, which take and return an `ImageState` instead, and so
            can defer work on pixels.
    """

    def register(rule: Rule) -> Rule:
        LOWERINGS[description] = Lowering(rule, channels, is_lazy)
        return rule

    return register


def implements(
    description: type[d.Description], channels: Container[int] | None = None
) -> Callable[[Kernel], Kernel]:
    """Register a kernel that draws nothing as the whole lowering of a class of descriptions.

    Its `element` is the image's, and each other setting is the description's field of that name.
    """

    def register(kernel: Kernel) -> Kernel:
        @lowers(description, channels)
        def lower(effect: d.Description, pixels: PixelFormat, salt: int) -> list[Instruction]:
            known = vars(effect) | {"element": pixels.element}
            return [kernel(salt=0, **{name: known[name] for name, _ in kernel.settings})]

        return kernel

    return register


GREY_OR_RGB = 1, 3


class PixelFormat(NamedTuple):
    """The format of a kernel's image. Until it is stored, it is HWC, and uint8 or float32."""

    channels: int
    dtype: torch.dtype = torch.uint8
    is_result: bool = False  # The image has been stored at `frame.destination`.
    is_planar: bool = False  # The memory layout is CHW.

    @property
    def element(self) -> type[np.generic]:
        """The value for a kernel's `Element` setting."""
        return np.uint8 if self.dtype == torch.uint8 else np.float32

    def broadcast(self, values: tuple[float, ...]) -> np.ndarray:
        """Broadcast `values` to one per channel."""
        if len(values) not in (1, self.channels):
            raise d.Declined(f"it has {len(values)} values for {self.channels} channels")
        return np.resize(np.array(values, np.float64), self.channels)

    def make_pixel(self, fill: tuple[float, ...]) -> np.ndarray:
        """Return `fill` as one pixel, padded so that a whole vector can be loaded from it."""
        return np.pad(self.broadcast(fill), (0, PIXEL_LANES)).astype(self.element)
