"""Derives the random keys behind every draw, from seed, epoch, sample, repeat count and step."""

import numpy as np

from ffcv_bridge.compiler.kernels.vm.draws import derive
from ffcv_bridge.utils.hashing import hash_name

_CHUNK = 1 << 14  # Temporary arrays of this length stay in the CPU's cache.


def derive_sample_keys(seed: int, epoch: int, order: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Return a uint64 key for each entry of an epoch's order."""
    keys = np.full(len(order), hash_name(int(seed), int(epoch)), np.uint64)
    for start in range(0, len(keys), _CHUNK):
        rows = slice(start, start + _CHUNK)
        for part in (order, repeats):
            keys[rows] = derive(keys[rows], part[rows].astype(np.uint64))
    return keys


def derive_step_keys(sample_keys: np.ndarray, salt: int) -> np.ndarray:
    return derive(sample_keys, np.uint64(salt))


def count_repeats(order: np.ndarray) -> np.ndarray:
    """Return, for each entry of `order`, how often the same index occurs before it."""
    repeats = np.zeros(len(order), np.int64)
    is_listed = np.zeros(int(order.max(initial=0)) + 1, bool)
    is_listed[order] = True
    if np.count_nonzero(is_listed) < len(order):
        ranking = np.argsort(order, kind="stable")
        ranked = order[ranking]
        repeats[ranking] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
    return repeats
