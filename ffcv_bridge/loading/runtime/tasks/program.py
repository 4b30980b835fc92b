"""The task that runs a compiled program on each sample, using all threads."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.codegen.executable import Executable, Launch
from ffcv_bridge.compiler.codegen.inputs import lay_out
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import to_torch_dtype
from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.compiler.kernels.geometry.taps import Filter
from ffcv_bridge.compiler.kernels.jpeg._jpeg import DECODE
from ffcv_bridge.compiler.kernels.jpeg.decode import decode_viewport
from ffcv_bridge.compiler.kernels.jpeg.files import Scanned
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.frame import FRAME, Status, read_message, set_sources
from ffcv_bridge.compiler.kernels.vm.machine import Program
from ffcv_bridge.loading.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.loading.runtime.tasks.base import Placement, Task
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import SampleError


@dataclass(frozen=True)
class StoredImages:
    """A program's input, when it reads images from the file."""

    field: StoredField

    def set_sources(self, batch: InFlightBatch, frames: np.ndarray) -> tuple[int, object]:
        """Set the frames' sources. Returns about their bytes, and what must outlive their use."""
        field = self.field
        indices = batch.indices.astype(np.intp)
        addresses = batch.locate(field.extents.pointers)
        heights = field.metadata["height"][indices]
        widths = field.metadata["width"][indices]
        set_sources(frames, addresses, heights, widths, 3, 1)
        if field.holds_jpegs:
            frames["jpeg_size"] = field.jpeg_sizes[indices]
            frames["verify"] = field.unverified[indices]
            if entries := field.look_up(indices):
                frames["seek_table"] = entries.table_addresses
                frames["seek_table_size"] = entries.table_sizes
        return 3 * field.mean_pixels * len(frames), (batch.pages, field)

    def report(self, batch: InFlightBatch, frames: np.ndarray) -> list[int]:
        """Return the rows that failed, and add the damaged ones among them to `batch.damaged`."""
        if b"\1" in self.field.unverified[batch.indices].tobytes():  # A faster `any`.
            self.field.unverified[batch.indices[frames["verify"] == 0]] = False
        if not (failed := _list_failed(frames)):
            return []
        # Any failure may come from metadata with the wrong size, so decode those samples whole.
        retries = np.zeros(len(frames), FRAME)
        self.set_sources(batch, retries)
        retries = retries[failed]
        _make_decoding_program().run(retries)
        for row, retry in zip(failed, retries, strict=True):
            if Status.DAMAGED in (retry["status"], frames[row]["status"]):
                cause = read_message(retry) or read_message(frames[row])
                batch.damaged[row] = self.field.refuse(batch.indices[row], cause)
        return failed


def _list_failed(frames: np.ndarray) -> list[int]:
    return frames["status"].nonzero()[0].tolist()


@cache
def _make_decoding_program() -> Program:
    return Program([decode_viewport(decoder=DECODE, fast=0, filter=Filter.NONE, is_result=0)])


@dataclass(frozen=True)
class VerifyFirst(Task):
    """Decodes each JPEG once to detect damage, before a custom decoder that may ignore errors."""

    images: StoredImages
    decoder: Task

    def run(self, batch: InFlightBatch) -> object:
        if self.images.field.unverified[batch.indices].any():
            frames = np.zeros(len(batch.indices), FRAME)
            self.images.set_sources(batch, frames)
            frames["verify"] *= frames["jpeg_size"] > 0
            frames["jpeg_size"] *= frames["verify"]
            program = _make_decoding_program()
            batch.spread(lambda rows: program.run(frames[rows])).wait()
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

    def set_sources(
        self, batch: InFlightBatch, frames: np.ndarray, value: object
    ) -> tuple[int, object]:
        pixel = self.spec.channels, self.spec.dtype.itemsize
        if isinstance(value, list):
            images = [
                sample if type(sample) is Scanned else self._lay_out(batch, row, sample, None)
                for row, sample in enumerate(value)
            ]
            table = np.array(list(map(_describe_source, images)))
            addresses, heights, widths, jpeg_sizes, table_sizes = table.T
            set_sources(frames, addresses, heights, widths, *pixel)
            frames["jpeg_size"] = jpeg_sizes
            frames["seek_table_size"] = table_sizes
            frames["seek_table"] = addresses + jpeg_sizes
            return int(frames["stride"] @ heights), images
        array = self._lay_out(batch, 0, value, len(frames))
        addresses = array.ctypes.data + array[0].nbytes * np.arange(len(frames))
        set_sources(frames, addresses, array.shape[1], array.shape[2], *pixel)
        return array.nbytes, array

    def report(self, batch: InFlightBatch, frames: np.ndarray) -> list[int]:
        """Return the rows that failed."""
        return _list_failed(frames)

    def find_refusal(self, sample: object) -> SampleError | None:
        """Return the reason why the program cannot take the sample, if there is one."""
        try:
            if type(sample) is not Scanned:
                lay_out(sample, self.site, self.spec, self.pixels)
        except SampleError as refusal:
            return refusal.with_traceback(None)  # Its frames would keep the batch alive.
        return None

    def _lay_out(
        self, batch: InFlightBatch, row: int, value: object, rows: int | None
    ) -> np.ndarray:
        try:
            return lay_out(value, self.site, self.spec, self.pixels, rows)
        except SampleError as error:
            raise error.name_sample(f"sample {batch.indices[row]}") from None


def _describe_source(image: np.ndarray | Scanned) -> tuple[int, ...]:
    if isinstance(image, np.ndarray):
        return image.ctypes.data, *image.shape[:2], 0, 0
    return image.memory.ctypes.data, *image.size, image.length, len(image.memory) - image.length


@dataclass(frozen=True)
class RunProgram(Task):
    """Returns a batch or, if the program has several outputs, a tuple of them."""

    source: StoredImages | MemoryImages
    executable: Executable
    placement = Placement.POOL
    may_overwrite = False

    def run(self, batch: InFlightBatch, *inputs: object) -> Pending:
        launch = Launch(self.executable, batch.keys)
        frames = launch.frames
        size, sources = self.source.set_sources(batch, frames, *inputs)
        results = launch.allocate(batch.resources.buffers.take_bytes)
        size += sum(getattr(result, "nbytes", 0) for result in results)
        kept = launch, sources, results
        future = batch.resources.threads.submit_program(
            batch.serial, self.executable.program, frames, size, batch.stopped, kept
        )

        def finish() -> object:
            future.results(batch.stopped)
            for row in self.source.report(batch, frames):
                if row not in batch.damaged:
                    raise launch.explain_failure(row, f"sample {batch.indices[row]}")
            return results[0] if len(results) == 1 else tuple(results)

        return Pending(finish)


def make_image_reader(
    field: StoredField, site: str, reading: d.Reading = (), uses_fast_dct: bool = False
) -> RunProgram:
    """Return the task that decodes a field's images to HWC arrays."""
    builder = ProgramBuilder.start_decoding(uses_fast_dct).add(reading, site)
    return RunProgram(StoredImages(field), builder.finish())
