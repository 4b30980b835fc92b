"""Finds this process's rank in a distributed job, and its share of the CPU cores."""

import math
import os
import re
from pathlib import Path

import torch

from ffcv_bridge.cores import count_cores, read_quota


def find_rank() -> tuple[int, int] | None:
    """Return the rank and world size, from the process group or else the launcher's variables."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, ranks = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(ranks)) if rank.isdigit() and ranks.isdigit() else None


def count_own_cores() -> int:
    """Return this rank's share of the cores.

    A rank that is pinned to its own cores uses those. Otherwise the ranks divide the job's cores.
    """
    ranks = _count_local_ranks()
    pools = [_count_job_cores(), read_quota()] if ranks > 1 else []
    return max(min([count_cores(), *(pool // ranks for pool in pools if pool)]), 1)


def _count_local_ranks() -> int:
    declared = _read_number("LOCAL_WORLD_SIZE") or _read_number("OMPI_COMM_WORLD_LOCAL_SIZE")
    if declared:
        return declared
    if _read_number("SLURM_NTASKS") > 1:
        return _count_slurm_tasks()
    ranks = (find_rank() or (0, 1))[1]
    return ranks if ranks == 1 else min(ranks, torch.cuda.device_count() or ranks)


def _count_slurm_tasks() -> int:
    """Return the number of tasks on this node. Slurm lists all nodes' counts, as in "8(x2),4"."""
    if os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ:
        return 1  # The batch script itself, which has the cores of all tasks.
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    counts = [
        int(count)
        for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or "")
        for _ in range(int(nodes or 1))
    ]
    if (node := _read_number("SLURM_NODEID")) < len(counts):
        return counts[node]
    evenly = math.ceil(_read_number("SLURM_NTASKS") / (_read_number("SLURM_NNODES") or 1))
    return _read_number("SLURM_NTASKS_PER_NODE") or evenly


def _count_job_cores() -> int:
    """Return the total cores of all ranks on this machine, however each rank is pinned."""
    by_task = _read_number("SLURM_CPUS_PER_TASK") * max(_count_slurm_tasks(), 1)
    if allocated := by_task or _read_number("SLURM_CPUS_ON_NODE"):
        return allocated
    own = os.sched_getaffinity(0)
    machine = max(os.cpu_count() or 1, len(own))
    try:  # The first process of a container has all of the container's cores.
        listed = re.findall(r"Cpus_allowed:\s*(\S+)", Path("/proc/1/status").read_text())
        mask = int(listed[0].replace(",", ""), 16)
    except (OSError, IndexError):
        return machine
    return min(mask.bit_count(), machine) if all(mask >> core & 1 for core in own) else machine


def _read_number(name: str) -> int:
    """Return an environment variable's integer value, or 0."""
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0
