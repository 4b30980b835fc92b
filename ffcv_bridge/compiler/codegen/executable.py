"""A finished program, and how to run it on one image or on a batch."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import find_address, to_numpy_dtype
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.expressions import count_arguments
from ffcv_bridge.compiler.kernels.vm.frame import FRAME, RESULT, Status, read_message, set_sources
from ffcv_bridge.compiler.kernels.vm.machine import Program
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import Damaged, SampleError, TransformError

# An HWC array; a contiguous CHW tensor; or a CHW tensor with HWC memory order.
ResultLayout = Literal["array", "tensor", "channels_last"]
Allocator = Callable[[int], np.ndarray]  # Returns that many uninitialised bytes.

_LARGEST_ARGUMENT = 1 << 24  # Kernels multiply sizes and offsets without checking for overflow.
_FAILURES = {
    Status.CROP_TOO_LARGE: (
        "is smaller than the crop, at {height} x {width} pixels.",
        "Resize it first, or pass pad_if_needed=True.",
    ),
    Status.DAMAGED: ("cannot be decoded.", "Make the dataset's index again."),
    Status.EMPTY: ("would be left with no pixels.", "Check this step's settings."),
    Status.OUT_OF_MEMORY: ("needs more memory than there is, at {height} x {width} pixels.", ""),
}


def _locate(*path: str) -> int:
    """Return the index of a field of the frame, in 64-bit words."""
    dtype = FRAME
    offset = 0
    for name in path:
        offset += dtype.fields[name][1]  # type: ignore[index]
        dtype = dtype[name]
    return offset // 8


# For one image, a frame and its result are a ctypes array: NumPy's records would take far longer.
_RESULT = FRAME.itemsize // 8
_BLANK = bytes(FRAME.itemsize + RESULT.itemsize)
_HEIGHT, _WIDTH, _PIXELS, _STRIDE = (
    _locate(*path) for path in [("y", "source"), ("x", "source"), ("pixels",), ("stride",)]
)
_CHANNELS, _PIXEL_SIZE, _JPEG_SIZE, _VERIFY, _RESULTS, _KEY, _ARGUMENTS, _STATUS = map(
    _locate,
    ["channels", "pixel_size", "jpeg_size", "verify", "results", "key", "arguments", "status"],
)
_SEEK_TABLE = _locate("seek_table")
_SEEK_TABLE_SIZE = _locate("seek_table_size")


@lru_cache
def _find_words_type(size: int) -> Any:
    return ctypes.c_uint64 * (size // 8)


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

    def describe(self, words: Any) -> None:
        """Make this the source of a frame."""
        channels = self.pixels.channels
        pixel_size = channels * self.memory.itemsize
        words[_HEIGHT], words[_WIDTH] = self.size
        words[_CHANNELS] = channels
        words[_PIXEL_SIZE] = pixel_size
        words[_PIXELS] = find_address(self.memory)
        words[_STRIDE] = self.size[1] * pixel_size
        if self.jpeg_size:
            words[_JPEG_SIZE] = self.jpeg_size
            words[_SEEK_TABLE] = words[_PIXELS] + self.jpeg_size
            words[_SEEK_TABLE_SIZE] = len(self.memory) - self.jpeg_size
        words[_VERIFY] = self.verifies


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

    @cached_property
    def argument_count(self) -> int:
        return count_arguments(self.program.instructions)

    def apply(
        self, image: np.ndarray, key: int = 0, arguments: Sequence[float] = (), quantile: float = 0
    ) -> Any:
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
        launch = Launch(self, np.array([key], np.uint64), arguments, quantile)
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
        content = _BLANK + arguments
        words = _find_words_type(len(content)).from_buffer_copy(content)
        source.describe(words)
        words[_ARGUMENTS] = ctypes.addressof(words) + len(_BLANK)
        words[_RESULT + 2] = destination
        self._run_words(words, is_dry=False)

    def measure(self, size: tuple[int, int], key: int) -> tuple[int, int]:
        """Return the size of the one result, by a dry run. Raises `SampleError`."""
        words = _find_words_type(len(_BLANK))()
        words[_KEY], words[_HEIGHT], words[_WIDTH] = key, *size
        self._run_words(words, is_dry=True)
        return words[_RESULT], words[_RESULT + 1]

    def _run_words(self, words: Any, is_dry: bool) -> None:
        address = ctypes.addressof(words)
        words[_RESULTS] = address + 8 * _RESULT
        self.program.run_at(address, 1, is_dry)
        if words[_STATUS]:
            frame = np.frombuffer(words, FRAME, 1)[0]
            is_damaged = frame["status"] == Status.DAMAGED
            raise Damaged(read_message(frame)) if is_damaged else self.explain_failure(frame)

    def explain_failure(self, frame: np.void) -> SampleError:
        problem, remedy = _FAILURES[Status(frame["status"])]
        problem = problem.format(height=frame["y"]["size"], width=frame["x"]["size"])
        return SampleError(f"{self.sites[frame['instruction']]}: ", f" {problem}", remedy)


class Launch:
    """The frames for one run of a program, one per key. Keep this alive while they are in use."""

    def __init__(
        self,
        executable: Executable,
        keys: np.ndarray,
        arguments: Sequence[float] = (),
        quantile: float = 0,
    ) -> None:
        self._executable = executable
        self._arguments = np.array(arguments, np.float64)
        is_valid = all(abs(argument) < _LARGEST_ARGUMENT for argument in arguments)
        if len(arguments) != executable.argument_count or not is_valid:
            raise ValueError(
                f"This program takes {executable.argument_count} arguments, each of a magnitude "
                f"below {_LARGEST_ARGUMENT:,}, not {list(arguments)}."
            )
        self.frames = frames = np.zeros(len(keys), FRAME)
        self._results = results = np.zeros((len(keys), len(executable.outputs)), RESULT)
        frames["key"] = keys
        if quantile:
            frames["quantile"] = quantile
        if len(arguments):
            frames["arguments"] = find_address(self._arguments)
        frames["results"] = _list_addresses(results, results.strides[0], len(keys))

    def allocate(self, allocator: Allocator) -> list[Any]:
        """Return the batch that each output will be written to. Set the frames' sources first."""
        outputs = self._executable.outputs
        if not all(output.size for output in outputs):
            self._executable.program.dry_run(self.frames)
        return [output.allocate(self._results[:, n], allocator) for n, output in enumerate(outputs)]

    def explain_failure(self, row: int, sample: str) -> TransformError:
        return self._executable.explain_failure(self.frames[row]).name_sample(sample)
