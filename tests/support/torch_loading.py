"""Small Datasets, and shorthands for comparing a compiled one with the plain one."""

import io
import multiprocessing
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from ffcv_bridge import compile
from ffcv_bridge.compiler.codegen.executable import Executable
from support.tracing import assert_equal, make_photo


def encode(image=None, format="JPEG", **options):
    (image or make_photo()).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def list_jpegs(count=12):
    return [encode(make_photo(100 - 3 * number, 40 + 2 * number)) for number in range(count)]


class Mapped(Dataset):
    """Applies a function to each item."""

    def __init__(self, items, function):
        self.items = items
        self.function = function

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.function(self.items[index])


def open_photos(function, count=12):
    return Mapped(list_jpegs(count), lambda file: function(Image.open(io.BytesIO(file))))


def read_epochs(dataset, epochs=1, loader_class=DataLoader, **arguments):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(3)
    loader = loader_class(dataset, **{"batch_size": 4} | arguments)
    return [batch for _ in range(epochs) for batch in loader]


@contextmanager
def count_programs():
    """Count the programs that run in this process and in its forks."""
    count = multiprocessing.Value("q", 0)
    run_one = Executable.run_one

    def run_counted(*arguments):
        with count.get_lock():
            count.value += 1
        return run_one(*arguments)

    with mock.patch.object(Executable, "run_one", run_counted):
        yield count


def assert_same_batches(dataset, has_images=True, **arguments):
    """Return the batches of the compiled Dataset. Kernels must have made its images."""
    expected = read_epochs(dataset, **arguments)
    with count_programs() as programs:
        actual = read_epochs(compile(dataset), **arguments)
    assert expected
    assert_equal(actual, expected)
    assert programs.value >= len(actual) * has_images
    return actual


def list_blocks(pid=None):
    """Return the inodes of the blocks that a process has mapped."""
    with open(f"/proc/{pid or psutil.Process().pid}/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:ffcv-bridge" in line}


def is_in_block(value):
    address = value.data_ptr() if torch.is_tensor(value) else value.ctypes.data
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "memfd:ffcv-bridge" in line]
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)
