"""Opens what `write` is given, as a lazy stream of records."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ffcv_bridge.writing.records import Source
from ffcv_bridge.writing.sources.datasets import open_dataset
from ffcv_bridge.writing.sources.folders import open_class_folders
from ffcv_bridge.writing.sources.hugging_face import is_hugging_face, open_hugging_face


def open_source(source: Any, fields: Sequence[str] | None = None) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        return open_class_folders(Path(source))
    return open_hugging_face(source, fields) if is_hugging_face(source) else open_dataset(source)
