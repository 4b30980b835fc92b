"""Tasks that change a batch's format: array or list, NumPy or torch, HWC or CHW, and device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from ffcv_bridge.adapters.calling.torch_state import one_torch_thread, threads_for
from ffcv_bridge.compiler.ir.samples import find_kind, guess_layout, name_dtype, to_array, to_tensor
from ffcv_bridge.compiler.ir.spec import CPU, SampleSpec
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import KEEPING_CLASS_IDS, TransformError, describe_exception
from ffcv_bridge.utils.trees import copy_sample

_WORTH_SPREADING = 1 << 20  # Bytes.
_ONE_KIND_REMEDY = (
    f"Make it return one kind of image, as Decode does if it is given a mode. {KEEPING_CLASS_IDS}"
)

Collating = Literal["always", "if_alike", "never"]  # Samples that are not collated stay a list.


class _Unlike(TransformError):
    """The samples of a batch differ in size or type."""


@dataclass(frozen=True)
class Arrange(Task):
    """Converts samples of spec `before` to one batch of spec `after`, copying only if needed."""

    site: str
    before: SampleSpec
    after: SampleSpec
    casts: bool = False  # If False, values keep their dtype, even if it differs from `before`.
    collates: Collating = "always"

    def run(self, batch: InFlightBatch, value: object) -> object:
        if self._keeps_memory:
            if type(value) is torch.Tensor and value.is_cpu and value.is_contiguous():
                return value
            if type(value) is np.ndarray and value.flags.c_contiguous:
                return to_tensor(value)
        return self._arrange(batch, value)

    @cached_property
    def _keeps_memory(self) -> bool:
        """Whether the result for a contiguous batch on the CPU is a tensor of the same memory."""
        before = self.before
        after = self.after
        return (
            before.kind is not None
            and (after.kind, after.device) == ("tensor", CPU)
            and (before.layout, len(before.shape)) == (after.layout, len(after.shape))
            and not (self.casts or self.collates == "never" or before.encoding == "float16_bits")
            and not (after.output.is_ragged or self._wants_channels_last)
        )

    @property
    def _wants_channels_last(self) -> bool:
        return self.after.output.torch_image == "channels_last" and self.after.layout == "chw"

    @one_torch_thread()
    def _arrange(self, batch: InFlightBatch, value: Any) -> object:
        if self.after.output.is_ragged and self.before.kind is None:
            return list(value)
        if self.after.output.is_ragged:
            return [self._detach(batch, sample) for sample in value]
        if self.before.kind is None and self.before.is_batch:
            return value
        is_list = isinstance(value, list)
        allows_lists = self.collates != "always"
        if self.collates == "never" or (is_list and self.before.is_batch and allows_lists):
            return self._convert_each(batch, value)
        if is_list and not self.before.is_batch:
            try:
                value = self._collate(batch, value)
            except _Unlike as error:
                if allows_lists:
                    return self._convert_each(batch, value)
                raise TransformError(error.problem, remedy=error.remedy) from None
        return value if self.before.kind is None else self._convert(batch, value)

    def _convert_each(self, batch: InFlightBatch, samples: Iterable[object]) -> list[object]:
        """Return a list of the samples, each as it would be in a batch of its own."""
        if self.before.kind is None:
            return list(samples)
        results: list[object] = []
        for row, sample in enumerate(samples):
            sample = sample if isinstance(sample, torch.Tensor) else to_array(sample)
            results.append(self._convert(batch.select([row]), sample[None])[0])
        return results

    def _convert(self, batch: InFlightBatch, value: object) -> np.ndarray | torch.Tensor:
        self._check(batch, value)
        if self.after.kind == "numpy":
            array = self._move_axes(to_array(value))
            dtype = self.after.dtype if self.casts or self.before.is_declared else array.dtype
            if array.dtype == dtype and array.flags.c_contiguous:
                return array
            return _fill(batch, batch.resources.buffers.take(array.shape, dtype), array)
        return self._arrange_tensor(batch, to_tensor(value))

    def _check(self, batch: InFlightBatch, value: Any) -> None:
        """Raise if this batch differs from the probe samples in a way that the conversion needs."""
        before = self.before
        after = self.after
        if find_kind(value) is None:
            found = f"a {type(value).__name__}"
        else:
            shape = tuple(value.shape[1:])
            ranks = (len(before.shape), len(after.shape))
            moves_axes = ranks[0] != ranks[1] or {before.layout, after.layout} == {"hwc", "chw"}
            fits = len(shape) == ranks[0] and (
                ranks[0] != 3
                or before.is_declared
                or guess_layout(shape, before.layout, before.channels) == before.layout
            )
            if ranks[0] > ranks[1]:
                fits = fits and shape[0 if before.layout == "chw" else 2] == 1
            reinterprets = before.encoding == "float16_bits" and after.encoding != "float16_bits"
            has_bits = name_dtype(value.dtype) == "int16" or not reinterprets
            if (fits or not moves_axes) and has_bits:
                return
            found = f"{name_dtype(value.dtype)} of shape {shape}"
        raise TransformError(
            f"{self.site}: its result for sample {batch.indices[0]} is {found}, but for the first "
            f"samples it was a {before}.",
            remedy=_ONE_KIND_REMEDY,
        )

    def _detach(self, batch: InFlightBatch, sample: object) -> torch.Tensor:
        """Copy a few boxes or labels, which would otherwise keep their batch's pixels alive."""
        tensor = to_tensor(sample)
        return self._send(batch, tensor.to(self._find_dtype(tensor), copy=True))

    def _find_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        return self.after.dtype if self.casts else tensor.dtype

    def _send(self, batch: InFlightBatch, tensor: torch.Tensor) -> torch.Tensor:
        return batch.resources.uploads.send(tensor, self.after.device, batch.resources.buffers)

    def _move_axes(self, value: Any) -> Any:
        layouts = self.before.layout, self.after.layout
        if len(self.before.shape) < len(self.after.shape):
            return value[:, None]
        if len(self.before.shape) > len(self.after.shape):
            return value.squeeze(1 if self.before.layout == "chw" else 3)
        if layouts in (("hwc", "chw"), ("chw", "hwc")):
            order = (0, 3, 1, 2) if self.after.layout == "chw" else (0, 2, 3, 1)
            return value.transpose(order) if isinstance(value, np.ndarray) else value.permute(order)
        return value

    def _arrange_tensor(self, batch: InFlightBatch, tensor: torch.Tensor) -> torch.Tensor:
        before = self.before
        after = self.after
        if before.encoding == "float16_bits" and after.encoding != "float16_bits":
            tensor = tensor.view(torch.float16)
        dtype = self._find_dtype(tensor)
        if before.is_batch and (before.kind, before.layout) == (after.kind, after.layout):
            interleaved = tensor.ndim == 4 and not tensor.is_contiguous()  # Keep its memory format.
        else:
            interleaved = self._wants_channels_last
        memory_format = torch.channels_last if interleaved else torch.contiguous_format
        tensor = self._send(batch, self._move_axes(tensor))
        if tensor.dtype == dtype and tensor.is_contiguous(memory_format=memory_format):
            return tensor
        if not tensor.is_cpu or tensor.requires_grad:
            return tensor.to(dtype).contiguous(memory_format=memory_format)
        shape = (tensor.movedim(1, 3) if interleaved else tensor).shape
        out = batch.resources.buffers.take(tuple(shape), dtype)
        return _fill(batch, out.movedim(3, 1) if interleaved else out, tensor)

    def _collate(self, batch: InFlightBatch, samples: list[Any]) -> object:
        """Collate as a DataLoader does, except that images and arrays make a NumPy array."""
        samples = [
            to_array(sample) if isinstance(sample, Image.Image) else sample for sample in samples
        ]
        self._check_alike(batch, samples)
        first = samples[0]
        if type(first) is dict:
            return {key: self._collate(batch, [sample[key] for sample in samples]) for key in first}
        if type(first) in (list, tuple):
            return tuple(self._collate(batch, list(part)) for part in zip(*samples, strict=True))
        if isinstance(first, np.ndarray) or (isinstance(first, torch.Tensor) and first.is_cpu):
            out = batch.resources.buffers.take((len(samples), *first.shape), first.dtype)
            return _fill(batch, out, samples)
        try:
            return default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise TransformError(
                f"{self.site}: its results cannot be made into a batch "
                f"({describe_exception(error)}).",
                remedy="Return images, arrays, tensors or numbers, or follow this step with "
                'wrap(list, input="list").',
            ) from error

    def _check_alike(self, batch: InFlightBatch, samples: list[object]) -> None:
        if _are_like_arrays(samples):
            return
        outlines = list(map(_outline, samples))
        for row, outline in enumerate(outlines):
            if outline != outlines[0]:
                raise _Unlike(
                    f"{self.site}: sample {batch.indices[0]} is {outlines[0]}, but sample "
                    f"{batch.indices[row]} is {outline}, and they are in one batch.",
                    remedy=f"{self._find_remedy(samples[0], samples[row])} Or follow this step "
                    'with wrap(f, input="list"), where f is `list` or a function that pads a list.',
                )

    def _find_remedy(self, first: object, other: object) -> str:
        shapes = [tuple(getattr(sample, "shape", ())) for sample in (first, other)]
        is_image = self.before.layout is not None or len(shapes[0]) == 3
        if not is_image or self.before.output.is_guessed:
            return "Give them one type and size."
        sides = slice(-2, None) if self.before.layout == "chw" else slice(2)
        if shapes[0][sides] == shapes[1][sides]:
            return _ONE_KIND_REMEDY
        return "Give them one type and size, with a Resize or a crop after this step."


def _are_like_arrays(samples: list[Any]) -> bool:
    """Recognises the usual batch far faster than a comparison of outlines would."""
    are_arrays = set(map(type, samples)) in ({np.ndarray}, {torch.Tensor})
    return are_arrays and len({(sample.dtype, sample.shape) for sample in samples}) == 1


def _outline(sample: Any) -> str:
    """Describe a sample. Those with the same outline can be collated."""
    if type(sample) is dict:
        return f"a dict of {', '.join(sorted(map(repr, sample)))}"
    if find_kind(sample) is not None:
        return f"{name_dtype(sample.dtype)} of shape {tuple(sample.shape)}"
    if isinstance(sample, list | tuple):
        return f"a sequence of {len(sample)}"
    return "a number" if isinstance(sample, int | float | np.number) else type(sample).__name__


def _fill(batch: InFlightBatch, out: Any, source: Any) -> Any:
    """Copy a batch, or a list of samples, to `out`. The pool shares a large copy."""

    @one_torch_thread()
    def copy_rows(rows: Any) -> None:
        if isinstance(source, list):
            for row in range(len(source))[rows]:
                out[row] = source[row]
        else:
            out[rows] = source[rows]

    # Threads must not add to one autograd graph at the same time.
    samples = source if isinstance(source, list) else []
    has_graph = any(getattr(sample, "requires_grad", False) for sample in samples)
    if out.nbytes < _WORTH_SPREADING or len(out) != len(batch.indices) or has_graph:
        copy_rows(slice(None) if out.ndim else ...)
    else:
        batch.spread(copy_rows).wait()
    return out


@dataclass(frozen=True)
class SqueezeSamples(Task):
    """FFCV's `Squeeze`, except that a batch of one keeps its batch axis."""

    axes: tuple[int, ...]

    def run(self, batch: InFlightBatch, value: object) -> object:
        return self.squeeze(value)

    def squeeze(self, value: Any) -> Any:
        if self.axes:
            return value.squeeze(self.axes if len(self.axes) > 1 else self.axes[0])
        return value.squeeze(tuple(axis for axis in range(1, value.ndim) if value.shape[axis] == 1))


@dataclass(frozen=True)
class TakeInput(Task):
    """The first step inside a stock FFCV loader, which has already made the batch."""

    spec: SampleSpec

    def run(self, batch: InFlightBatch) -> object:
        return batch.values.pop(TakeInput)


class Duplicate(Task):
    """Copies a batch for one branch, as any step may work in place."""

    def run(self, batch: InFlightBatch, value: object) -> object:
        if isinstance(value, np.ndarray):
            return _fill(batch, batch.resources.buffers.take(value.shape, value.dtype), value)
        with threads_for(value):
            return copy_sample(value)


@dataclass(frozen=True)
class GetItem(Task):
    """Takes one of the results of a task that makes several."""

    number: int

    may_overwrite = False

    def run(self, batch: InFlightBatch, values: tuple[object, ...]) -> object:
        return values[self.number]

    def __str__(self) -> str:
        return f"GetItem({self.number})"
