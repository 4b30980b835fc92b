"""`write`: converts a folder, a Dataset or any iterable of records to a .beton file."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tqdm.auto import tqdm

from ffcv_bridge.arguments import check_integer, check_on_error
from ffcv_bridge.cores import count_cores
from ffcv_bridge.dataset.classes import find_classes_file
from ffcv_bridge.dataset.index_format import find_index_file
from ffcv_bridge.errors import DataError, describe_exception
from ffcv_bridge.writing.ahead import map_ahead
from ffcv_bridge.writing.beton import Beton
from ffcv_bridge.writing.columns import (
    Cell,
    ClassNames,
    Column,
    check_after_none,
    choose_columns,
    name_faults,
)
from ffcv_bridge.writing.encoding import Encoder
from ffcv_bridge.writing.indexing import IndexWriter
from ffcv_bridge.writing.numbering import check_classes, renumber
from ffcv_bridge.writing.records import RecordError, Sample, check_field_names, name_fields
from ffcv_bridge.writing.review import Reviewer
from ffcv_bridge.writing.shuffling import shuffle_on_disk
from ffcv_bridge.writing.sources import open_source
from ffcv_bridge.writing.staging import Staged, open_spool

_Cells = dict[str, Cell]
_Result = tuple[Sample, Future[_Cells]]


@dataclass(frozen=True)
class Written:
    """The summary that `write` returns."""

    samples: int
    classes: list[str] | None
    kept: int  # JPEGs that are stored byte for byte.
    skipped: int
    cleaned: int = 0  # JPEGs that had stray bytes or no end marker, but intact pixels.


def write(
    source: Any,
    path: str | os.PathLike[str],
    *,
    fields: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    max_side: int | None = None,
    quality: int | None = None,
    raw: bool = False,
    apply_exif: bool = True,
    on_error: Literal["raise", "skip"] = "raise",
    num_workers: int = -1,
    progress: bool = False,
) -> Written:
    """Write a dataset, with its index and class names.

    The file appears only once it is complete. Until then, an existing file is left untouched.

    Args:
        source: A folder with a subfolder for each class, or a Dataset or any iterable of tuples or
            dicts. A value is an image, a number, a string, an array or anything that JSON holds.
            An image is a PIL image, an HWC array, a CHW tensor, a path or a file's bytes.
        path: The .beton file. Beside NAME.beton go NAME.beton.index and NAME.classes.json.
        fields: Names for a tuple's values, or the keys of a dict to store. The field `image` is
            stored as 8-bit RGB, with the options below. Other fields are stored without loss.
        classes: The class names in label order, such as another split's. Labels are numbered by
            this list, and one that is not in it is an error. By default, the source decides.
        shuffle: Store the samples in a random order. This needs the file's disk space twice.
        seed: Decides that order.
        max_side: Larger images are shrunk to this longest side.
        quality: JPEG quality, 1 to 100. JPEGs of higher quality are recompressed. By default JPEGs
            keep their quality, and other images get 90.
        raw: Store uncompressed pixels instead of JPEGs.
        apply_exif: Rotate and flip images according to their EXIF orientation.
        on_error: For an unreadable sample, `"raise"` a `DataError`, or `"skip"` it with a warning.
        num_workers: The number of threads. By default, one for each core.
        progress: Show a progress bar.
    """
    path, skips = Path(path), check_on_error(on_error) == "skip"
    if max_side is not None:
        check_integer("max_side", max_side, minimum=1)
    if quality is not None and (raw or not 1 <= check_integer("quality", quality) <= 100):
        raise ValueError("quality must be from 1 to 100, and is not for raw pixels. Leave it out.")
    workers = max(check_integer("num_workers", num_workers), 0) or count_cores()
    check_destination(path)
    check_integer("seed", seed, minimum=0)
    fields = None if fields is None else check_field_names(fields)
    names = None if classes is None else check_classes(classes)
    opened = open_source(source, fields)
    for message in opened.warnings:
        warnings.warn(message, stacklevel=2)
    samples = name_fields(opened, fields)
    samples = renumber(samples, opened, names) if names else samples
    encoder, index_path = Encoder(max_side, quality, raw, apply_exif), find_index_file(path)
    columns: dict[str, Column] = {}
    counts = Counter[str]()
    with (
        closing(_encode_ahead(samples, columns, encoder, workers)) as results,
        tqdm(results, total=opened.count, unit=" samples", disable=not progress) as bar,
        Staged(path) as data,
        open_spool(path) as spool,
        Staged(index_path) as index,
        open_spool(path) as index_spool,
    ):
        rows = _review(_drop_unreadable(bar, skips, counts), Reviewer(encoder), counts)
        beton = None
        for cells in shuffle_on_disk(rows, seed, path, progress) if shuffle else rows:
            beton = beton or Beton(data.file, spool, columns, opened.count or 0)
            beton.add([cells[name] for name in columns])
            data.sync_ahead()
        if beton is None:
            raise DataError("There is no readable image to write.", remedy="Check the source.")
        beton.finish(IndexWriter(index.file, index_spool))
        data.sync()
        index.sync()
        label = columns.get("label")
        names = names or (list(label.numbers) if isinstance(label, ClassNames) else opened.classes)
        _save_classes(names, find_classes_file(path))
        index_path.unlink(missing_ok=True)  # The new dataset must never meet the old index.
        data.publish()
        index.publish()
    return Written(beton.count, names, counts["kept"], counts["skipped"], counts["cleaned"])


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent} to write to. Make it first.")
    if path.is_dir() or path.suffix not in (".beton", ".ffcv"):  # A typo must not overwrite data.
        raise ValueError(f"{path} is not a dataset file name. Use a name that ends in .beton.")


def _encode_ahead(
    samples: Iterator[Sample], columns: dict[str, Column], encoder: Encoder, workers: int
) -> Generator[_Result, None, None]:
    """Encode on a thread pool. The first readable sample fills `columns`.

    Only this thread reads the source, which may share a file.
    """

    def encode(sample: Sample) -> _Cells:
        if isinstance(sample.record, Exception):
            raise sample.record
        return _encode(sample, columns)

    for first in samples:
        columns.clear()
        if not isinstance(first.record, Exception):
            columns.update(choose_columns(first, encoder))
        with closing(map_ahead(encode, [first], 1)) as results:
            yield (result := next(results))
        if result[1].exception() is None:
            yield from map_ahead(encode, check_after_none(first, samples), workers)
            return


def _encode(sample: Sample, columns: dict[str, Column]) -> _Cells:
    cells = {}
    for name, column in columns.items():
        if name in sample.record:
            with name_faults(sample, name):
                cells[name] = column.encode(sample.record[name])
    if sample.record.keys() != columns.keys():  # Checked last, so that unreadable ones are skipped.
        raise RecordError(
            f"{sample.name} has the fields {list(sample.record)}, but the first has "
            f"{list(columns)}.",
            remedy="Give every record the same fields, or choose some with fields=.",
            cli_remedy="Give every record the same fields, or choose some with --field.",
        )
    return cells


def _drop_unreadable(
    results: Iterable[_Result], skips: bool, counts: Counter[str]
) -> Iterator[tuple[Sample, _Cells]]:
    for sample, future in results:
        if (error := future.exception()) is None:
            yield sample, future.result()
            continue
        if isinstance(error, RecordError):
            raise error
        problem = f"{sample.name} cannot be read: {describe_exception(error)}."
        problem = " ".join([problem, *getattr(error, "__notes__", ())])
        if isinstance(error, MemoryError):  # The image may be valid, so it is never skipped.
            raise DataError(problem, remedy="Free some memory, or use fewer workers.") from error
        if not skips:
            raise DataError(
                problem,
                remedy='Fix it, or pass on_error="skip" to leave it out.',
                cli_remedy="Fix it, or pass --skip-unreadable to leave it out.",
            ) from error
        counts["skipped"] += 1
        warnings.warn(f"{problem} It is left out.", stacklevel=4)


def _review(
    samples: Iterable[tuple[Sample, _Cells]], reviewer: Reviewer, counts: Counter[str]
) -> Iterator[_Cells]:
    for sample, cells in samples:
        if "image" in cells and (image := cells["image"].image):
            counts["kept"] += image.is_kept
            counts["cleaned"] += image.is_cleaned
        reviewer.review(sample, cells)
        yield cells


def _save_classes(classes: list[str] | None, path: Path) -> None:
    if classes is None:  # Remove an older dataset's class names, or they would pass for this one's.
        path.unlink(missing_ok=True)
        return
    with Staged(path) as staged:
        text = json.dumps(classes, ensure_ascii=False, indent=0)
        staged.file.write(f"{text}\n".encode(errors="backslashreplace"))
        staged.sync()
        staged.publish()
