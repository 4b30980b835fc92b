"""How many cores a rank takes. Large machines are simulated."""

import os

import pytest

from ffcv_bridge import cores
from ffcv_bridge.cores import read_quota
from ffcv_bridge.sampling import ranks

SLURM = {"SLURM_NTASKS": "16", "SLURM_NNODES": "2"}
BATCH = {"ENVIRONMENT": "BATCH", "SLURM_NTASKS": "8", "SLURM_TASKS_PER_NODE": "8"}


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
    ],
)
def test_a_rank_takes_its_share(monkeypatch, environment, affinity, quota, expected):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 112)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(5000, 5000 + affinity)))
    for module in (ranks, cores):
        monkeypatch.setattr(module, "read_quota", lambda: quota)

    assert ranks.count_own_cores() == expected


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
