"""Finds out what becomes of the pixels in a compiled Dataset, by reading a few of its samples."""

import itertools
from typing import Any

import torch
from torch.utils.data import DataLoader

from ffcv_bridge.lazy.log import Log
from ffcv_bridge.lazy.scope import scope
from ffcv_bridge.utils.explanation import Plan, PlannedStep

_SAMPLES = 32


def explain_dataset(dataset: Any) -> Plan:
    """Return what was compiled in the first samples, and which calls needed their pixels.

    They are read in a forked worker, so that the Dataset opens no file and draws no number here.
    """
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=1,
        collate_fn=lambda _: scope.log,
        worker_init_fn=lambda _: setattr(scope, "log", Log()),
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    log = [Log(), *itertools.islice(loader, _SAMPLES)][-1]
    name = type(dataset).__name__
    own = PlannedStep("sample", name, "python", "its samples", log.summarise())
    return Plan((own, *log.list_steps("sample", name)))
