"""Saved states of released versions resume at the same place in the same order.

`released.json` was recorded on release 5ea950d. Running this file as a script records it anew.
"""

import hashlib
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ffcv.loader import OrderOption
from torch.utils import data as samplers

from ffcv_bridge import Loader, write

RECORD = Path(__file__).with_name("released.json")
COUNT = 2000  # This many samples fill three pages.


class Patterns:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        y, x, channel = np.ogrid[:60, :68, :3]
        return ((y * 7 + x * x + channel * 85 + index) % 256).astype(np.uint8), index


ORDERS = {
    **{order.name: lambda order=order: {"order": order} for order in OrderOption},
    "a subset": lambda: {"order": OrderOption.QUASI_RANDOM, "indices": range(1900, 5, -3)},
    "a large seed": lambda: {"order": OrderOption.QUASI_RANDOM, "seed": 2**40 + 3},
    "RandomSampler": lambda: {"sampler": samplers.RandomSampler(range(COUNT))},
    "WeightedRandomSampler": lambda: {"sampler": samplers.WeightedRandomSampler([1, 2] * 9, 99)},
    "a generator": lambda: {
        "sampler": samplers.SubsetRandomSampler(range(99), torch.Generator().manual_seed(4))
    },
}


def make_loader(path, name):
    return Loader(path, 8, 2, **{"seed": 7, "pipelines": {"image": None}, **ORDERS[name]()})


def digest(batches):
    def list_arrays(value):
        if isinstance(value, tuple | list):
            return [array for part in value for array in list_arrays(part)]
        return [np.ascontiguousarray(value)]

    arrays = list_arrays(list(itertools.islice(batches, 5)))
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def record(path, name):
    loader = make_loader(path, name)
    first, batches = digest(loader), iter(loader)
    next(batches)
    return {"first": first, "state": loader.state_dict(), "rest": digest(batches)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write(Patterns(), path := tmp_path_factory.mktemp("released") / "patterns.beton", raw=True)
    return path


@pytest.mark.parametrize("name", ORDERS)
def test_batches_and_saved_states_are_those_of_the_release(path, name):
    expected, loader = json.loads(RECORD.read_text())[name], make_loader(path, name)

    assert digest(loader) == expected["first"]

    loader.load_state_dict(expected["state"])
    assert digest(loader) == expected["rest"]


if __name__ == "__main__":
    write(Patterns(), sys.argv[1], raw=True)
    lines = [f"{json.dumps(name)}: {json.dumps(record(sys.argv[1], name))}" for name in ORDERS]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
