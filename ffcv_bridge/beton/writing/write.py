"""`write`: converts a folder, a Dataset or any iterable of records to a .beton file."""

import json
import os
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from tqdm.auto import tqdm

from ffcv_bridge.beton.reading.classes import find_classes_file
from ffcv_bridge.beton.reading.index_format import find_index_file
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
from ffcv_bridge.beton.writing.naming import check_field_names, choose_fields, shorten_field_names
from ffcv_bridge.beton.writing.numbering import Numbering, check_classes
from ffcv_bridge.beton.writing.records import Sample, Source, refuse
from ffcv_bridge.beton.writing.review import Reviewer
from ffcv_bridge.beton.writing.sources import open_source
from ffcv_bridge.beton.writing.splits import match_splits
from ffcv_bridge.beton.writing.staging import Staged, open_spool
from ffcv_bridge.beton.writing.streams import map_ahead, shuffle_on_disk
from ffcv_bridge.utils.arguments import check_integer, check_on_error
from ffcv_bridge.utils.cores import count_cores
from ffcv_bridge.utils.errors import DataError

_Cells = dict[str, Cell]
_Columns = dict[str, Column]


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
    names = names or _follow_other_splits(opened, fields, path)
    drops_alpha = to_rgb or quality is not None or opened.drops_alpha
    turns = apply_exif in (None, True)
    encoder = Encoder(max_side, quality, raw, turns, to_rgb, drops_alpha, keep_original)
    check = AlignmentCheck(bool(apply_exif) or opened.applies_exif, invariant, opened.class_field)
    reviewer = Reviewer(opened.count, raw, skips)
    index_path = find_index_file(path)
    with (
        tqdm(opened.samples, total=opened.count, unit=" samples", disable=not progress) as bar,
        Staged(path) as data,
        Staged(index_path) as index,
        open_spool(path) as spool,
    ):
        samples: Iterator[Sample] = (
            choose_fields(sample, fields or opened.default_fields, opened.is_unlabelled)
            for sample in reviewer.drop_unreadable(bar)
        )
        if names:
            samples = map(Numbering(opened.class_field, opened.classes, names).renumber, samples)
        first, columns = _find_first_readable(samples, encoder, check, reviewer)
        samples = chain([first], decide_after_none(first, samples, columns, encoder))
        stored_names = shorten_field_names(columns)
        beton = Beton(data.file, spool, columns, opened.count or 0)
        with closing(_encode_all(samples, columns, check, reviewer, workers)) as rows:
            for cells in shuffle_on_disk(rows, seed, path, progress) if shuffle else rows:
                beton.add(cells)
                data.sync_ahead()
        if isinstance(label := columns.get("label"), ClassNames):
            names = match_splits(label.list_names(), path, None, is_ordered=False)
            label.number_by(names)
        names = names or opened.classes
        beton.finish(stored_names, IndexWriter(index.file))
        data.sync()
        index.sync()
        _save_classes(names, find_classes_file(path))
        index_path.unlink(missing_ok=True)  # The new dataset must never meet the old index.
        data.publish()
        index.publish()
    return Written(classes=names, **reviewer.counts)


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent} to write to. Make it first.")
    if path.is_dir() or path.suffix not in (".beton", ".ffcv"):  # A typo must not overwrite data.
        raise ValueError(f"{path} is not a dataset file name. Use a name that ends in .beton.")


def _follow_other_splits(source: Source, fields: list[str] | None, path: Path) -> list[str] | None:
    """Return the classes to number the labels by, or None if they keep the source's numbers."""
    is_stored = fields is None or source.class_field in fields
    if not (source.classes and is_stored) or source.has_fixed_numbers:
        return None
    matched = match_splits(source.classes, path, source.train_split, is_ordered=True)
    return None if matched == source.classes else matched


def _find_first_readable(
    samples: Iterator[Sample], encoder: Encoder, check: AlignmentCheck, reviewer: Reviewer
) -> tuple[Sample, _Columns]:
    """Return that sample, and the columns that its values call for."""
    for sample in samples:
        columns = choose_columns(sample, encoder)
        try:
            _encode(columns, check, sample)
        except Exception as error:
            reviewer.reject(sample.name, error)
            continue
        if "image" not in columns and (encoder.max_side or encoder.quality or encoder.raw):
            raise refuse(
                f"{sample.name} has no field named `image` to shrink, compress or decompress, "
                f"only {list(columns)}.",
                "Give the photos that name, or leave those options out.",
            )
        return sample, columns
    raise DataError("There is no readable image to write.", remedy="Check the source.")


def _encode_all(
    samples: Iterator[Sample],
    columns: _Columns,
    check: AlignmentCheck,
    reviewer: Reviewer,
    workers: int,
) -> Generator[_Cells, None, None]:
    """Encode on a thread pool. Only this thread reads the source, which may share a file."""
    with closing(map_ahead(partial(_encode, columns, check), samples, workers)) as results:
        for sample, future in results:
            if (error := future.exception()) is not None:
                reviewer.reject(sample.name, error)
            else:
                reviewer.accept(sample, future.result())
                yield future.result()


def _encode(columns: _Columns, check: AlignmentCheck, sample: Sample) -> _Cells:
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
    check(sample, {name: cell.image for name, cell in cells.items() if cell.image})
    return cells


def _save_classes(classes: list[str] | None, path: Path) -> None:
    if classes is None:  # Remove an older dataset's class names, or they would pass for this one's.
        path.unlink(missing_ok=True)
        return
    with Staged(path) as staged:
        text = json.dumps(classes, ensure_ascii=False, indent=0)
        staged.file.write(f"{text}\n".encode(errors="backslashreplace"))
        staged.sync()
        staged.publish()
