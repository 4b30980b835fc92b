"""The parity check of batch mixers.

The library draws for the kernel too, so no quantile is fixed: equal seeds must give equal batches.
"""

from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.adapters.calling.calls import Call, CallFailed, Chain
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.mixing import Mixing, RecordMixing
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.kernels.colour.mix_batch import mix_images
from ffcv_bridge.utils.errors import describe_exception

_PROBE_SHAPE = 6, 2, 37, 53
_SEEDS = range(4)


def check_mixer(
    mixer: object, dtype: torch.dtype, labels: torch.Tensor, known: dict[Any, str | None]
) -> None:
    """Raise `Declined` unless the kernel matches the mixer, on images of `dtype`.

    `labels` is an example of a batch of labels. `known` caches the results of earlier checks.
    """
    for case in (*find_adapter(mixer).read_mixer(mixer).cases, mixer):
        settings = {name: value for name, value in vars(case).items() if not name.startswith("_")}
        key = repr((type(case), settings, dtype, labels.dtype, labels.shape[1:]))
        if key not in known:
            known[key] = _find_difference(case, dtype, labels)
        if cause := known[key]:
            raise Declined(f"the installed {name_transform(case)} differs from our kernel: {cause}")


def _find_difference(mixer: object, dtype: torch.dtype, example: torch.Tensor) -> str | None:
    noise = np.random.default_rng(0).integers(0, 256, _PROBE_SHAPE, np.uint8)
    images = torch.from_numpy(noise if dtype == torch.uint8 else noise / 255).to(dtype)
    labels = torch.zeros(len(images), *example.shape[1:], dtype=example.dtype)
    labels[len(images) // 2 :] = 1
    chains = [Chain([Call(cls(mixer), Conversion())]) for cls in (Mixing, RecordMixing)]
    for seed in _SEEDS:
        try:
            expected, (log, weights) = (_call(chain, images, labels, seed) for chain in chains)
        except CallFailed as failed:
            return f"it raises {describe_exception(failed.__cause__ or failed)}"
        mix_images(actual := images.clone(), log.mixes, slice(None))
        if not _are_close(actual, expected[0]):
            return "its pixels are not the same"
        if not _are_close(weights, expected[1]):
            return "its labels are not the same"
    return None


def _call(chain: Chain, images: torch.Tensor, labels: torch.Tensor, seed: int) -> Any:
    with chain.preserving_rng_state():
        return chain.apply((images.clone(), labels.clone()), [seed])


def _are_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two batches of values up to white differ only in their rounding."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    limit = 2 * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    limit = 1 if actual.dtype == torch.uint8 else limit
    return bool((actual.double() - expected.double()).abs().max() <= limit)
