"""The Python value of a stored sample: what `Dataset` gives, and a `Joint`'s `target`.

| Field | Value |
|---|---|
| `IntField`, `FloatField` | An `int` or a `float`. |
| `JSONField` | The parsed JSON, such as a string. |
| `NDArrayField`, `TorchTensorField` | An array or a tensor. |
| `BytesField` | An array for .npy or .npz files, a PIL image for image files, or else uint8s. |

An `RGBImageField` has no parser here: its samples go to the kernels.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ffcv_bridge.beton.reading.files import is_array_file, parse_array, parse_as_pillow, parse_json
from ffcv_bridge.beton.reading.format import ARRAY_TYPES, FieldType
from ffcv_bridge.beton.reading.images import is_image_file
from ffcv_bridge.beton.reading.storage import StoredField

Parser = Callable[[bytes], object]  # Any exception means an unreadable sample.

_INSPECTED_SAMPLES = 16  # So many decide whether a `BytesField` holds images, arrays or bytes.


def holds_numbers(field: StoredField) -> bool:
    """Whether the values are the field's `metadata`."""
    return field.written_as in (FieldType.IntField, FieldType.FloatField)


def choose_parser(field: StoredField) -> Parser | None:
    """Return the function from a sample's bytes to its value, if the field has one."""
    if field.written_as is FieldType.JSONField:
        return parse_json
    if field.written_as is FieldType.BytesField:
        return _choose_for_files(field)
    if field.written_as not in ARRAY_TYPES:
        return None
    parse = partial(_parse_dense, field.format.dtype, field.format.shape)
    return parse if field.written_as is FieldType.NDArrayField else partial(_parse_tensor, parse)


def _choose_for_files(field: StoredField) -> Parser:
    """Decide for the whole field, so that a damaged file is reported, not returned as bytes."""
    for index in range(min(len(field.metadata), _INSPECTED_SAMPLES)):
        if is_array_file(content := field.read_bytes(index)):
            return parse_array
        if is_image_file(content):
            return parse_as_pillow
    return partial(_parse_dense, np.dtype(np.uint8), (-1,))


def _parse_dense(dtype: np.dtype, shape: tuple[int, ...], content: bytes) -> np.ndarray:
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _parse_tensor(parse: Parser, content: bytes) -> torch.Tensor:
    return torch.from_numpy(parse(content))
