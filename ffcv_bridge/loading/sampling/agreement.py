"""Checks that all ranks cut their shards from the same order. Otherwise the shards overlap.

Ranks compare digests through the process group's store. Unlike a collective, that never waits for
another rank, so one rank may still use a loader alone.
"""

import hashlib
import os
from collections import defaultdict

import numpy as np
import torch

from ffcv_bridge.adapters.calling.torch_state import is_fork
from ffcv_bridge.loading.sampling.ranks import count_group_ranks

_COMPARED_COLUMNS = 256  # They are spread over the epoch.
# The orders that this rank has agreed on, in turn. Several loaders can have the same name.
_agreed: defaultdict[str, list[str]] = defaultdict(list)


def check_agreement(name: str, shards: np.ndarray) -> None:
    """Raise ValueError if another rank has reported other `shards` for the epoch called `name`."""
    if count_group_ranks() < 2 or is_fork():  # A forked child may share its parent's connection.
        return
    columns = shards[:, :: shards.shape[1] // _COMPARED_COLUMNS + 1]
    digest = hashlib.sha256(columns.astype("<i8").tobytes()).hexdigest()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # The store outlives a restart.
    key = f"ffcv_bridge/{attempt}/{name}/{shards.shape}"
    if digest in _agreed[key]:
        return
    store = torch.distributed.distributed_c10d._get_default_store()
    try:
        first = store.compare_set(f"{key}/{len(_agreed[key])}", "", digest).decode()
    except RuntimeError:  # The rank that hosts the store has finished, or it cannot compare.
        return
    if first != digest:
        raise ValueError(
            "This rank orders the samples differently from another rank, so their shards would "
            "overlap and miss samples. Give all ranks the same `seed`, `indices` and sampler. "
            "Random parameters differ between ranks even so."
        )
    _agreed[key].append(digest)
