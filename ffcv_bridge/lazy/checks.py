"""The results of checking kernels against their libraries, and which kernels have been loaded.

A `DataLoader`'s workers end with each epoch, by default. So they report these to the training
process, from which the next workers inherit them.
"""

import itertools
from collections.abc import Callable, Hashable
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, TypeVar

from ffcv_bridge.lazy.scope import run_unhooked

Result = TypeVar("Result")

verdicts: dict[Hashable, Any] = {}  # Keys and values can be pickled. Nothing is ever removed.
_reported = 0


class Report(NamedTuple):
    verdicts: dict[Hashable, Any]


def check_once(key: Hashable, check: Callable[[], Result]) -> Result:
    if key not in verdicts:
        verdicts[key] = run_unhooked(check)
    return verdicts[key]


def make_report() -> Report | None:
    """Return what is new since the last report."""
    global _reported
    if len(verdicts) == _reported:
        return None
    new = dict(itertools.islice(verdicts.copy().items(), _reported, None))
    _reported += len(new)
    return Report(new)


def read_report(report: Report) -> None:
    verdicts.update(report.verdicts)


def report_for_spawning() -> list[Report]:
    """Return all that is known, if the caller is being pickled for a new process."""
    return [Report(verdicts)] if get_spawning_popen() else []
