"""The frame: the record that holds one sample's state while kernels work on it.

The current image is a lazy *viewport*: a source, resampled to a `scaled` size, cropped to a window
and perhaps flipped. Geometric kernels only edit these numbers. Pixels are touched when the viewport
is rendered, and then only those that the window needs.
"""

from enum import IntEnum
from typing import Annotated, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ffcv_bridge.compiler.kernels.jpeg._jpeg import MESSAGE_SIZE
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers

MAX_VALUES = 16
MAX_PICKS = 32


class Axis(Protocol):
    source: int  # Length of the source.
    scaled: int  # Its length after resampling. The next four are in these coordinates.
    origin: int  # The window starts here, and may reach outside the source.
    size: int
    start: int  # [start, stop) is the part of the window that shows the source;
    stop: int  # the rest is padding.
    flipped: int
    offset: float  # The part of the source that is resampled: where it starts,
    extent: float  # and its length.


class Frame(Protocol):
    y: Axis
    x: Axis
    channels: int
    pixel_size: int  # In bytes. Values are uint8 or float32.
    pixels: int  # Address of the source's first pixel, HWC, or of a JPEG.
    stride: int  # Bytes from one row of the source to the next.
    jpeg_size: int  # Zero unless the source is a JPEG that is still to be decoded.
    seek_table: int  # Address of the JPEG's seek table,
    seek_table_size: int  # and its size, which is zero if it has none.
    verify: int  # Whether to check the whole JPEG for damage. Cleared once that is done.
    kept: Annotated[Integers, ("i8", 6)]  # The saved image that several results start from.
    results: int  # Address of an array with one RESULT per result.
    destination: int  # Address of the result that is being stored.
    scratch: int  # Address of this thread's scratch table.
    canvas: int  # The scratch slot that holds the source, if one does.
    allocations: int  # How many buffers the current instruction has allocated.
    key: np.uint64  # Seeds the draws: the sample's key for this epoch, or a fragment's.
    random: np.uint64  # State of the generator, reset for each instruction.
    quantile: float  # If nonzero, every draw gives this quantile. For the parity check.
    arguments: int  # Address of the program's run-time arguments, as float64s.
    values: Annotated[Floats, ("f8", MAX_VALUES)]  # The parameters evaluated last.
    picks: Annotated[Integers, ("u1", MAX_PICKS)]  # The enclosing choices' options.
    skip: int  # How many instructions to jump over.
    status: int
    instruction: int  # Index of the instruction that failed.
    message: Annotated[bytes, ("u1", MESSAGE_SIZE)]


def _make_dtype(record: type) -> np.dtype:
    """Return the NumPy record type that has the annotated fields of `record`."""
    fields = [
        (name, _make_dtype(Axis) if kind is Axis else getattr(kind, "__metadata__", [kind])[0])
        for name, kind in record.__annotations__.items()
    ]
    return np.dtype(fields)


FRAME = _make_dtype(Frame)
RESULT = np.dtype([("height", "i8"), ("width", "i8"), ("destination", "i8")])
MESSAGE_OFFSET = FRAME.itemsize - MESSAGE_SIZE


class Status(IntEnum):
    OK = 0
    DAMAGED = 1  # `message` has the details.
    CROP_TOO_LARGE = 2
    EMPTY = 3
    OUT_OF_MEMORY = 4


def set_sources(
    frames: np.ndarray,
    addresses: ArrayLike,
    height: ArrayLike,
    width: ArrayLike,
    channels: int,
    item_size: int,
) -> None:
    """Point frames at contiguous HWC images."""
    frames["pixels"] = addresses
    frames["channels"] = channels
    frames["y"]["source"], frames["x"]["source"] = height, width
    frames["pixel_size"] = channels * item_size
    frames["stride"] = frames["x"]["source"] * (channels * item_size)


def read_message(frame: np.void) -> str:
    return frame["message"].tobytes().partition(b"\0")[0].decode()
