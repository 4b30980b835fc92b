"""Reads one sample at a time, outside any epoch. RGB JPEG, PNG and raw images are lazy."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from ffcv_bridge.caching import cached_property
from ffcv_bridge.calling.conversion import apply_header
from ffcv_bridge.codegen.executable import Source
from ffcv_bridge.dataset.checks import JPEG
from ffcv_bridge.dataset.files import load_image, parse_as_pillow
from ffcv_bridge.dataset.images import open_image
from ffcv_bridge.dataset.png import decode_png
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.dataset.values import Parser, choose_parser, holds_numbers
from ffcv_bridge.errors import Damaged, PipelineError, describe_exception
from ffcv_bridge.kernels.jpeg.files import scan
from ffcv_bridge.lazy.image import make_lazy
from ffcv_bridge.lazy.nodes import Node, find_pixel_format, make_spec
from ffcv_bridge.trees import Header


class SampleReader:
    """Reads the values of one field, as `values.py` defines them. Damage raises `DataError`."""

    def __init__(self, field: StoredField) -> None:
        self.field = field

    @contextmanager
    def open(self, index: int) -> Iterator[Any]:
        """Yield the value. Damage in a lazy image shows when it is used, or else on exit."""
        field = self.field
        if holds_numbers(field):
            yield field.metadata[index].item()
            return
        parse = None if field.holds_images else self._parser
        content = field.read_checked(index)
        entries = field.look_up(np.array([index])) if parse in (None, parse_as_pillow) else None
        png = None
        scanned = None
        if parse is None:
            height, width, mode = field.metadata[["height", "width", "mode"]][index].item()
            is_jpeg = mode == JPEG
            header = Header(None, {})
        elif parse is parse_as_pillow:
            opened = self._parse(open_image, index, content)
            width, height = opened.size
            scanned = None if entries else scan(content)
            is_jpeg = bool(scanned or (entries and entries.heads["channels"][0] == 3))
            header = Header(opened.format, opened.info)
            png = decode_png(content, opened) if opened.mode == "RGB" else None
            if not (is_jpeg or png):
                yield self._parse(partial(load_image, opened), index, content)
                return
        else:
            yield self._parse(parse, index, content)
            return
        if png:
            memory = png.pixels.reshape(-1)
        elif scanned:
            memory = scanned.memory
        else:
            memory = np.frombuffer(content + (entries.copy_table(0) if entries else b""), np.uint8)
        verifies = is_jpeg and not scanned and bool(field.unverified[index])
        source = Source(
            memory, (height, width), find_pixel_format(3), len(content) * is_jpeg, verifies
        )
        with self._watch(index, source) as root:
            yield apply_header(make_lazy(root), header)

    @cached_property
    def _parser(self) -> Parser:
        if parser := choose_parser(self.field):
            return parser
        raise refuse_custom_fields(self.field.path)

    def _parse(self, parse: Parser, index: int, content: bytes) -> Any:
        try:
            return parse(content)
        except MemoryError:
            raise
        except Exception as error:
            raise self.field.refuse(index, describe_exception(error)) from error

    @contextmanager
    def _watch(self, index: int, source: Source) -> Iterator[Node]:
        root = Node.start(source, make_spec("pil", "uint8", 3))
        try:
            yield root
        except Exception:
            if damage := _find_damage(root, source, has_failed=True):
                raise self.field.refuse(index, damage) from None
            raise
        if damage := _find_damage(root, source, has_failed=False):
            raise self.field.refuse(index, damage)
        self.field.unverified[index] = False


def _find_damage(root: Node, source: Source, has_failed: bool) -> str | None:
    """The code may have caught the error, not used the pixels, or failed on a wrong size."""
    if source.damage is None and (source.verifies or has_failed):
        with suppress(Damaged):
            root.keep()
    return source.damage


def refuse_custom_fields(path: str) -> PipelineError:
    return PipelineError(
        f"{path} has a field of a custom type, which only its own decoder can read.",
        remedy="Use a Loader with custom_fields= instead of a Dataset.",
    )
