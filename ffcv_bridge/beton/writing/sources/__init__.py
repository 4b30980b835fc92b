"""Opens what `write` is given, as a lazy stream of records."""

import os
from collections.abc import Sequence
from pathlib import Path

from ffcv_bridge.beton.writing.records import Source
from ffcv_bridge.beton.writing.sources.datasets import open_dataset
from ffcv_bridge.beton.writing.sources.folders import open_class_folders
from ffcv_bridge.beton.writing.sources.hugging_face import is_hugging_face, open_hugging_face
from ffcv_bridge.beton.writing.sources.metadata import find_metadata, open_metadata
from ffcv_bridge.lazy.datasets import find_original


def open_source(source: object, fields: Sequence[str] | None = None) -> Source:
    source = find_original(source)
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        if files := find_metadata(root := Path(source), fields):
            return open_metadata(root, files)
        return open_class_folders(root, fields)
    if is_hugging_face(source):
        return open_hugging_face(source, fields)
    return open_dataset(source, fields)
