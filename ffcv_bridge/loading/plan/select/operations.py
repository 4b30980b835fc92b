"""Describes the FFCV operations that our kernels run faster, with identical pixels."""

from typing import Any

import numpy as np
from ffcv import transforms

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH
from ffcv_bridge.compiler.ir.samples import to_tensor


def read_ffcv_operation(operation: Any) -> d.Reading | None:
    """Return the operation's reading for a uint8 RGB image, or None if it has none."""
    if isinstance(operation, transforms.RandomHorizontalFlip):
        return d.sometimes(float(operation.flip_prob), d.Flip(False))
    if isinstance(operation, transforms.RandomTranslate) and operation.padding in range(1 << 16):
        fill = np.broadcast_to(operation.fill, 3).astype(np.uint8).tolist()
        top, left = (e.integer(-int(operation.padding), int(operation.padding)) for _ in "yx")
        return (d.Crop(d.Box(HEIGHT, WIDTH, top, left), d.Border(fill=tuple(fill))),)
    if isinstance(operation, transforms.NormalizeImage):
        table = operation.lookup_table
        return (d.LookUpTable(lambda image: to_tensor(table[image.numpy(), np.arange(3)])),)
    return None
