"""Reader of `Mixup`. Its own code draws the parameters and mixes the labels."""

import sys
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import ALTERED, copy_with, name_exact_class
from ffcv_bridge.compiler.ir.batch_mixes import MixerReading, MixLog
from ffcv_bridge.compiler.ir.descriptions import Declined

_MODULE = "timm.data.mixup"


def read_mixup(mixer: object) -> MixerReading:
    if name_exact_class(mixer, _MODULE) != "Mixup":
        raise Declined(ALTERED)
    # These three methods do all the work on pixels, and return the weights for the labels.
    recorder = copy_with(
        mixer,
        _mix_batch=partial(_record_batch, mixer),
        _mix_elem=partial(_record_each, mixer, False),
        _mix_pair=partial(_record_each, mixer, True),
    )
    cases = (copy_with(mixer, mix_prob=1.0, switch_prob=odds) for odds in (0.0, 1.0))
    return MixerReading(recorder, tuple(cases))


def _record_batch(mixer: Any, log: MixLog) -> float:
    weight, cuts = mixer._params_per_batch()
    if weight == 1:
        return weight
    log.pair(np.arange(len(log))[::-1])
    if cuts:
        return _record_cut(mixer, log, slice(None), weight)
    log.blend(slice(None), weight)
    return weight


def _record_each(mixer: Any, draws_per_pair: bool, log: MixLog) -> torch.Tensor:
    partners = np.arange(len(log))[::-1]
    weights, cuts = mixer._params_per_elem(len(log) // 2 if draws_per_pair else len(log))
    log.pair(partners)
    is_mixed = weights != 1
    blended = np.flatnonzero(is_mixed & ~cuts)
    for rows in (blended, partners[blended]) if draws_per_pair else (blended,):
        log.blend(rows, weights[blended])
    for row in np.flatnonzero(is_mixed & cuts).tolist():
        changed = [row, partners[row]] if draws_per_pair else row
        weights[row] = _record_cut(mixer, log, changed, weights[row])
    weights = np.concatenate([weights, weights[::-1]]) if draws_per_pair else weights
    return torch.tensor(weights, dtype=log.dtype, device=log.device)[:, None]


def _record_cut(mixer: Any, log: MixLog, rows: object, weight: float) -> float:
    """Draw and paste a box. Returns the weight for the labels."""
    box, weight = sys.modules[_MODULE].cutmix_bbox_and_lam(
        log.shape, weight, ratio_minmax=mixer.cutmix_minmax, correct_lam=mixer.correct_lam
    )
    log.paste(rows, *box)
    return weight
