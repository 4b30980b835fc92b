"""Makes records of a table with a column of image paths, and any labels and other columns."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ffcv_bridge.writing.records import Source, Split, fetch, has_image_suffix
from ffcv_bridge.writing.sources.cells import Kind, Labels, choose_labels, choose_parser, find_kind
from ffcv_bridge.writing.sources.files import ImageFinder
from ffcv_bridge.writing.sources.rows import Row, Table, normalize_title
from ffcv_bridge.writing.splits import find_train_sibling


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
    labels = _choose_labels(table, used[1:], options, train.classes if train else options.classes)
    others = [column for column in table.columns if column and column not in used]
    kinds: dict[str, set[Kind]] = {column: set() for column in others}
    firsts: Row = {}  # Each column's first cell that is not empty.
    unlabelled: list[str] = []
    for name, row in table:
        if not row[used[0]]:
            raise ValueError(f"{name} has no {used[0]!r}. Fill the cell, or remove the row.")
        if not (unlabelled or options.separator or all(row[column] for column in used)):
            unlabelled.append(f"{name} is the first with an empty label, which becomes -1 or NaN.")
        for column in others:
            kinds[column].add(find_kind(row[column]))
            if row[column] and column not in firsts:
                is_repeat = column != "mask" and row[column] == row[used[0]]
                firsts[column] = "" if is_repeat else row[column]
    taken = ("image", "label") if labels else ("image",)
    parsers: dict[str, tuple[str, Callable[[str], object]]] = {}
    for column in others:
        name = f"{column}_column" if column in taken else column
        finder = options.masks if column == "mask" else options.images
        if options.fields is None or name in options.fields:
            is_mask = column == "mask" and ("text" in kinds[column] or finder is not options.images)
            may_be_files = is_mask or kinds[column] == {"text"}
            is_file = may_be_files and names_files(column, firsts.get(column), finder)
            parsers[name] = column, finder.find if is_file else choose_parser(kinds[column])

    def read(row: Row) -> dict[str, object]:
        record: dict[str, object] = {"image": options.images.find(row[used[0]])}
        if labels:
            record["label"] = labels.read(row)
        return record | {name: parse(row[column]) for name, (column, parse) in parsers.items()}

    if missing := [name for name in options.fields or () if name not in (*taken, *parsers)]:
        raise ValueError(f"{path} has no column {missing[0]!r}, only {table.columns!r:.200}.")
    samples = (fetch(name, read, row) for name, row in table)
    classes = labels.classes if labels else None
    return Source(samples, table.count, classes, unlabelled, train_split=train)


def names_files(column: str, first: object, finder: ImageFinder) -> bool:
    """Whether a column holds the paths of images, judging by its first value."""
    if not isinstance(first, str):
        return False
    if has_image_suffix(first):
        return column == "mask" or column.endswith("_file_name") or finder.has(first)
    return column == "mask" and finder.has(first)


def _open(path: Path, options: TableOptions) -> tuple[Table, list[str]]:
    """Return the table, with its column of images and those of labels."""
    used = list(map(normalize_title, (options.image_column, *options.label_columns)))
    table = Table(path, used, options.images, options.fields or ())
    return table, [column for column in used if table.has_header or column in table.columns]


def _choose_labels(
    table: Table, columns: list[str], options: TableOptions, known: Sequence[str]
) -> Labels | None:
    return choose_labels(table, columns, options.separator, known) if columns else None


def _find_train_table(path: Path, options: TableOptions) -> Split | None:
    if options.label_columns and (train := find_train_sibling(path)) and train.is_file():
        with contextlib.suppress(ValueError):  # It may have other columns.
            table, used = _open(train, options)
            labels = _choose_labels(table, used[1:], options, ())
            return Split(train, labels.classes) if labels and labels.classes else None
    return None
