"""Reads what `Image.open` knows of a file besides its pixels, which our decoders leave out."""

from collections.abc import Iterable
from dataclasses import dataclass

from ffcv_bridge.beton.reading.images import open_image
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.utils.trees import Header, WithHeader


@dataclass(frozen=True)
class HeaderReader:
    field: StoredField
    mode: str | None  # The mode that `Decode` converts to.
    keeps_format: bool  # Pillow's operations pass on `info`, but not `format`.

    def attach(self, samples: Iterable[object], indices: Iterable[int]) -> list[WithHeader]:
        pairs = zip(samples, indices, strict=True)
        return [WithHeader((sample, self._read(index))) for sample, index in pairs]

    def _read(self, index: int) -> Header:
        content = self.field.read_bytes(index)
        image = open_image(content)
        if image.format == "PNG" and "exif" not in image.info and b"eXIf" in content:
            image.load()  # The chunk may follow the pixels.
        if self.mode not in (None, image.mode):
            image.info.pop("transparency", None)  # It describes the file's own mode.
            return Header(None, image.info)
        return Header(image.format if self.keeps_format else None, image.info)
