"""Descriptions of effects that blend several images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.compiler.ir.descriptions.base import Branching, Reading, Size


@dataclass(frozen=True)
class BlendChains(Branching):
    """AugMix: blend the image with `width` versions of it, each made by a chain of random `ops`.

    A chain's length is uniform in `depths`, both included. The chains' weights follow a Dirichlet
    distribution, and the weight of all chains together a Beta distribution, both with `alpha`.
    """

    ops: tuple[Reading, ...]  # None may change the image's size or type.
    width: int
    depths: tuple[int, int]
    alpha: float
    # Where values are rounded: "once", at the end; "twice", also after summing the chains; or
    # "each_chain", as each is blended into the image.
    rounding: Literal["once", "twice", "each_chain"]
    has_own_draws = True

    @property
    def branches(self) -> Sequence[Reading]:
        return self.ops

    def find_size(self, size: Size) -> Size:
        return size
