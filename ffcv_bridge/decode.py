"""`Decode`: the step that reads a field's samples as images, arrays, JSON or numbers."""

from dataclasses import dataclass

from ffcv_bridge.errors import PipelineError

_MODES = (None, "1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "I;16", "F")
_MODE_REMEDY = f"Use one of {_MODES}."


@dataclass(frozen=True, eq=False)
class Decode:
    """The first step of a list. It gives each sample's value, as a torch Dataset would.

    A `JSONField` gives parsed JSON, and an `IntField` or a `FloatField` a Python number. A
    `BytesField` may hold image files of any size in Pillow's formats, or .npy or .npz files.

    Args:
        mode: A Pillow mode to convert each image to, such as `"RGB"` or `"L"`. By default values
            arrive as stored: 16 bits stay 16 bits, and a palette image gives its indices.
    """

    mode: str | None = None

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise PipelineError(f"Decode has no mode {self.mode!r}.", remedy=_MODE_REMEDY)
