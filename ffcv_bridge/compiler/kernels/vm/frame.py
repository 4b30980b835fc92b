"""The frame: the record that holds one sample's state while kernels work on it.

The current image is a lazy *viewport*: a source, resampled to a `scaled` size, cropped to a window
and perhaps flipped. Geometric kernels only edit these numbers. Pixels are touched when the viewport
is rendered, and then only those that the window needs.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from ffcv_bridge.compiler.kernels.jpeg._jpeg import MESSAGE_SIZE

AXIS = np.dtype(
    [
        ("source", "i8"),  # Length of the source.
        ("scaled", "i8"),  # Its length after resampling. The next four are in these coordinates.
        ("origin", "i8"),  # The window starts here, and may reach outside the source.
        ("size", "i8"),
        ("start", "i8"),  # [start, stop) is the part of the window that shows the source;
        ("stop", "i8"),  # the rest is padding.
        ("flipped", "i8"),
        ("offset", "f8"),  # The part of the source that is resampled: where it starts,
        ("extent", "f8"),  # and its length.
    ]
)

MAX_VALUES, MAX_PICKS = 16, 32

FRAME = np.dtype(
    [
        ("y", AXIS),
        ("x", AXIS),
        ("channels", "i8"),
        ("pixel_size", "i8"),  # In bytes. Values are uint8 or float32.
        ("pixels", "i8"),  # Address of the source's first pixel, HWC, or of a JPEG.
        ("stride", "i8"),  # Bytes from one row of the source to the next.
        ("jpeg_size", "i8"),  # Zero unless the source is a JPEG that is still to be decoded.
        ("seek_table", "i8"),  # Address of the JPEG's seek table,
        ("seek_table_size", "i8"),  # and its size, which is zero if it has none.
        ("verify", "i8"),  # Whether to check the whole JPEG for damage. Cleared once that is done.
        ("kept", "i8", 6),  # The saved image that several results start from.
        ("results", "i8"),  # Address of an array with one RESULT per result.
        ("destination", "i8"),  # Address of the result that is being stored.
        ("scratch", "i8"),  # Address of this thread's scratch table.
        ("canvas", "i8"),  # The scratch slot that holds the source, if one does.
        ("key", "u8"),  # Seeds the draws: the sample's key for this epoch, or a fragment's.
        ("random", "u8"),  # State of the generator, reset for each instruction.
        ("quantile", "f8"),  # If nonzero, every draw gives this quantile. For the parity check.
        ("arguments", "i8"),  # Address of the program's run-time arguments, as float64s.
        ("values", "f8", MAX_VALUES),  # The most recently evaluated parameters.
        ("picks", "u1", MAX_PICKS),  # The options drawn by the enclosing choices.
        ("skip", "i8"),  # How many instructions to jump over.
        ("status", "i8"),
        ("instruction", "i8"),  # Index of the instruction that failed.
        ("message", f"S{MESSAGE_SIZE}"),
    ]
)
RESULT = np.dtype([("height", "i8"), ("width", "i8"), ("destination", "i8")])
MESSAGE_OFFSET = FRAME.itemsize - MESSAGE_SIZE


class Status(IntEnum):
    OK = 0
    DAMAGED = 1  # `message` has the details.
    CROP_TOO_LARGE = 2
    EMPTY = 3
    OUT_OF_MEMORY = 4


def set_sources(
    frames: np.ndarray, addresses: Any, height: Any, width: Any, channels: int, item_size: int
) -> None:
    """Point frames at contiguous HWC images."""
    frames["pixels"], frames["channels"] = addresses, channels
    frames["y"]["source"], frames["x"]["source"] = height, width
    frames["pixel_size"] = channels * item_size
    frames["stride"] = frames["x"]["source"] * (channels * item_size)


def read_message(frame: np.void) -> str:
    return frame["message"].partition(b"\0")[0].decode()
