"""The task that runs a compiled program on each sample, using all threads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from ffcv_bridge.calling.torch_state import one_torch_thread
from ffcv_bridge.codegen.builder import ProgramBuilder
from ffcv_bridge.codegen.executable import Executable, Launch
from ffcv_bridge.codegen.inputs import lay_out
from ffcv_bridge.dataset.checks import JPEG
from ffcv_bridge.dataset.jpeg import IndexedJpeg
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.errors import SampleError, TransformError
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.samples import to_torch_dtype
from ffcv_bridge.ir.spec import SampleSpec
from ffcv_bridge.kernels.geometry.taps import Filter
from ffcv_bridge.kernels.jpeg._jpeg import DECODE
from ffcv_bridge.kernels.jpeg.decode import decode_viewport
from ffcv_bridge.kernels.lowering import PixelFormat
from ffcv_bridge.kernels.vm.frame import FRAME, Status, read_message, set_sources
from ffcv_bridge.kernels.vm.machine import Program
from ffcv_bridge.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.runtime.tasks.base import Placement, Task
from ffcv_bridge.tracing.fallback import Fallback

_BYTES_PER_PART = 1 << 20  # For less, handing work to a thread takes longer than the work itself.


@dataclass(frozen=True)
class StoredImages:
    """A program's input, when it reads images from the file."""

    field: StoredField

    def set_sources(self, batch: InFlightBatch, frames: np.ndarray) -> Any:
        """Set the frames' sources. Returns what must stay alive while they are in use."""
        assert batch.pages is not None
        metadata, extents = self.field.metadata[batch.indices], self.field.extents
        addresses = batch.pages.locate(extents.pointers[batch.indices])
        set_sources(frames, addresses, metadata["height"], metadata["width"], 3, 1)
        frames["jpeg_size"] = extents.sizes[batch.indices] * (metadata["mode"] == JPEG)
        frames["verify"] = self.field.unverified[batch.indices]
        if self.field.holds_jpegs and (entries := self.field.look_up(batch.indices)):
            frames["seek_table"] = entries.table_addresses
            frames["seek_table_size"] = entries.table_sizes
        return batch.pages, self.field

    def report(self, batch: InFlightBatch, frames: np.ndarray) -> None:
        """Record which samples are now verified, and add the damaged ones to `batch.damaged`."""
        self.field.unverified[batch.indices[frames["verify"] == 0]] = False
        failed = np.flatnonzero(frames["status"])
        if not len(failed):
            return
        # Any failure may come from metadata with the wrong size, so decode those samples whole.
        retries = np.zeros(len(frames), FRAME)
        self.set_sources(batch, retries)
        retries = retries[failed]
        _make_decoding_program().run(retries)
        for row, retry in zip(failed.tolist(), retries, strict=True):
            if Status.DAMAGED in (retry["status"], frames[row]["status"]):
                cause = read_message(retry) or read_message(frames[row])
                batch.damaged[row] = self.field.refuse(batch.indices[row], cause)


@cache
def _make_decoding_program() -> Program:
    return Program([decode_viewport(decoder=DECODE, fast=0, filter=Filter.NONE, is_result=0)])


@dataclass(frozen=True)
class VerifyFirst(Task):
    """Decodes each JPEG once to detect damage, before a custom decoder that may ignore errors."""

    images: StoredImages
    decoder: Task

    def run(self, batch: InFlightBatch) -> Any:
        if self.images.field.unverified[batch.indices].any():
            frames = np.zeros(len(batch.indices), FRAME)
            self.images.set_sources(batch, frames)
            frames["verify"] *= frames["jpeg_size"] > 0
            frames["jpeg_size"] *= frames["verify"]
            program = _make_decoding_program()
            batch.resolve(batch.spread(lambda rows: program.run(frames[rows]), lambda _: None))
            self.images.report(batch, frames)
        return self.decoder.run(batch)


@dataclass(frozen=True)
class MemoryImages:
    """A program's input, when it takes images of `spec` from the step at `site`."""

    site: str
    spec: SampleSpec

    @cached_property
    def pixels(self) -> PixelFormat:
        """The expected memory layout. Images with another layout are copied."""
        spec = self.spec
        is_planar = spec.layout == "chw" and spec.channels > 1 and not spec.output.wants_interleaved
        return PixelFormat(spec.channels, to_torch_dtype(spec.dtype), is_planar=is_planar)

    def set_sources(self, batch: InFlightBatch, frames: np.ndarray, value: Any) -> Any:
        pixel = self.spec.channels, self.spec.dtype.itemsize
        if isinstance(value, list):
            images = [
                each if type(each) is IndexedJpeg else self._lay_out(batch, row, each, None)
                for row, each in enumerate(value)
            ]
            addresses, heights, widths, jpeg_sizes, table_sizes = np.array(
                list(map(_describe_source, images))
            ).T
            set_sources(frames, addresses, heights, widths, *pixel)
            frames["jpeg_size"], frames["seek_table_size"] = jpeg_sizes, table_sizes
            frames["seek_table"] = addresses + jpeg_sizes
            return images
        array = self._lay_out(batch, 0, value, len(frames))
        addresses = array.ctypes.data + array[0].nbytes * np.arange(len(frames))
        set_sources(frames, addresses, array.shape[1], array.shape[2], *pixel)
        return array

    def find_misfit(self, sample: Any) -> SampleError | None:
        """Return the reason why the program cannot take the sample, if there is one."""
        try:
            if type(sample) is not IndexedJpeg:
                lay_out(sample, self.site, self.spec, self.pixels)
        except SampleError as misfit:
            return misfit.with_traceback(None)  # Its frames would keep the batch alive.
        return None

    def _lay_out(self, batch: InFlightBatch, row: int, value: Any, rows: int | None) -> np.ndarray:
        try:
            return lay_out(value, self.site, self.spec, self.pixels, rows)
        except SampleError as error:
            raise error.name_sample(f"sample {batch.indices[row]}") from None


def _describe_source(image: np.ndarray | IndexedJpeg) -> tuple[int, ...]:
    if isinstance(image, np.ndarray):
        return image.ctypes.data, *image.shape[:2], 0, 0
    address = np.frombuffer(image.content, np.uint8).ctypes.data
    return address, image.height, image.width, image.size, len(image.content) - image.size


@dataclass(frozen=True)
class RunProgram(Task):
    """Returns a batch or, if the program has several outputs, a tuple of them."""

    source: Any  # StoredImages or MemoryImages.
    executable: Executable
    fallbacks: Sequence[Fallback] = ()  # One for each output, or none.
    placement = Placement.POOL
    may_overwrite = False

    def run(self, batch: InFlightBatch, *inputs: Any) -> Pending:
        launch = Launch(self.executable, batch.keys)
        frames = launch.frames
        try:
            sources = self.source.set_sources(batch, frames, *inputs)
        except TransformError:
            if not (self.fallbacks and _has_rows(inputs[0], len(frames))):
                raise
            return self._run_with_misfits(batch, list(inputs[0]))
        results = launch.allocate(batch.resources.buffers.take_bytes)

        run_at, address = self.executable.program.run_at, frames.ctypes.data

        def run_rows(rows: slice) -> Any:
            run_at(address + rows.start * FRAME.itemsize, rows.stop - rows.start)
            return launch, sources, results  # Keeps them alive until the kernels finish.

        def finish() -> Any:
            if isinstance(self.source, StoredImages):
                self.source.report(batch, frames)
            for row in np.flatnonzero(frames["status"]).tolist():
                if row not in batch.damaged:
                    raise launch.explain_failure(row, f"sample {batch.indices[row]}")
            return results[0] if len(results) == 1 else tuple(results)

        size = int(frames["stride"] @ frames["y"]["source"])
        size += sum(getattr(result, "nbytes", 0) for result in results)
        return batch.spread_kernels(run_rows, finish, max_parts=2 + size // _BYTES_PER_PART)

    def _run_with_misfits(self, batch: InFlightBatch, samples: list[Any]) -> Pending:
        """Run the program on the samples that fit it, and the fallbacks on the others."""
        misfits = list(map(self.source.find_misfit, samples))
        fitting = [row for row, misfit in enumerate(misfits) if misfit is None]
        outputs = [list(samples) for _ in self.fallbacks]

        def fall_back(rows: slice) -> None:
            for row in filter(misfits.__getitem__, range(rows.start, rows.stop)):
                try:
                    with one_torch_thread():
                        for output, each in zip(outputs, self.fallbacks, strict=True):
                            output[row] = each.apply(
                                samples[row], int(batch.keys[row]), misfits[row]
                            )
                except SampleError as error:
                    raise error.name_sample(f"sample {batch.indices[row]}") from error.__cause__

        if fitting:
            part = replace(batch, indices=batch.indices[fitting], keys=batch.keys[fitting])
            task = replace(self, fallbacks=())
            results = batch.resolve(task.run(part, [samples[row] for row in fitting]))
            for output, result in zip(outputs, results if outputs[1:] else [results], strict=True):
                for row, sample in zip(fitting, result, strict=True):
                    output[row] = sample
        return batch.spread(fall_back, lambda _: tuple(outputs) if outputs[1:] else outputs[0])


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, list) or getattr(value, "shape", ())[:1] == (count,)


def make_image_reader(
    field: StoredField, site: str, reading: d.Reading = (), uses_fast_dct: bool = False
) -> RunProgram:
    """Return the task that decodes a field's images to HWC arrays."""
    builder = ProgramBuilder.start_decoding(uses_fast_dct).add(reading, site)
    return RunProgram(StoredImages(field), builder.finish())
