"""The task that takes each sample through a run of kernels, on all threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.dataset.checks import JPEG
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.errors import TransformError
from ffcv_bridge.ir.samples import find_kind, name_dtype, to_array
from ffcv_bridge.ir.spec import SampleSpec
from ffcv_bridge.kernels.geometry.taps import Filter
from ffcv_bridge.kernels.jpeg._jpeg import DECODE
from ffcv_bridge.kernels.jpeg.decode import decode_viewport
from ffcv_bridge.kernels.vm.frame import FRAME, RESULT, Status, read_message, set_sources
from ffcv_bridge.kernels.vm.machine import Program
from ffcv_bridge.runtime.batch import InFlightBatch, Pending, Task
from ffcv_bridge.workers.array_refs import ArrayRef

_BYTES_PER_PART = 1 << 20  # Handing a thread less takes longer than the work itself.
_REMEDIES = {
    Status.CROP_TOO_LARGE: (
        "is smaller than the crop, at {height} x {width} pixels. "
        "Resize it first, or pass pad_if_needed=True."
    ),
    Status.EMPTY: "would be left with no pixels. Check this step's settings.",
    Status.OUT_OF_MEMORY: "needs more memory than there is, at {height} x {width} pixels.",
}


@dataclass(frozen=True)
class StoredImages:
    """Images that come from the file."""

    field: StoredField

    def point_at(self, batch: InFlightBatch, frames: np.ndarray) -> Any:
        """Set the frames' sources. Returns what must stay alive while they are in use."""
        assert batch.pages is not None
        metadata, extents = self.field.metadata[batch.indices], self.field.extents
        addresses = batch.pages.locate(extents.pointers[batch.indices])
        set_sources(frames, addresses, metadata["height"], metadata["width"], 3, 1)
        frames["jpeg_size"] = extents.sizes[batch.indices] * (metadata["mode"] == JPEG)
        frames["verify"] = self.field.unverified[batch.indices]
        return batch.pages

    def report(self, batch: InFlightBatch, frames: np.ndarray) -> None:
        """Note which samples are sound, and hand the damaged ones to the job."""
        self.field.unverified[batch.indices[frames["verify"] == 0]] = False
        failed = np.flatnonzero(frames["status"])
        if not len(failed):
            return
        # Whatever the complaint, the cause may be metadata that gives the wrong size.
        probes = np.zeros(len(frames), FRAME)
        self.point_at(batch, probes)
        probes = probes[failed]
        _make_decoding_program().run(probes)
        for row, probe in zip(failed.tolist(), probes, strict=True):
            if Status.DAMAGED in (probe["status"], frames[row]["status"]):
                cause = read_message(probe) or read_message(frames[row])
                batch.damaged[row] = self.field.refuse(batch.indices[row], cause)


@cache
def _make_decoding_program() -> Program:
    return Program([decode_viewport(decoder=DECODE, fast=0, filter=Filter.NONE)])


@dataclass(frozen=True)
class VerifyFirst:
    """Reads each JPEG once ourselves before a custom decoder does, which may ignore errors."""

    images: StoredImages
    decoder: Task

    def run(self, batch: InFlightBatch) -> Any:
        if self.images.field.unverified[batch.indices].any():
            frames = np.zeros(len(batch.indices), FRAME)
            self.images.point_at(batch, frames)
            frames["verify"] *= frames["jpeg_size"] > 0
            frames["jpeg_size"] *= frames["verify"]
            program = _make_decoding_program()
            batch.resolve(batch.spread(lambda rows: program.run(frames[rows]), lambda _: None))
            self.images.report(batch, frames)
        return self.decoder.run(batch)


@dataclass(frozen=True)
class GivenImages:
    """Images of `spec` that come from the step at `site`."""

    site: str
    spec: SampleSpec

    @property
    def is_planar(self) -> bool:
        """Whether they are expected to lie in memory as CHW. Others are copied to make them."""
        spec = self.spec
        return spec.layout == "chw" and spec.channels > 1 and not spec.output.wants_interleaved

    def point_at(self, batch: InFlightBatch, frames: np.ndarray, value: Any) -> Any:
        pixel = self.spec.channels, self.spec.dtype.itemsize
        if isinstance(value, list):
            images = [self._lay_out(batch, row, each, 0) for row, each in enumerate(value)]
            addresses = [image.ctypes.data for image in images]
            heights, widths = zip(*(image.shape[:2] for image in images), strict=True)
            set_sources(frames, addresses, heights, widths, *pixel)
            return images
        array = self._lay_out(batch, 0, value, 1)
        addresses = array.ctypes.data + array[0].nbytes * np.arange(len(frames))
        set_sources(frames, addresses, array.shape[1], array.shape[2], *pixel)
        return array

    def _lay_out(self, batch: InFlightBatch, row: int, value: Any, batch_axes: int) -> np.ndarray:
        """Check a sample or a batch, and return it without gaps, with channels as its last axis."""
        dtype = name_dtype(self.spec.dtype)
        found = getattr(value, "mode", None) if find_kind(value) == "pil" else None
        if find_kind(value) is not None and found in (None, "L", "RGB", self.spec.pil_mode):
            array = to_array(value)
            found = f"{array.dtype} of shape {array.shape[batch_axes:]}"
            if array.ndim == batch_axes + 2:
                array = array[..., None]
            elif array.ndim == batch_axes + 3 and self.spec.layout == "chw":
                array = np.moveaxis(array, -3, -1)
            is_image = array.dtype == dtype and array.size and array.ndim == batch_axes + 3
            has_rows = not batch_axes or len(array) == len(batch.indices)
            if is_image and has_rows and array.shape[-1] == self.spec.channels:
                if self.is_planar:
                    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, -1, -3)), -3, -1)
                return np.ascontiguousarray(array)
        raise TransformError(
            f"{self.site}: its result for sample {batch.indices[row]} is "
            f"{found or type(value).__name__}, but the next step was compiled for {dtype} images "
            f"with {self.spec.channels} channels, as it returned at first. Make it return one "
            "kind of image, as Decode does if it is given a mode, or pass compile=False."
        )


@dataclass(frozen=True)
class Output:
    """Results that are HWC arrays or, if `dtype` is one of torch's, CHW tensors."""

    channels: int
    dtype: Any
    interleaved: bool
    size: tuple[int, int] | None  # None if it takes a dry run to find out.

    def make_room(self, batch: InFlightBatch, results: np.ndarray) -> Any:
        """Give each result a destination. Returns the batch, or a list if sizes differ."""
        if self.size is not None:
            length = math.prod(self.size) * self.channels * self.dtype.itemsize
            memory = batch.resources.buffers.take_bytes(len(results) * length)
            results["destination"] = memory.ctypes.data + length * np.arange(len(results))
            return self._view(memory, 0, len(results), *self.size)
        sizes = np.stack([results["height"], results["width"]], axis=1)
        if (failed := sizes[:, 0] == 0).any():  # They fail before they come to be stored.
            sizes[failed] = (1, 1) if failed.all() else sizes[~failed][0]
        lengths = sizes[:, 0] * sizes[:, 1] * (self.channels * self.dtype.itemsize)
        offsets = lengths.cumsum() - lengths
        memory = batch.resources.buffers.take_bytes(int(lengths.sum()))
        results["destination"] = memory.ctypes.data + offsets
        if (sizes == sizes[0]).all():
            return self._view(memory, 0, len(results), *sizes[0].tolist())
        places = zip(offsets.tolist(), sizes.tolist(), strict=True)
        return [self._view(memory, offset, 1, *size)[0] for offset, size in places]

    def _view(self, memory: np.ndarray, offset: int, count: int, height: int, width: int) -> Any:
        is_tensor = isinstance(self.dtype, torch.dtype)
        shape = (self.channels, height, width) if is_tensor else (height, width, self.channels)
        return ArrayRef(offset, (count, *shape), self.dtype, self.interleaved).view(memory)


@dataclass(frozen=True)
class RunProgram:
    """Returns a batch or, if there are several outputs, a tuple of them."""

    source: Any  # StoredImages or GivenImages.
    program: Program
    sites: Sequence[str]  # For each instruction.
    outputs: tuple[Output, ...]
    quantile: float = 0.0  # See `FRAME`.

    def run(self, batch: InFlightBatch, *inputs: Any) -> Pending:
        frames = np.zeros(len(batch.indices), FRAME)
        results = np.zeros((len(frames), len(self.outputs)), RESULT)
        frames["key"], frames["quantile"] = batch.keys, self.quantile
        frames["results"] = results.ctypes.data + results.strides[0] * np.arange(len(frames))
        sources = self.source.point_at(batch, frames, *inputs)
        if not all(each.size for each in self.outputs):
            self.program.dry_run(frames)
        values = [each.make_room(batch, results[:, n]) for n, each in enumerate(self.outputs)]

        def run_rows(rows: slice) -> Any:
            self.program.run(frames[rows])
            return sources, results, values  # So that they outlive the kernels, come what may.

        def finish(_: Any) -> Any:
            if isinstance(self.source, StoredImages):
                self.source.report(batch, frames)
            for row in np.flatnonzero(frames["status"]).tolist():
                if row not in batch.damaged:
                    raise self._explain_failure(batch.indices[row], frames[row])
            return values[0] if len(values) == 1 else tuple(values)

        pixels = int(frames["stride"] @ frames["y"]["source"])
        pixels += sum(getattr(value, "nbytes", 0) for value in values)
        return batch.spread(run_rows, finish, most_parts=2 + pixels // _BYTES_PER_PART)

    def _explain_failure(self, index: int, frame: np.void) -> TransformError:
        remedy = _REMEDIES[Status(frame["status"])]
        text = remedy.format(height=frame["y"]["size"], width=frame["x"]["size"])
        return TransformError(f"{self.sites[frame['instruction']]}: sample {index} {text}")
