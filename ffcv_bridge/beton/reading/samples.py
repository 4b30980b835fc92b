"""Reads one sample at a time, outside any epoch. RGB JPEG, PNG and raw images are lazy."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from ffcv_bridge.adapters.calling.conversion import apply_header
from ffcv_bridge.beton.reading.checks import JPEG
from ffcv_bridge.beton.reading.files import load_image, parse_as_pillow
from ffcv_bridge.beton.reading.images import JPEG_FORMATS, open_image
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.beton.reading.values import Parser, choose_parser, holds_numbers
from ffcv_bridge.compiler.codegen.executable import SourceImage
from ffcv_bridge.compiler.kernels.jpeg.files import scan
from ffcv_bridge.compiler.kernels.png.images import decode_png
from ffcv_bridge.lazy.image import make_lazy
from ffcv_bridge.lazy.nodes import Node, find_pixel_format, make_spec
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import Damaged, PipelineError, describe_exception
from ffcv_bridge.utils.trees import Header

_Value = TypeVar("_Value")


class SampleReader:
    """Reads the values of one field, as `values.py` defines them. Damage raises `DataError`."""

    def __init__(self, field: StoredField) -> None:
        self.field = field

    def read(self, index: int) -> Any:
        field = self.field
        if holds_numbers(field):
            return field.metadata[index].item()
        if field.holds_images:
            return make_lazy(self._read_image(index, field.read_checked(index)))
        if self._parser is parse_as_pillow:
            return self._read_image_file(index, field.read_checked(index))
        return self._parse(self._parser, index, field.read_checked(index))

    def _read_image_file(self, index: int, content: bytes) -> Image.Image:
        opened = self._parse(open_image, index, content)
        node = None
        if opened.mode == "RGB" and opened.format in JPEG_FORMATS:
            node = self._find_jpeg(index, content, opened.size[::-1])
        elif opened.mode == "RGB" and (png := decode_png(content, opened)):
            node = Node.of_pixels(png.pixels)
        if node is None:
            return self._parse(partial(load_image, opened), index, content)
        return apply_header(make_lazy(node), Header(opened.format, opened.info))

    def _read_image(self, index: int, content: bytes) -> Node:
        height, width, mode = self.field.metadata[["height", "width", "mode"]][index].item()
        memory = np.frombuffer(content, np.uint8)
        if mode != JPEG:
            return Node.of_pixels(memory[: height * width * 3].reshape(height, width, 3))
        if node := self._find_jpeg(index, content, (height, width)):
            return node
        source = SourceImage(
            memory, (height, width), find_pixel_format(3), len(content), verifies=True
        )
        try:
            return Node.of_pixels(Node.start(source, make_spec("pil", "uint8", 3)).keep())
        except Damaged as damage:
            raise self.field.refuse(index, str(damage)) from None

    def _find_jpeg(self, index: int, content: bytes, size: tuple[int, int]) -> Node | None:
        """Return a JPEG that is not decoded yet, if the index or a scan shows that it is sound."""
        entries = self.field.look_up(np.array([index]))
        if entries and not self.field.unverified[index] and (table := entries.copy_table(0)):
            return Node.of_jpeg(np.frombuffer(content + table, np.uint8), len(content), size)
        scanned = scan(content)
        return Node.of_jpeg(*scanned) if scanned and scanned.size == size else None

    @cached_property
    def _parser(self) -> Parser:
        if parser := choose_parser(self.field):
            return parser
        raise refuse_custom_fields(self.field.path)

    def _parse(self, parse: Callable[[bytes], _Value], index: int, content: bytes) -> _Value:
        try:
            return parse(content)
        except MemoryError:
            raise
        except Exception as error:
            raise self.field.refuse(index, describe_exception(error)) from error


def refuse_custom_fields(path: str) -> PipelineError:
    return PipelineError(
        f"{path} has a field of a custom type, which only its own decoder can read.",
        remedy="Use a Loader with custom_fields= instead of a Dataset.",
    )
