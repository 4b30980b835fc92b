"""Tells Hugging Face Accelerate where an epoch ends, as a `DataLoader` that it prepared would.

`gather_for_metrics` then drops the samples that pad the shards, and `accumulate` steps the
optimizer at the last batch. Accelerate is never imported here.
"""

import sys
from dataclasses import dataclass

import numpy as np


def count_accelerate_ranks() -> int:
    """Return the number of processes of the program's `Accelerator`, or 0 if it has none."""
    module = sys.modules.get("accelerate.state")
    if module is None or not module.GradientState._shared_state:
        return 0
    return module.PartialState._shared_state.get("num_processes", 0)


@dataclass(eq=False)
class ActiveLoader:
    """An entry in Accelerate's stack of the `DataLoader`s that are being iterated."""

    remainder: int  # How many of the gathered last batch to keep. With 0, it keeps all.
    end_of_dataloader: bool = False

    def add(self) -> None:
        sys.modules["accelerate.state"].GradientState()._add_dataloader(self)

    def remove(self) -> None:
        if count_accelerate_ranks():  # The program may have reset Accelerate's state.
            state = sys.modules["accelerate.state"].GradientState()
            if self in state.dataloader_references:
                state._remove_dataloader(self)


def move_padding_last(places: np.ndarray, padding: int, last_batch_size: int) -> np.ndarray:
    """Swap entries so that the padding ends the last batch, once that is gathered rank by rank.

    `places` has a row of positions in the epoch's order for each rank. The highest are padding.
    Accelerate can drop only the end of what it gathers.
    """
    places = places.copy()
    is_padding = places >= places.size - padding
    is_dropped = np.zeros(places.shape, bool)
    is_dropped[:, -last_batch_size:].flat[-padding:] = True
    early = is_padding & ~is_dropped
    late = is_dropped & ~is_padding
    places[early], places[late] = places[late], places[early]
    return places
