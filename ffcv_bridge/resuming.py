"""The loader's state: plain data that says where to go on."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ffcv_bridge.runtime.epoch import Progress

VERSION = 1

_MISMATCHES = {
    "dataset": "another dataset",
    "indices": "other `indices`",
    "order": "another `order` or `sampler`",
    "world_size": "another number of processes",
}


def digest_indices(indices: np.ndarray) -> str:
    return hashlib.sha256(indices.astype("<i8").tobytes()).hexdigest()[:32]


def write_state(identity: Mapping[str, Any], seed: int, progress: Progress) -> dict[str, Any]:
    """`identity` holds what a loader must share with this one to go on where it stopped."""
    epoch, position = int(progress.epoch), progress.position
    if progress.is_finished:
        epoch, position = epoch + 1, 0
    return {"version": VERSION, **identity, "seed": int(seed), "epoch": epoch, "position": position}


def read_state(state: Any, identity: Mapping[str, Any]) -> tuple[int, Progress]:
    """Return the seed and the progress in `state`, or raise ValueError."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"This state has version {version}, and only {VERSION} is known. Upgrade ffcv-bridge."
        )
    numbers: list[Any] = (
        [state.get(name) for name in ("seed", "epoch", "position")] if version else [None]
    )
    if not all(isinstance(number, int) for number in numbers) or min(numbers[1:]) < 0:
        raise ValueError("This is not a loader's state. Pass what Loader.state_dict() returned.")
    for name, mismatch in _MISMATCHES.items():
        if state.get(name) != identity[name]:
            raise ValueError(
                f"This state is from a loader with {mismatch}. Make the loader as it was made "
                f"then, or start that epoch afresh with set_epoch({state['epoch']})."
            )
    return state["seed"], Progress(state["epoch"], state["position"])
