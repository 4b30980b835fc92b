"""Times several loaders in turn, so that a change in the machine's load affects them alike."""

import itertools
import statistics
import time
from collections.abc import Iterable, Mapping

from ffcv_bridge.utils.cores import count_cores

BATCHES_PER_WORKER = 8  # In each round. With fewer, start-up and shutdown would dominate the time.
_BATCHES_AHEAD = 2  # A DataLoader's worker makes so many in advance.


def limit_workers(workers: int) -> int:
    return min(workers or count_cores(), count_cores())


def measure_rates(
    loaders: Mapping[str, Iterable[object]], workers: int, seconds: float
) -> dict[str, float]:
    """Return each loader's median batches per second, after a round to warm up."""

    def time_round(loader: Iterable[object]) -> float:
        start = time.perf_counter()
        batches = sum(1 for _ in itertools.islice(loader, BATCHES_PER_WORKER * workers))
        rate = batches / (time.perf_counter() - start)
        time.sleep(_BATCHES_AHEAD * workers / rate)  # Until its workers are idle again.
        return rate

    for loader in loaders.values():
        time_round(loader)
    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds * len(loaders)
    while not rounds or time.monotonic() < deadline:
        rounds.append(list(map(time_round, loaders.values())))
    return dict(zip(loaders, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def print_rates(rates: Mapping[str, float], batch_size: int, baseline: str) -> None:
    for name, rate in rates.items():
        is_compared = name != baseline and baseline in rates
        ratio = f"  ({rate / rates[baseline]:.1f}x)" if is_compared else ""
        print(f"  {name:<12}{rate * batch_size:9,.0f}{ratio}")
