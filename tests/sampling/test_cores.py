"""How many cores a rank takes. Large machines are simulated."""

import os

import pytest
import torch
from support.loading import make_loader

from ffcv_bridge import loader
from ffcv_bridge.loading.sampling import ranks
from ffcv_bridge.utils import cores
from ffcv_bridge.utils.cores import read_quota

SLURM = {"SLURM_NTASKS": "16", "SLURM_NNODES": "2", "SLURM_STEP_ID": "0"}
BATCH = {"ENVIRONMENT": "BATCH", "SLURM_NTASKS": "8", "SLURM_TASKS_PER_NODE": "8"}
EIGHT_BY_EIGHT = {**BATCH, "SLURM_CPUS_PER_TASK": "8"}
SALLOC = {
    **EIGHT_BY_EIGHT,
    "ENVIRONMENT": "",
    "SLURM_STEP_ID": "4294967290",
    "SLURM_STEP_TASKS_PER_NODE": "1",
}
MPI_DAEMON = {
    **EIGHT_BY_EIGHT,
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_TASKS_PER_NODE": "1",
    "SLURM_JOB_CPUS_PER_NODE": "64(x2)",
}


def torchrun(ranks):
    return {"LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_RUN_ID": "none"}


def spawned(ranks):
    """As with `mp.spawn`, which says only how many ranks there are on all machines."""
    return {"RANK": "0", "WORLD_SIZE": str(ranks)}


@pytest.mark.parametrize(
    ("environment", "affinity", "quota", "expected"),
    [
        ({}, 112, None, 112),
        ({}, 14, None, 14),
        ({"LOCAL_WORLD_SIZE": "8"}, 112, None, 14),
        ({"LOCAL_WORLD_SIZE": "8"}, 14, None, 14),
        ({"LOCAL_WORLD_SIZE": "8"}, 56, None, 14),  # Bound to a NUMA node.
        ({"LOCAL_WORLD_SIZE": "8"}, 112, 32, 4),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_NTASKS": "1", "SLURM_CPUS_PER_TASK": "32"}, 32, None, 8),
        ({**SLURM, "LOCAL_WORLD_SIZE": "8", "SLURM_CPUS_PER_TASK": "14"}, 14, None, 14),
        ({**SLURM, "SLURM_CPUS_PER_TASK": "10"}, 112, None, 10),
        (SLURM, 112, None, 14),
        (SLURM, 14, None, 14),
        ({**SLURM, "SLURM_CPUS_ON_NODE": "32"}, 32, None, 4),
        ({**SLURM, "SLURM_TASKS_PER_NODE": "7(x2),2", "SLURM_NODEID": "2"}, 112, None, 56),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 112, None, 28),
        (BATCH, 8, None, 8),
        ({**BATCH, "SLURM_STEP_ID": "0"}, 112, None, 14),
        ({**EIGHT_BY_EIGHT, **torchrun(8)}, 64, None, 8),
        ({**EIGHT_BY_EIGHT, **torchrun(4), "SLURM_CPUS_ON_NODE": "64"}, 112, None, 16),
        ({**EIGHT_BY_EIGHT, **spawned(8)}, 64, None, 8),
        (SALLOC, 64, None, 64),
        ({**SALLOC, **torchrun(8)}, 64, None, 8),
        ({**SLURM, **torchrun(1)}, 112, None, 14),
        ({**SLURM, **torchrun(2), "SLURM_CPUS_PER_TASK": "14"}, 14, None, 7),
        ({**SLURM, **spawned(16)}, 112, None, 14),
        ({**SLURM, **spawned(16), "SLURM_NTASKS": "2"}, 112, None, 14),
        ({**MPI_DAEMON, "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 64, None, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", **torchrun(4)}, 112, None, 14),
        ({"MPI_LOCALNRANKS": "4", "PMI_SIZE": "8", **spawned(8)}, 112, None, 28),
        ({"LOCAL_SIZE": "4", **spawned(8)}, 112, None, 28),
    ],
)
def test_a_rank_takes_its_share(monkeypatch, environment, affinity, quota, expected):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 112)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(5000, 5000 + affinity)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    for module in (ranks, cores):
        monkeypatch.setattr(module, "read_quota", lambda: quota)

    assert ranks.count_own_cores() == expected


def test_the_default_follows_ranks_that_start_after_the_loader(data, monkeypatch):
    monkeypatch.setattr(loader, "count_own_cores", lambda: 1 if ranks.find_rank() else 2)
    early = make_loader(data.small, [lambda _: os.getpid()], num_workers=-1)
    for name, value in spawned(2).items():
        monkeypatch.setenv(name, value)

    assert early.num_workers == 2
    processes = {int(process) for batch, _ in early for process in batch}
    assert early.num_workers == len(processes) == 1


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        (
            "3:cpu,cpuacct:/docker/abc\n2:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "600000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            6,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_quotas_of_both_cgroup_versions_count(tmp_path, own, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert read_quota(tmp_path) == expected
