"""How many cores this process may use, given its affinity and its cgroup's CPU quota."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")  # Versions 2 and 1.


def count_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0))
    return min(cores, read_quota() or cores)


def read_quota(root: Path = Path("/")) -> int | None:
    """Return the tightest quota of our cgroup and those above it, in cores, or None."""
    quotas = []
    for folder in _list_folders(root):
        for names in _QUOTA_FILES:
            try:
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(math.ceil(int(quota) / int(period)) if int(quota) > 0 else None)
            except (OSError, ValueError):  # The other version, or a quota of "max".
                continue
    return min(filter(None, quotas), default=None)


def _list_folders(root: Path) -> Iterator[Path]:
    """In a container the mount is our own cgroup, so the deeper folders do not exist."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        lines = ["0::/"]
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            yield from (mount / each for each in (own, *own.parents))
