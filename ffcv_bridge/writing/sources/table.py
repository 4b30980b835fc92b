"""Reads a CSV table of image paths and labels, as spreadsheets save it, one row at a time."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ffcv_bridge.writing.records import Source, Text, compose_accents, fetch, has_image_suffix
from ffcv_bridge.writing.sources.folders import find_image

_DELIMITERS = ",;\t"
_MAX_TITLE_ROWS = 20
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # With a leading zero, as in 007, it is a name.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)")
_WITH_COMMA = re.compile(r"-?[0-9.]+,[0-9.,]+")
_FLAGS = {"true": "1", "false": "0", "1": "1", "0": "0"}

_Row = dict[str, str]  # From a column's name to its cell.
_Parser = Callable[[str], Any]


class _Table:
    """The rows below the first row that names all the `needed` columns."""

    def __init__(self, path: Path, needed: Sequence[str]) -> None:
        self.path = path
        self._delimiter, self._header_row, self.titles = self._find_header(needed)
        self.columns = list(map(_normalize, self.titles))
        if repeated := [it for it in self.columns if it and self.columns.count(it) > 1]:
            raise ValueError(f"{path} has two columns named {repeated[0]!r}. Rename one.")

    def __iter__(self) -> Iterator[tuple[str, _Row]]:
        """Yield each row that is not empty, with its name for messages."""
        for number, cells in islice(self._read(self._delimiter), self._header_row, None):
            name, width = f"Row {number} of {self.path}", len(self.columns)
            if any(cells[width:]):
                raise ValueError(
                    f"{name} has more cells than the header. "
                    f"Put quotes around a cell that holds {self._delimiter!r}."
                )
            if any(cells):
                row = zip(self.columns, cells + [""] * width, strict=False)
                yield name, {column: cell for column, cell in row if column}

    def _read(self, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        number = 0
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
            try:
                for number, cells in enumerate(rows, 1):
                    yield number, [cell.strip() for cell in cells]
            except UnicodeDecodeError as error:
                raise ValueError(f'{self.path} is not UTF-8. Save it as "CSV UTF-8".') from error
            except csv.Error as error:
                problem = f"Row {number + 1} of {self.path} is not valid CSV: {error}."
                raise ValueError(f"{problem} Check its quotes.") from error

    def _find_header(self, needed: Sequence[str]) -> tuple[str, int, list[str]]:
        def rank(cells: list[str]) -> tuple[int, int]:
            return len(set(needed) & set(map(_normalize, cells))), sum(map(bool, cells))

        candidates = [
            (delimiter, number, cells)
            for delimiter in _DELIMITERS
            for number, cells in islice(self._read(delimiter, strict=False), _MAX_TITLE_ROWS)
        ]
        header = max(candidates, key=lambda it: rank(it[2]), default=(",", 0, []))
        if missing := [it for it in needed if it not in map(_normalize, header[2])]:
            remedy = "Add a header row, or name the columns with --image-column and --label-column."
            others = [it for it in map(_normalize, header[2]) if it and it not in needed]
            if others and needed[0] not in missing:
                remedy += f" To store a column as it is, pass --field image --field {others[0]}."
            raise ValueError(
                f"{self.path} has no column {missing[0]!r}, only {header[2]!r:.200}. {remedy}"
            )
        return header


def open_table(
    path: Path,
    images: Path,
    image_column: str,
    label_columns: Sequence[str],
    separator: str | None,
    fields: Sequence[str] | None,
    given_classes: Sequence[str],
) -> Source:
    """Records have `image`, `label` if there are `label_columns`, and the other columns."""
    image_column, labels = _normalize(image_column), list(map(_normalize, label_columns))
    table = _Table(path, [image_column, *labels])
    others = [it for it in table.columns if it not in ("", "image", "label", image_column, *labels)]
    count, notes = 0, list[str]()
    for name, row in table:
        count += 1
        required = [image_column] if separator else [image_column, *labels]
        if empty := [column for column in required if not row[column]]:
            raise ValueError(f"{name} has no {empty[0]!r}. Fill the cell, or remove the row.")
    parsers = {it: _choose_parser(table, it, notes) for it in others if it in (fields or ())}
    read_label, classes = _choose_label_reader(table, labels, separator, set(given_classes), notes)

    def read(row: _Row) -> dict[str, Any]:
        record: dict[str, Any] = {"image": _find_file(images, row[image_column])}
        record |= {"label": read_label(row)} if labels else {}
        record |= {column: parsers.get(column, Text)(row[column]) for column in others}
        return record | ({"mask": _find_file(images, row["mask"])} if "mask" in parsers else {})

    return Source((fetch(name, read, row) for name, row in table), count, classes, notes)


def _normalize(title: str) -> str:
    return "_".join(compose_accents(title).lower().split())


def _find_file(folder: Path, cell: str) -> Path:
    path = folder / cell.replace("\\", "/")
    return path if has_image_suffix(cell) or path.is_file() else find_image(path)


def _choose_label_reader(
    table: _Table, columns: list[str], separator: str | None, given: set[str], notes: list[str]
) -> tuple[Callable[[_Row], Any], list[str] | None]:
    """Return the function from a row to its label, and the names of a vector's elements."""
    cells = (row[column] for _, row in table for column in columns)
    if separator and (len(columns) == 1 or any(it.lower() not in _FLAGS for it in cells)):
        return _choose_name_splitter(table, columns, separator, notes)
    if len(columns) == 1:
        # Class names may be all digits in one split, and not in another.
        has_names = given and any(cell in given for cell in cells)
        parse = Text if has_names else _choose_parser(table, columns[0], notes)
        return lambda row: parse(row[columns[0]]), None

    def list_numbers(row: _Row) -> list[str]:
        return [_FLAGS.get(row[column].lower(), row[column]) for column in columns]

    for name, row in table if columns else ():
        for column, cell in zip(columns, list_numbers(row), strict=True):
            if _find_type(cell) is Text:
                raise ValueError(
                    f"{name} has {cell!r} in {column!r}, but several label columns must hold "
                    "TRUE, FALSE or numbers, without a decimal comma. If the cells are class "
                    "names, add --label-separator."
                )
    titles = [table.titles[table.columns.index(column)] for column in columns]
    return lambda row: np.array(list_numbers(row), np.float32), titles or None


def _choose_name_splitter(
    table: _Table, columns: list[str], separator: str, notes: list[str]
) -> tuple[Callable[[_Row], Any], list[str]]:
    def split(row: _Row, columns: list[str]) -> set[str]:
        names = (it.strip() for column in columns for it in row[column].split(separator))
        return set(map(compose_accents, names)) - {""}

    counts = Counter[str]()  # The number of columns that hold each name.
    for column in columns:
        counts.update({name for _, row in table for name in split(row, [column])})
    names = sorted(counts)
    if shared := [name for name in names if counts[name] > 1]:
        notes.append(
            f"{shared[0]!r} is in several label columns of {table.path}, and is one class in all "
            "of them. If each column is a class, fill it with 1 and 0, or TRUE and FALSE."
        )
    return lambda row: np.isin(names, list(split(row, columns))).astype(np.float32), names


def _find_type(cell: str) -> type:
    return int if _INTEGER.fullmatch(cell) else float if _DECIMAL.fullmatch(cell) else Text


def _choose_parser(table: _Table, column: str, notes: list[str]) -> _Parser:
    """A column holds numbers only if every cell is one."""
    firsts: dict[type, tuple[str, str]] = {}  # The first row and cell of each type.
    for name, row in table:
        firsts.setdefault(_find_type(row[column]), (name, row[column]))
    if Text not in firsts:
        return float if float in firsts else int
    name, cell = firsts[Text]
    if _WITH_COMMA.fullmatch(cell):
        raise ValueError(
            f"{name} has {cell!r} in {column!r}, which is ambiguous. Write numbers with a decimal "
            "point and no commas, or pass --label-separator for several labels."
        )
    if len(firsts) > 1:
        notes.append(f"{name} has {cell!r} in {column!r}, so the column's numbers are text too.")
    return Text
