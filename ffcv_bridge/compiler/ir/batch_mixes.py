"""What a batch mixer drew for one batch, as data for a kernel.

Unlike a description, this has no distributions in it. A mixer draws only a few numbers, so its
library still draws them, and mixes the labels. Only the work on pixels is recorded.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

# What happens to one image: it is blended with its partner, or else gets a box of the partner's
# pixels, which may be empty. It always sees the partner as that was before the mix.
IMAGE_MIX = np.dtype(
    [
        ("partner", "i8"),  # Each image is the partner of exactly one.
        ("blends", "i8"),
        ("weight", "f4"),
        ("partners_weight", "f4"),
        ("top", "i8"),
        ("bottom", "i8"),
        ("left", "i8"),
        ("right", "i8"),
    ]
)


@dataclass
class MixLog:
    """Takes the place of an NCHW batch in a mixer's call, and lists the mixes to apply in turn."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    mixes: list[np.ndarray] = field(default_factory=list)  # Each has an `IMAGE_MIX` per image.

    def __len__(self) -> int:
        return self.shape[0]

    def pair(self, partners: np.ndarray) -> None:
        """Start a mix, which changes nothing yet. `partners` is a permutation of the rows."""
        self.mixes.append(np.zeros(len(self), IMAGE_MIX))
        self.mixes[-1]["partner"] = partners

    def blend(self, rows: Any, weight: Any) -> None:
        """Keep `weight` of these rows. Its precision is also that of the partner's weight."""
        mix = self.mixes[-1]
        mix["blends"][rows] = True
        mix["weight"][rows] = weight
        mix["partners_weight"][rows] = 1 - weight

    def paste(self, rows: Any, top: int, bottom: int, left: int, right: int) -> None:
        """Paste a box into these rows. Its bounds mean what they do in a slice."""
        mix = self.mixes[-1]
        height, width = self.shape[2:]
        mix["top"][rows], mix["bottom"][rows], _ = slice(top, bottom).indices(height)
        mix["left"][rows], mix["right"][rows], _ = slice(left, right).indices(width)

    def drop_copy(self, row: int) -> None:
        """Remove an image that was paired with its own copy in the next row."""
        self.shape = len(self) - 1, *self.shape[1:]
        self.mixes = [np.delete(mix, row) for mix in self.mixes]
        for mix in self.mixes:
            mix["partner"] -= mix["partner"] > row


class MixerReading(NamedTuple):
    # Is called and draws like the mixer, but takes and returns a `MixLog` in place of the images.
    recorder: Callable[[MixLog, torch.Tensor], Any]
    # Mixers that between them always do everything that this one may do. For the parity check.
    cases: tuple[Any, ...]
