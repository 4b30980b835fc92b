"""Calls a transform that mixes the samples of a batch, and their labels."""

from typing import Any

import torch

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.ir.samples import to_tensor


class Mixing:
    """Calls a batch mixer. Takes and returns a pair: an NCHW tensor, and its labels."""

    def __init__(self, transform: Any) -> None:
        self.__wrapped__ = transform

    def __call__(self, batches: tuple[torch.Tensor, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = batches[0], to_tensor(batches[1]).to(batches[0].device)
        if not labels.is_floating_point() and labels.shape[1:] in ((), (1,)):
            labels = labels.reshape(-1).long()  # Else FFCV's (N, 1) would mix as soft labels.
        adapter = find_adapter(self.__wrapped__)
        adapter.check_mixing(self.__wrapped__, labels)
        dtype, count = images.dtype, len(images)
        images = images if dtype.is_floating_point else images.float()
        # The middle sample of an odd batch has no partner, so it is paired with its own copy.
        is_odd = count % 2 == 1 and adapter.mixes_in_pairs
        if is_odd:
            rows = [*range(count // 2 + 1), *range(count // 2, count)]
            images, labels = images[rows], labels[rows]
        result = self.__wrapped__(images, labels)
        if not (isinstance(result, list | tuple) and len(result) == 2):
            raise TypeError("a batch mixer must return the images and the labels")
        images, labels = result
        if is_odd:
            rows = [row for row in range(count + 1) if row != count // 2]
            images, labels = images[rows], labels[rows]
        return images if dtype.is_floating_point else images.round_().to(dtype), labels
