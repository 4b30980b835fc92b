"""Calls a transform that mixes the samples of a batch, and their labels."""

from typing import Any

import torch

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.batch_mixes import MixLog
from ffcv_bridge.compiler.ir.samples import to_tensor

_Mixed = tuple[Any, torch.Tensor]  # The images or their `MixLog`, and the labels.


def convert_labels(labels: Any) -> torch.Tensor:
    """Return a batch of labels as a mixer takes it."""
    labels = to_tensor(labels)
    if not labels.is_floating_point() and labels.shape[1:] in ((), (1,)):
        return labels.reshape(-1).long()  # Else FFCV's (N, 1) would mix as soft labels.
    return labels


class Mixing:
    """Calls a batch mixer. Takes and returns a pair: an NCHW tensor, and its labels."""

    def __init__(self, transform: Any) -> None:
        self.__wrapped__ = transform

    def __call__(self, batches: tuple[torch.Tensor, Any]) -> _Mixed:
        images = batches[0]
        labels = convert_labels(batches[1]).to(images.device)
        adapter = find_adapter(self.__wrapped__)
        count = len(images)
        adapter.check_mixing(self.__wrapped__, labels)
        if count % 2 == 0 or not adapter.mixes_in_pairs:
            return self._mix(images, labels, None)
        # The middle sample of an odd batch has no partner, so it is paired with its own copy.
        images, labels = self._mix(images, _repeat_row(labels, count // 2), count // 2)
        return images, _drop_row(labels, count // 2)

    def _mix(self, images: torch.Tensor, labels: torch.Tensor, repeated: int | None) -> _Mixed:
        """Call the mixer. It gets the image in row `repeated` twice, like that image's label."""
        dtype = images.dtype
        images = images if dtype.is_floating_point else images.float()
        images = images if repeated is None else _repeat_row(images, repeated)
        result = self.__wrapped__(images, labels)
        if not (isinstance(result, list | tuple) and len(result) == 2):
            raise TypeError("a batch mixer must return the images and the labels")
        images, labels = result
        images = images if repeated is None else _drop_row(images, repeated)
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)  # A value beyond them would wrap around.
            images = images.round_().clamp_(limits.min, limits.max).to(dtype)
        return images, labels


class RecordMixing(Mixing):
    """Leaves the images alone, and returns a `MixLog` in their place. Raises `Declined`."""

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self._recorder = find_adapter(transform).read_mixer(transform).recorder

    def _mix(self, images: torch.Tensor, labels: torch.Tensor, repeated: int | None) -> _Mixed:
        shape = len(images) + (repeated is not None), *images.shape[1:]
        dtype = images.dtype if images.dtype.is_floating_point else torch.float32
        log, labels = self._recorder(MixLog(shape, dtype, images.device), labels)
        if repeated is not None:
            log.drop_copy(repeated)
        return log, labels


def _repeat_row(batch: torch.Tensor, row: int) -> torch.Tensor:
    return batch[[*range(row + 1), *range(row, len(batch))]]


def _drop_row(batch: torch.Tensor, row: int) -> torch.Tensor:
    return batch[[other for other in range(len(batch)) if other != row]]
