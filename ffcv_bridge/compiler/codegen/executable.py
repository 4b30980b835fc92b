"""A finished program, and how to run it on one image or on a batch."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import find_address, to_numpy_dtype
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.frame import FRAME, RESULT, Status, read_message, set_sources
from ffcv_bridge.compiler.kernels.vm.machine import Program
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import Damaged, SampleError, TransformError

# An HWC array; a contiguous CHW tensor; or a CHW tensor with HWC memory order.
ResultLayout = Literal["array", "tensor", "channels_last"]
Allocator = Callable[[int], np.ndarray]  # Returns that many uninitialised bytes.

_FAILURES = {
    Status.CROP_TOO_LARGE: (
        "is smaller than the crop, at {height} x {width} pixels.",
        "Resize it first, or pass pad_if_needed=True.",
    ),
    Status.DAMAGED: ("cannot be decoded.", "Make the dataset's index again."),
    Status.EMPTY: ("would be left with no pixels.", "Check this step's settings."),
    Status.OUT_OF_MEMORY: ("needs more memory than there is, at {height} x {width} pixels.", ""),
}


def _mirror(dtype: np.dtype) -> Any:
    """Return a ctypes type with the layout of `dtype`, in which each number is a uint64."""
    if dtype.names is None:
        return ctypes.c_char * dtype.itemsize if dtype.shape else ctypes.c_uint64
    fields = [(name, _mirror(dtype[name])) for name in dtype.names]
    return type("Record", (ctypes.Structure,), {"_fields_": fields})


# For one image, a frame and its result are a ctypes structure. NumPy's records are far slower.
_SingleFrame = _mirror(np.dtype([*FRAME.descr, ("result", RESULT)]))
_BLANK = bytes(_SingleFrame())


@dataclass(eq=False, slots=True)
class SourceImage:
    """One image as a program's input: densely packed pixels, or a JPEG."""

    memory: np.ndarray
    size: tuple[int, int]
    pixels: PixelFormat
    jpeg_size: int = 0  # Any bytes of `memory` after the JPEG are its seek table.
    verifies: bool = False  # The whole JPEG is checked for damage.

    @property
    def is_jpeg(self) -> bool:
        return self.jpeg_size > 0


def allocate_bytes(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


def _list_addresses(memory: np.ndarray, stride: int, count: int) -> np.ndarray:
    return np.arange(count) * stride + find_address(memory)


@dataclass(frozen=True)
class Output:
    """One of a program's results."""

    channels: int
    dtype: torch.dtype
    layout: ResultLayout
    size: d.Size  # None if only a dry run can determine it.

    def allocate(self, results: np.ndarray, allocator: Allocator) -> Any:
        """Set each `RESULT`'s destination. Returns the batch, or a list if sizes differ."""
        pixel_bytes = self.channels * self.dtype.itemsize
        if self.size is not None:
            length = math.prod(self.size) * pixel_bytes
            memory = allocator(len(results) * length)
            results["destination"] = _list_addresses(memory, length, len(results))
            return self._view(memory, len(results), *self.size)
        sizes = np.stack([results["height"], results["width"]], axis=1)
        if (failed := sizes[:, 0] == 0).any():  # These samples fail before they are stored.
            sizes[failed] = (1, 1) if failed.all() else sizes[~failed][0]
        lengths = sizes[:, 0] * sizes[:, 1] * pixel_bytes
        stops = lengths.cumsum()
        memory = allocator(int(stops[-1]))
        results["destination"] = memory.ctypes.data + stops - lengths
        if (sizes == sizes[0]).all():
            return self._view(memory, len(results), *sizes[0].tolist())
        parts = zip((stops - lengths).tolist(), stops.tolist(), sizes.tolist(), strict=True)
        return [self._view(memory[start:stop], 1, *size)[0] for start, stop, size in parts]

    def _view(self, memory: np.ndarray, count: int, height: int, width: int) -> Any:
        if self.layout == "array":
            return memory.view(self._numpy_dtype).reshape(count, height, width, self.channels)
        # NumPy's views cost far less than torch's, but it lacks bfloat16.
        is_bfloat16 = self.dtype == torch.bfloat16
        values = memory.view(np.int16 if is_bfloat16 else self._numpy_dtype)
        if self.layout == "tensor":
            values = values.reshape(count, self.channels, height, width)
        else:
            values = values.reshape(count, height, width, self.channels).transpose(0, 3, 1, 2)
        tensor = torch.from_numpy(values)
        return tensor.view(self.dtype) if is_bfloat16 else tensor

    @cached_property
    def _numpy_dtype(self) -> np.dtype:
        return to_numpy_dtype(self.dtype)


@dataclass(frozen=True)
class Executable:
    source: PixelFormat
    program: Program
    sites: Sequence[str]  # The site of each instruction's step.
    outputs: tuple[Output, ...]

    def __str__(self) -> str:
        return str(self.program)

    def apply(self, image: np.ndarray, key: int = 0, quantile: float = 0) -> Any:
        """Run on one HWC image, on this thread. Returns the result, or a tuple of several.

        Draws are seeded by `key`, unless `quantile` fixes them all. Raises `TransformError`.
        """
        channels = self.source.channels
        element = np.dtype(self.source.element)
        if image.shape[2:] != (channels,) or image.dtype != element or not image.size:
            raise ValueError(
                f"This program takes {element} HWC images with {channels} channels, "
                f"not {image.dtype} of shape {image.shape}."
            )
        memory = np.ascontiguousarray(image.transpose(2, 0, 1) if self.source.is_planar else image)
        height, width = image.shape[:2]
        launch = Launch(self, np.array([key], np.uint64), quantile)
        set_sources(launch.frames, memory.ctypes.data, height, width, channels, element.itemsize)
        results = tuple(batch[0] for batch in launch.allocate(allocate_bytes))
        self.program.run(launch.frames)
        if launch.frames["status"][0]:
            raise launch.explain_failure(0, "the image")
        return results[0] if len(results) == 1 else results

    def run_one(self, source: SourceImage, destination: int, arguments: bytes) -> None:
        """Write the one result to an address. The caller vouches for its size and the arguments.

        Raises `SampleError` or `Damaged`.
        """
        frame = _SingleFrame.from_buffer(bytearray(_BLANK + arguments))
        frame.result.destination = destination
        frame.y.source, frame.x.source = source.size
        frame.channels = channels = source.pixels.channels
        frame.pixel_size = pixel_size = channels * source.memory.itemsize
        frame.pixels = pixels = find_address(source.memory)
        frame.stride = source.size[1] * pixel_size
        frame.verify = source.verifies
        if source.jpeg_size:
            frame.jpeg_size = source.jpeg_size
            frame.seek_table = pixels + source.jpeg_size
            frame.seek_table_size = len(source.memory) - source.jpeg_size
        frame.arguments = ctypes.addressof(frame) + len(_BLANK)
        self._run_single(frame, is_dry=False)

    def measure(self, size: tuple[int, int], key: int) -> tuple[int, int]:
        """Return the size of the one result, by a dry run. Raises `SampleError`."""
        frame = _SingleFrame()
        frame.key = key
        frame.y.source, frame.x.source = size
        self._run_single(frame, is_dry=True)
        result = frame.result
        return result.height, result.width

    def _run_single(self, frame: ctypes.Structure, is_dry: bool) -> None:
        address = ctypes.addressof(frame)
        frame.results = address + FRAME.itemsize
        self.program.run_at(address, 1, is_dry)
        if frame.status:
            record = np.frombuffer(bytes(frame), FRAME, 1)[0]
            is_damaged = frame.status == Status.DAMAGED
            raise Damaged(read_message(record)) if is_damaged else self.explain_failure(record)

    def explain_failure(self, frame: np.void) -> SampleError:
        problem, remedy = _FAILURES[Status(frame["status"])]
        problem = problem.format(height=frame["y"]["size"], width=frame["x"]["size"])
        return SampleError(f"{self.sites[frame['instruction']]}: ", f" {problem}", remedy)


class Launch:
    """The frames for one run of a program, one per key. Keep this alive while they are in use."""

    def __init__(self, executable: Executable, keys: np.ndarray, quantile: float = 0) -> None:
        self._executable = executable
        self._results = np.zeros((len(keys), len(executable.outputs)), RESULT)
        self.frames = np.zeros(len(keys), FRAME)
        self.frames["key"] = keys
        self.frames["quantile"] = quantile
        self.frames["results"] = _list_addresses(self._results, self._results.strides[0], len(keys))

    def allocate(self, allocator: Allocator) -> list[Any]:
        """Return the batch that each output will be written to. Set the frames' sources first."""
        outputs = self._executable.outputs
        if not all(output.size for output in outputs):
            self._executable.program.dry_run(self.frames)
        return [output.allocate(self._results[:, n], allocator) for n, output in enumerate(outputs)]

    def explain_failure(self, row: int, sample: str) -> TransformError:
        return self._executable.explain_failure(self.frames[row]).name_sample(sample)
