"""Makes records of a table with a column of image paths, and any labels and other columns."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ffcv_bridge.beton.writing.records import Record, Source, Split, fetch, has_image_suffix
from ffcv_bridge.beton.writing.sources.cells import (
    Kind,
    choose_cell_parser,
    choose_labels,
    find_kind,
    looks_numeric,
)
from ffcv_bridge.beton.writing.sources.files import ImageFinder
from ffcv_bridge.beton.writing.sources.rows import Row, TableFile, normalize_title
from ffcv_bridge.beton.writing.splits import find_train_sibling

_SURVEYED_ROWS = 16


@dataclass(frozen=True)
class TableOptions:
    images: ImageFinder
    masks: ImageFinder
    image_column: str
    label_columns: Sequence[str] = ()
    separator: str | None = None
    fields: Sequence[str] | None = None
    classes: Sequence[str] = ()  # As given by the caller.


def open_table(path: Path, options: TableOptions) -> Source:
    """Records have `image`, `label` if there are label columns, and all the other columns."""
    train = None if options.classes else _find_train_table(path, options)
    table, used = _open(path, options)
    known = train.classes if train else options.classes
    labels = choose_labels(table, used[1:], options.separator, known) if used[1:] else None
    notes = _check_filled(table, used, options.separator)
    taken = ("image", "label") if labels else ("image",)
    wanted = {}  # From a field's name to its column.
    for column in table.columns:
        name = f"{column}_column" if column in taken else column
        if column and column not in used and name in (options.fields or [name]):
            wanted[name] = column
    if missing := [name for name in options.fields or () if name not in (*taken, *wanted)]:
        raise ValueError(f"{path} has no column {missing[0]!r}, only {table.columns!r:.200}.")
    parsers = _choose_parsers(table, wanted.values(), used[0], options, notes)

    def read(row: Row) -> Record:
        record: Record = {"image": options.images.find(row[used[0]])}
        if labels:
            record["label"] = labels.read(row)
        return record | {name: parsers[column](row[column]) for name, column in wanted.items()}

    samples = (fetch(name, read, row) for name, row in table)
    classes = labels.classes if labels else None
    return Source(samples, table.count, classes, notes, train_split=train)


def names_files(column: str, values: Iterable[object], finder: ImageFinder) -> bool:
    """Whether a column holds the paths of images. Its first values decide, as one may be wrong."""
    for value in islice(values, _SURVEYED_ROWS):
        if isinstance(value, str) and has_image_suffix(value):
            if column == "mask" or column.endswith("_file_name") or finder.has(value):
                return True
        elif column == "mask" and finder.has(value):
            return True
    return False


def _open(path: Path, options: TableOptions) -> tuple[TableFile, list[str]]:
    """Return the table, with its column of images and those of labels."""
    used = list(map(normalize_title, (options.image_column, *options.label_columns)))
    table = TableFile(path, used, options.images, options.fields or ())
    return table, [column for column in used if table.has_header or column in table.columns]


def _check_filled(table: TableFile, used: list[str], separator: str | None) -> list[str]:
    """Refuse a row without an image, and return a warning for the first without a label."""
    notes: list[str] = []
    for name, row in table:
        if not row[used[0]]:
            raise ValueError(f"{name} has no {used[0]!r}. Fill the cell, or remove the row.")
        if not (notes or separator or all(row[column] for column in used)):
            notes.append(f"{name} is the first with an empty label, which becomes -1 or NaN.")
    return notes


def _choose_parsers(
    table: TableFile, columns: Collection[str], paths: str, options: TableOptions, notes: list[str]
) -> dict[str, Callable[[str], object]]:
    firsts: dict[str, dict[Kind, Row]] = {column: {} for column in columns}  # Of each kind.
    for _, row in table if columns else ():
        for column in columns:
            firsts[column].setdefault(find_kind(row[column]), row)
    parsers: dict[str, Callable[[str], object]] = {}
    for column, rows in firsts.items():
        text = rows["text"][column] if "text" in rows else ""
        finder = options.masks if column == "mask" else options.images
        # A repeat of the image's own path says where the sample came from.
        head = (row for _, row in islice(table, _SURVEYED_ROWS))
        cells = (row[column] for row in head if row[column] != row[paths])
        may_be_paths = "text" in rows if column == "mask" else rows.keys() == {"text"}
        is_file = finder is not options.images or (
            may_be_paths and names_files(column, cells, finder)
        )
        parsers[column] = finder.find if is_file else choose_cell_parser(set(rows))
        if text and looks_numeric(set(rows), text):
            notes.append(f"{table.path} has {text!r} in {column!r}, so that column is text.")
    return parsers


def _find_train_table(path: Path, options: TableOptions) -> Split | None:
    if options.label_columns and (train := find_train_sibling(path)) and train.is_file():
        with contextlib.suppress(ValueError):  # It may have other columns.
            table, used = _open(train, options)
            if used[1:] and (classes := choose_labels(table, used[1:], options.separator).classes):
                return Split(train, classes)
    return None
