"""The results of checking kernels against their libraries, and which kernels have been loaded.

A `DataLoader`'s workers end with each epoch, by default. So they report these to the training
process, from which the next workers inherit them.
"""

from collections.abc import Callable, Hashable
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, TypeVar

from ffcv_bridge.compiler.kernels.vm.functions import FunctionName, list_loaded, load_functions
from ffcv_bridge.lazy.scope import run_unhooked

Result = TypeVar("Result")

verdicts: dict[Hashable, Any] = {}  # Keys and values can be pickled.
_reported: set[Hashable] = set()
_used_by_workers: set[FunctionName] = set()


class Report(NamedTuple):
    verdicts: dict[Hashable, Any]
    functions: list[FunctionName]


def check_once(key: Hashable, check: Callable[[], Result]) -> Result:
    if key not in verdicts:
        verdicts[key] = run_unhooked(check)
    return verdicts[key]


def make_report() -> Report | None:
    """Return what is new since the last report."""
    keys = verdicts.keys() - _reported
    functions = [native for native in list_loaded() if native not in _reported]
    if not (keys or functions):
        return None
    _reported.update(keys, functions)
    return Report({key: verdicts[key] for key in keys}, list(map(FunctionName.of, functions)))


def report_for_spawning() -> list[Report]:
    """Return all verdicts, if the caller is being pickled for a new process."""
    return [Report(verdicts, [])] if get_spawning_popen() else []


def read_report(report: Report) -> None:
    verdicts.update(report.verdicts)
    _reported.update(report.verdicts)
    _used_by_workers.update(report.functions)


def prepare_for_fork() -> None:
    """Load the kernels that earlier workers have used, so that the next ones start with them."""
    functions = [name.request() for name in _used_by_workers.copy()]
    load_functions([native for native in functions if not native.is_missing])
