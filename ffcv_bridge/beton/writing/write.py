"""`write`: converts a folder, a Dataset or any iterable of records to a .beton file."""

import json
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

from tqdm.auto import tqdm

from ffcv_bridge.beton.reading.classes import find_classes_file
from ffcv_bridge.beton.reading.index_format import find_index_file
from ffcv_bridge.beton.writing.ahead import map_ahead
from ffcv_bridge.beton.writing.alignment import AlignmentCheck
from ffcv_bridge.beton.writing.beton import Beton
from ffcv_bridge.beton.writing.columns import (
    Cell,
    ClassNames,
    Column,
    choose_columns,
    decide_after_none,
    name_faults,
)
from ffcv_bridge.beton.writing.encoding import Encoder
from ffcv_bridge.beton.writing.indexing import IndexWriter
from ffcv_bridge.beton.writing.naming import check_field_names, name_fields, shorten_field_names
from ffcv_bridge.beton.writing.numbering import check_classes, renumber
from ffcv_bridge.beton.writing.records import RecordError, Sample, SkippableError, Source, refuse
from ffcv_bridge.beton.writing.review import Reviewer
from ffcv_bridge.beton.writing.shuffling import shuffle_on_disk
from ffcv_bridge.beton.writing.sources import open_source
from ffcv_bridge.beton.writing.splits import match_splits
from ffcv_bridge.beton.writing.staging import Staged, open_spool
from ffcv_bridge.utils.arguments import check_integer, check_on_error
from ffcv_bridge.utils.cores import count_cores
from ffcv_bridge.utils.errors import DataError, describe_exception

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
    uncompressed: int = 0  # Images that are stored as pixels.


def write(
    source: object,
    path: str | os.PathLike[str],
    *,
    fields: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    max_side: int | None = None,
    quality: int | None = None,
    raw: bool = False,
    to_rgb: bool = False,
    keep_original: bool = False,
    apply_exif: bool | None = None,
    scale_invariant: Sequence[str] = (),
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
            this list, and one that is not in it is an error. By default, the source decides,
            in agreement with the other splits that lie beside it or beside `path`.
        shuffle: Store the samples in a random order. This needs the file's disk space twice.
        seed: Decides that order.
        max_side: Larger images are shrunk to this longest side.
        quality: Store JPEGs of this quality, 1 to 100, or of their own if that is lower. By default
            JPEGs are copied, or get 90 when `max_side` is set, and other images stay lossless.
        raw: Store uncompressed pixels instead of JPEGs.
        to_rgb: Convert an image even if 8-bit RGB loses some of it, such as alpha or low bits.
        keep_original: Store `image` like any other field, in its own mode and depth.
        apply_exif: Turn images upright by their EXIF orientation. By default they are turned,
            unless another field may then not fit, which is an error.
        scale_invariant: The fields that fit the image at any size, so that it may be shrunk.
        on_error: For an unreadable sample, `"raise"` a `DataError`, or `"skip"` it with a warning.
        num_workers: The number of threads. By default, one for each core.
        progress: Show a progress bar.
    """
    path = Path(path)
    skips = check_on_error(on_error) == "skip"
    if max_side is not None:
        check_integer("max_side", max_side, minimum=1)
    if quality is not None and (raw or not 1 <= check_integer("quality", quality) <= 100):
        raise ValueError("quality must be from 1 to 100, and is not for raw pixels. Leave it out.")
    if keep_original and (max_side or quality or raw or to_rgb):
        raise refuse(
            "The original images cannot be kept, and be shrunk, compressed or converted too.",
            "Leave out {keep_original}, or the other option.",
        )
    workers = max(check_integer("num_workers", num_workers), 0) or count_cores()
    check_destination(path)
    check_integer("seed", seed, minimum=0)
    fields = None if fields is None else check_field_names(fields)
    names = None if classes is None else check_classes(classes)
    invariant = check_field_names(scale_invariant) if scale_invariant else []
    opened = open_source(source, fields)
    if opened.class_error and not names and opened.class_field in (fields or ["label"]):
        raise opened.class_error
    for message in opened.warnings:
        warnings.warn(message, stacklevel=2)
    samples = name_fields(opened, fields)
    if not names and _may_renumber(opened, fields):
        matched = match_splits(opened.classes or [], path, opened.train_split, is_ordered=True)
        names = None if matched == opened.classes else matched
    samples = renumber(samples, opened, names) if names else samples
    drops_alpha = to_rgb or quality is not None or opened.drops_alpha
    encoder = Encoder(max_side, quality, raw, apply_exif in (None, True), to_rgb, drops_alpha)
    check = AlignmentCheck(bool(apply_exif) or opened.applies_exif, invariant, opened.class_field)
    reviewer = Reviewer(opened.count, raw)
    index_path = find_index_file(path)
    columns: dict[str, Column] = {}
    with (
        closing(_encode_ahead(samples, columns, encoder, keep_original, check, workers)) as results,
        tqdm(results, total=opened.count, unit=" samples", disable=not progress) as bar,
        Staged(path) as data,
        open_spool(path) as spool,
        Staged(index_path) as index,
        open_spool(path) as index_spool,
    ):
        rows = _drop_unreadable(bar, skips, reviewer)
        if (first := next(rows, None)) is None:
            raise DataError("There is no readable image to write.", remedy="Check the source.")
        stored_names = shorten_field_names(columns)
        beton = Beton(data.file, spool, columns, opened.count or 0)
        rows = chain([first], rows)
        for cells in shuffle_on_disk(rows, seed, path, progress) if shuffle else rows:
            beton.add([cells[name] for name in columns])
            data.sync_ahead()
        if isinstance(label := columns.get("label"), ClassNames):
            names = match_splits(label.list_names(), path, None, is_ordered=False)
            label.number_by(names)
        names = names or opened.classes
        beton.finish(stored_names, IndexWriter(index.file, index_spool))
        data.sync()
        index.sync()
        _save_classes(names, find_classes_file(path))
        index_path.unlink(missing_ok=True)  # The new dataset must never meet the old index.
        data.publish()
        index.publish()
    counts = reviewer.kept, reviewer.skipped, reviewer.cleaned, reviewer.uncompressed
    return Written(beton.count, names, *counts)


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent} to write to. Make it first.")
    if path.is_dir() or path.suffix not in (".beton", ".ffcv"):  # A typo must not overwrite data.
        raise ValueError(f"{path} is not a dataset file name. Use a name that ends in .beton.")


def _may_renumber(source: Source, fields: Sequence[str] | None) -> bool:
    is_stored = fields is None or source.class_field in fields
    return bool(source.classes) and is_stored and not source.has_fixed_numbers


def _encode_ahead(
    samples: Iterator[Sample],
    columns: dict[str, Column],
    encoder: Encoder,
    keep_original: bool,
    check: Callable[[Sample, _Cells], None],
    workers: int,
) -> Generator[_Result, None, None]:
    """Encode on a thread pool. The first readable sample fills `columns`.

    Only this thread reads the source, which may share a file.
    """

    def encode(sample: Sample) -> _Cells:
        if isinstance(sample.record, Exception):
            raise sample.record
        cells = _encode(sample, columns)
        check(sample, cells)
        return cells

    for first in samples:
        columns.clear()
        if not isinstance(first.record, Exception):
            columns.update(choose_columns(first, encoder, keep_original))
        with closing(map_ahead(encode, [first], 1)) as results:
            yield (result := next(results))
        if result[1].exception() is None:
            if "image" not in columns and (encoder.max_side or encoder.quality or encoder.raw):
                raise refuse(
                    f"{first.name} has no field named `image` to shrink, compress or "
                    f"decompress, only {list(columns)}.",
                    "Give the photos that name, or leave those options out.",
                )
            later = decide_after_none(first, samples, columns, encoder)
            yield from map_ahead(encode, later, workers)
            return


def _encode(sample: Sample, columns: dict[str, Column]) -> _Cells:
    cells = {}
    for name, column in columns.items():
        if name in sample.record:
            with name_faults(sample, name):
                cells[name] = column.encode(sample.record[name])
    if sample.record.keys() != columns.keys():  # Checked last, so that unreadable ones are skipped.
        raise refuse(
            f"{sample.name} has the fields {list(sample.record)}, but the first has "
            f"{list(columns)}.",
            "Give every record the same fields, or choose some with {fields}.",
        )
    return cells


def _drop_unreadable(
    results: Iterable[_Result], skips: bool, reviewer: Reviewer
) -> Iterator[_Cells]:
    for sample, future in results:
        if (error := future.exception()) is None:
            reviewer.review(sample, cells := future.result())
            yield cells
            continue
        if isinstance(error, RecordError):
            if not (skips and isinstance(error, SkippableError)):
                raise error
            problem = error.problem
        else:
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
        reviewer.skipped += 1
        warnings.warn(f"{problem} It is left out.", stacklevel=3)


def _save_classes(classes: list[str] | None, path: Path) -> None:
    if classes is None:  # Remove an older dataset's class names, or they would pass for this one's.
        path.unlink(missing_ok=True)
        return
    with Staged(path) as staged:
        text = json.dumps(classes, ensure_ascii=False, indent=0)
        staged.file.write(f"{text}\n".encode(errors="backslashreplace"))
        staged.sync()
        staged.publish()
