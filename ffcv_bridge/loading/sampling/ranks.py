"""Finds this process's rank in a distributed job, and its share of the CPU cores."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

from ffcv_bridge.utils.cores import count_cores, read_quota

# For each MPI library, the variables with its processes on this machine and on all machines.
_MPI_SIZES = (
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the shells of `sbatch` and `salloc` from here.


class _Tasks(NamedTuple):
    """The processes that MPI or `srun` started. Each is a rank, or starts several itself."""

    here: int
    total: int


def count_group_ranks() -> int:
    """Return the size of the process group, or 0 if there is none."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if has_group else 0


def find_rank() -> tuple[int, int] | None:
    """Return the rank and world size, from the process group or else the launcher's variables."""
    if size := count_group_ranks():
        return torch.distributed.get_rank(), size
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
    tasks = _find_mpi_tasks() or _find_slurm_tasks() or _Tasks(1, 1)
    declared = _read_number("LOCAL_WORLD_SIZE") or _read_number("LOCAL_SIZE")  # Or DeepSpeed's.
    if declared and "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun counts only its own ranks.
        return declared * tasks.here
    if declared:
        return declared
    spawned = (find_rank() or (0, 1))[1] // tasks.total  # By each task.
    if spawned <= 1:
        return tasks.here
    return tasks.here * min(spawned, torch.cuda.device_count() or spawned)


def _find_mpi_tasks() -> _Tasks | None:
    for here, total in _MPI_SIZES:
        if count := _read_number(here):
            return _Tasks(count, _read_number(total) or count)
    return None


def _find_slurm_tasks() -> _Tasks | None:
    """Outside a step of `srun`, Slurm's variables count tasks that nobody has started."""
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdigit() or int(step) >= _FIRST_SPECIAL_STEP:
        return None
    here = _read_for_node("SLURM_STEP_TASKS_PER_NODE") or _count_allocated_tasks()
    return _Tasks(
        here, _read_number("SLURM_STEP_NUM_TASKS") or _read_number("SLURM_NTASKS") or here
    )


def _count_allocated_tasks() -> int:
    evenly = -(-_read_number("SLURM_NTASKS") // (_read_number("SLURM_NNODES") or 1))
    listed = _read_for_node("SLURM_TASKS_PER_NODE") or _read_number("SLURM_NTASKS_PER_NODE")
    return listed or evenly or 1


def _count_slurm_cores() -> int:
    """Return the cores that Slurm gave our ranks on this node, or 0."""
    per_task = _read_number("SLURM_CPUS_PER_TASK")
    if (step := _find_slurm_tasks()) and not _find_mpi_tasks():  # MPI's step holds its daemons.
        return per_task * step.here or _read_number("SLURM_CPUS_ON_NODE")
    on_node = _read_for_node("SLURM_JOB_CPUS_PER_NODE") or _read_number("SLURM_CPUS_ON_NODE")
    return on_node or per_task * _count_allocated_tasks()


def _count_job_cores() -> int:
    """Return the total cores of all ranks on this machine, however each rank is pinned."""
    if allocated := _count_slurm_cores():
        return allocated
    own = os.sched_getaffinity(0)
    machine = max(os.cpu_count() or 1, len(own))
    try:  # The first process of a container has all of the container's cores.
        listed = re.findall(r"Cpus_allowed:\s*(\S+)", Path("/proc/1/status").read_text())
        mask = int(listed[0].replace(",", ""), 16)
    except (OSError, IndexError):
        return machine
    return min(mask.bit_count(), machine) if all(mask >> core & 1 for core in own) else machine


def _read_for_node(name: str) -> int:
    """Return this node's entry in one of Slurm's lists, such as "8(x2),4", or 0."""
    counts = [
        int(count)
        for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, ""))
        for _ in range(int(nodes or 1))
    ]
    node = _read_number("SLURM_NODEID")
    return counts[node] if node < len(counts) else 0


def _read_number(name: str) -> int:
    """Return an environment variable's integer value, or 0."""
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0
