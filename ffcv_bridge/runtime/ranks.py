"""This process's place among those of a distributed job."""

import os

import torch

from ffcv_bridge.runtime.threads import count_cores


def find_rank() -> tuple[int, int] | None:
    """Return the rank and the number of ranks. A launcher tells them before there is a group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, ranks = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(ranks)) if rank.isdigit() and ranks.isdigit() else None


def count_own_cores() -> int:
    """This rank's share of the cores that it may use."""
    return max(count_cores() // max(_count_local_ranks(), 1), 1)


def _count_local_ranks() -> int:
    if (told := os.environ.get("LOCAL_WORLD_SIZE", "")).isdigit():
        return int(told)
    if int(os.environ.get("SLURM_NTASKS", 1)) > 1:  # Each task is bound to its share already.
        return 1
    ranks = (find_rank() or (0, 1))[1]
    return ranks if ranks == 1 else min(ranks, torch.cuda.device_count() or ranks)
