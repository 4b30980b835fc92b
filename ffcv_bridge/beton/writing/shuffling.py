"""Shuffles a stream of any length on disk, with 8 bytes of memory for each item."""

import pickle
from array import array
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm.auto import tqdm

from ffcv_bridge.beton.writing.staging import open_spool

_Item = TypeVar("_Item")


def shuffle_on_disk(
    items: Iterable[_Item], seed: int, beside: Path, progress: bool
) -> Generator[_Item, None, None]:
    offsets = array("q")
    with open_spool(beside) as spool:
        for item in items:
            offsets.append(spool.tell())
            pickle.dump(item, spool)
        # Unlike `Generator`, `RandomState` gives the same order in every NumPy release.
        np.random.RandomState(np.random.PCG64(seed)).shuffle(np.frombuffer(offsets, np.int64))
        for offset in tqdm(offsets, "Shuffling", unit=" samples", disable=not progress):
            spool.seek(offset)
            yield pickle.load(spool)
