"""Samples that are not in the page cache are read ahead."""

import os

import numpy as np
import pytest

from ffcv_bridge.beton.reading.prefetching import Prefetcher

OFFSETS = np.arange(64) << 19
SIZES = np.full(64, 1 << 13)


def count_bytes_read():
    with open("/proc/self/io") as file:
        return int(next(line for line in file if line.startswith("read_bytes")).split()[1])


@pytest.fixture
def descriptor(tmp_path):
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        file.write(b"x" * (64 << 19))
        os.fsync(file.fileno())
        yield file.fileno()


def evict(descriptor, offset=0):
    os.posix_fadvise(descriptor, offset, 0, os.POSIX_FADV_DONTNEED)
    before = count_bytes_read()
    os.pread(descriptor, 1, (64 << 19) - 1)
    if count_bytes_read() == before:
        pytest.skip("this file system has no page cache that can be emptied")


@pytest.mark.parametrize(
    ("cached", "calls_before", "calls_after"),
    [(0, 1, 1), (40, 1, 1), (0, 500, 8)],
    ids=["none", "most", "none, after many hits"],
)
def test_ranges_that_are_not_cached_are_read_ahead(descriptor, cached, calls_before, calls_after):
    prefetch = Prefetcher(descriptor)
    for _ in range(calls_before):
        prefetch(lambda: (OFFSETS, SIZES))
    evict(descriptor, int(OFFSETS[cached]))

    for _ in range(calls_after):
        prefetch(lambda: (OFFSETS, SIZES))

    before = count_bytes_read()
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    assert all(os.pread(descriptor, 1 << 13, offset) for offset in OFFSETS.tolist())
    assert count_bytes_read() == before


def test_a_probe_whose_own_read_ends_at_once_is_a_miss(descriptor, monkeypatch):
    """Without the flag, each probe waits for its read, as if the disk had been that fast."""
    monkeypatch.setattr(os, "RWF_NOWAIT", 0)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    evict(descriptor)

    Prefetcher(descriptor)(lambda: (OFFSETS, SIZES))

    before = count_bytes_read()
    assert all(os.pread(descriptor, 1 << 13, offset) for offset in OFFSETS.tolist())
    assert count_bytes_read() == before


def test_a_python_that_cannot_probe_reads_ahead(descriptor, monkeypatch):
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    evict(descriptor)

    Prefetcher(descriptor)(lambda: (OFFSETS, SIZES))

    before = count_bytes_read()
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    assert all(os.pread(descriptor, 1 << 13, offset) for offset in OFFSETS.tolist())
    assert count_bytes_read() == before
