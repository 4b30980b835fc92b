"""Reads every sample of a dataset, to find the damaged ones."""

import contextlib
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np

from ffcv_bridge.beton.reading.files import parse_image, parse_json
from ffcv_bridge.beton.reading.format import FieldType
from ffcv_bridge.beton.reading.storage import Storage, StoredField
from ffcv_bridge.loading.plan.probing import DatasetProber
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.runtime.tasks.decoders import ReadFiles
from ffcv_bridge.utils.cores import count_cores
from ffcv_bridge.utils.errors import DataError

_CHUNK_SIZE = 32  # Samples to check at a time. Each is fully decoded.


def verify(storage: Storage) -> Iterator[list[DataError]]:
    """Yield the errors of each sample in turn."""
    indices = np.arange(int(storage.reader.num_samples))
    fields = list(storage.fields.values())
    readers = list(filter(None, map(_find_reader, fields)))
    with closing(Resources(count_cores(), 0)) as resources:
        prober = DatasetProber(resources, 1, storage, fields, readers, indices)
        for start in range(0, len(indices), _CHUNK_SIZE):
            part = indices[start : start + _CHUNK_SIZE]
            damage = [prober.find_damage(field, part) for field in fields]
            yield from (
                [error[row] for error in damage if row in error] for row in range(len(part))
            )


def _find_reader(field: StoredField) -> ReadFiles | None:
    """Return the field's parser, if any. Bytes count as images if one of the first is an image."""
    if field.written_as is FieldType.JSONField:
        return ReadFiles(field, parse_json)
    for index in range(min(len(field.metadata), 16) if field.holds_bytes else 0):
        with contextlib.suppress(Exception):
            parse_image(None, field.read_bytes(index))
            return ReadFiles(field, partial(parse_image, None))
    return None
