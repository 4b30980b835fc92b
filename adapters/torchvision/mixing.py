"""Reader of v2's `MixUp` and `CutMix`. Their own code draws the parameters and mixes the labels."""

import sys
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import (
    ALTERED,
    NO_KERNEL,
    copy_with,
    inherits,
    name_exact_class,
    name_transform,
)
from ffcv_bridge.adapters.torchvision.settings import V2
from ffcv_bridge.compiler.ir.batch_mixes import MixerReading, MixLog
from ffcv_bridge.compiler.ir.descriptions import Declined


def read_mixer(transform: Any) -> MixerReading:
    name = name_exact_class(transform, V2)
    if name in ("Compose", "RandomApply", "RandomChoice", "RandomOrder"):
        # A composition never looks at its inputs, so it can pass a log from child to child.
        readings = list(map(_read_child, transform.transforms))
        recorder = copy_with(transform, transforms=[reading.recorder for reading in readings])
        return MixerReading(recorder, tuple(case for reading in readings for case in reading.cases))
    if name == "Identity":
        return MixerReading(lambda *inputs: inputs, ())
    if name not in ("CutMix", "MixUp"):
        is_altered = inherits(transform, "CutMix", "MixUp")
        raise Declined(ALTERED if is_altered else f"{NO_KERNEL} on a whole batch")
    if transform._labels_getter is not sys.modules[V2]._utils._parse_labels_getter("default"):
        raise Declined("it has a labels_getter, which a Joint does not need")
    return MixerReading(partial(_record, transform), (transform,))


def _read_child(child: object) -> MixerReading:
    try:
        return read_mixer(child)
    except Declined as declined:
        raise Declined(f"it contains {name_transform(child)}, and {declined}") from None


def _record(mixer: Any, log: MixLog, labels: torch.Tensor) -> tuple[MixLog, torch.Tensor]:
    draw = getattr(mixer, "make_params", None) or mixer._get_params  # Its name before 0.21.
    drawn = draw([torch.empty(log.shape, device="meta")])
    log.pair(np.roll(np.arange(len(log)), 1))
    if type(mixer).__name__ == "MixUp":
        log.blend(slice(None), weight := drawn["lam"])
    else:
        left, top, right, bottom = drawn["box"]
        weight = drawn["lam_adjusted"]
        log.paste(slice(None), top, bottom, left, right)
    return log, mixer._mixup_label(labels, lam=weight)
