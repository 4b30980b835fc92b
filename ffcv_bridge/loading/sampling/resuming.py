"""Saves and restores a loader's position as plain data, so that an epoch can be resumed."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffcv_bridge.loading.sampling.epoch_sampler import Shards

VERSION = 1

_NUMBERS = "seed", "epoch", "position"
_MISMATCHES = {
    "dataset": "another dataset",
    "indices": "other `indices`",
    "order": "another `order` or `sampler`",
    "world_size": "another number of processes",
}


@dataclass
class Progress:
    """How much of an epoch the caller has consumed."""

    epoch: int
    position: int = 0  # An index into this rank's sample order.
    is_finished: bool = False
    shards: Shards | None = None  # The epoch's order, once it has been drawn.
    loaded_checksum: tuple[str, int] | None = None

    @property
    def checksum(self) -> tuple[str, int] | None:
        """A digest of the samples consumed so far, and the rank that it applies to."""
        if self.is_finished or not self.position:
            return None
        if self.shards is None:
            return self.loaded_checksum
        return self.shards.digest(self.position), self.shards.sampler_rank

    def check_order(self, shards: Shards) -> None:
        """Raise ValueError unless `shards` begins with exactly the samples that were consumed."""
        length = shards.rows.shape[1]
        checksum = self.checksum
        if checksum and checksum[1] != shards.sampler_rank:  # Other ranks' samples are unknown.
            return
        if self.position > length:
            cause = f"is at position {self.position:,}, but the epoch has {length:,} samples"
        elif checksum and checksum[0] != shards.digest(self.position):
            cause = (
                "was saved from another order of the samples, so some would be lost. QUASI_RANDOM "
                "depends on batch_size, and a sampler on its settings"
            )
        else:
            return
        raise _refuse(cause, self.epoch)

    def __reduce__(self) -> tuple[object, ...]:
        return Progress, (self.epoch, self.position, self.is_finished, None, self.checksum)


@dataclass
class Cursor:
    """A loader's position: in its latest epoch, or at a loaded state that it will resume from."""

    progress: Progress | None = None
    is_resuming: bool = False  # Whether `progress`, if there is one, is a loaded state.
    was_moved: bool = False  # By `set_epoch`, a loaded state or a trainer.
    epochs_begun: int = 0

    def find_start(self, epoch: int) -> Progress:
        """Return where `epoch` would start: at a state loaded for it, or at its first sample."""
        if self.is_resuming and self.progress and self.progress.epoch == epoch:
            return self.progress
        return Progress(epoch)

    def move_to(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless a state loaded for that epoch is pending."""
        self.was_moved = True
        if self.find_start(epoch) is not self.progress:
            self.progress = None

    def load(self, progress: Progress) -> None:
        self.progress = progress
        self.is_resuming = True
        self.was_moved = True

    def set_shards(self, start: Progress, shards: Shards) -> None:
        """Give `start` its epoch's order. If a loaded state does not match, drop it and raise."""
        try:
            start.check_order(shards)
        except ValueError:
            self.progress = None  # Otherwise `set_epoch` would keep it.
            raise
        start.shards = shards

    def begin(self, progress: Progress) -> None:
        self.progress = progress
        self.is_resuming = False
        self.epochs_begun += 1


def digest_indices(indices: np.ndarray) -> str:
    return hashlib.sha256(indices.astype("<i8").data).hexdigest()[:32]


def write_state(identity: Mapping[str, object], seed: int, progress: Progress) -> dict[str, object]:
    """Return a state dict. `identity` holds the settings that a loader must match to load it."""
    if progress.is_finished:
        progress = Progress(progress.epoch + 1)
    place = {"seed": int(seed), "epoch": int(progress.epoch), "position": progress.position}
    state = {"version": VERSION, **identity, **place}
    if checksum := progress.checksum:
        state["consumed"], state["consumed_on_rank"] = checksum
    return state


def read_state(state: Mapping[str, Any], identity: Mapping[str, object]) -> tuple[int, Progress]:
    """Return the seed and the progress in `state`, or raise ValueError."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"This state has version {version}, and only {VERSION} is known. Upgrade ffcv-bridge."
        )
    is_complete = version and all(isinstance(state.get(name), int) for name in _NUMBERS)
    if not is_complete or min(state["epoch"], state["position"]) < 0:
        raise ValueError("This is not a loader's state. Pass what Loader.state_dict() returned.")
    for name, mismatch in _MISMATCHES.items():
        if state.get(name) != identity[name]:
            raise _refuse(f"is from a loader with {mismatch}", state["epoch"])
    progress = Progress(state["epoch"], state["position"])
    if "consumed" in state:  # States of the first release lack it.
        progress.loaded_checksum = state["consumed"], state.get("consumed_on_rank", 0)
    return state["seed"], progress


def _refuse(cause: str, epoch: int) -> ValueError:
    return ValueError(
        f"This state {cause}. Create the loader with the same settings as when it was saved, or "
        f"restart that epoch with set_epoch({epoch})."
    )
