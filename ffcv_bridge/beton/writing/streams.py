"""Maps and shuffles streams of any length, without holding their items in memory."""

import pickle
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm.auto import tqdm

from ffcv_bridge.beton.writing.staging import open_spool

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_ahead(
    function: Callable[[_Item], _Result], items: Iterable[_Item], workers: int
) -> Generator[tuple[_Item, Future[_Result]], None, None]:
    """Yield each item with its future result. Only the caller's thread reads `items`."""
    pool = ThreadPoolExecutor(workers)
    waiting = deque[tuple[_Item, Future[_Result]]]()
    try:
        for item in items:
            waiting.append((item, pool.submit(function, item)))
            if len(waiting) > 4 * workers:
                yield waiting.popleft()
        yield from waiting
    finally:
        pool.shutdown(cancel_futures=True)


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
