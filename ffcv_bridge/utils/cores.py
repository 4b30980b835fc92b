"""Counts the cores that this process may use, given its affinity and its cgroup's CPU quota."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")  # cgroup v2, v1.


def count_cores() -> int:
    """Return the number of usable cores: the lower of the CPU affinity and the cgroup quota."""
    cores = len(os.sched_getaffinity(0))
    return min(cores, read_quota() or cores)


def read_quota(root: Path = Path("/")) -> int | None:
    """Return the lowest CPU quota of our cgroup and its ancestors, in cores, or None."""
    quotas = []
    for folder in _list_folders(root):
        for names in _QUOTA_FILES:
            try:
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(math.ceil(int(quota) / int(period)) if int(quota) > 0 else None)
            except (OSError, ValueError):  # The other cgroup version, or a quota of "max".
                continue
    return min(filter(None, quotas), default=None)


def _list_folders(root: Path) -> Iterator[Path]:
    """Yield our cgroup's folder and its ancestors. In a container, only the mount root exists."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        lines = ["0::/"]
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            yield from (mount / group for group in (own, *own.parents))
