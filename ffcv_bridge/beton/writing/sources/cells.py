"""Decides whether a table's column holds numbers, class names or text, and parses its cells."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from string import digits
from typing import Literal, NamedTuple

import numpy as np

from ffcv_bridge.beton.writing.records import (
    MAX_EXACT_INTEGER,
    UNLABELLED,
    Text,
    normalize_class,
    sort_classes,
)
from ffcv_bridge.beton.writing.sources.rows import Row, TableFile

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")  # With a leading zero, as in 007, it is a name.
_DECIMAL = re.compile(
    r"[-+]?((?=.*[.e])((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)", re.I
)
# With a decimal comma, grouped digits, a unit or another minus sign, or several numbers.
_FORMATTED = re.compile(r"(?=.*[\s,;'%$€£(\u2212])(?=.*\d)[-+\d\s.,;'%$€£()\u2212]+")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}
_FLAGS = {"true": "1", "false": "0", "1": "1", "0": "0", "": ""}
_MAX_TAG = 1 << 16  # A larger number is a name, not a position in a vector.

Kind = Literal["missing", "integer", "long", "decimal", "text"]  # A float would round a long one.


class Labels(NamedTuple):
    read: Callable[[Row], object]
    classes: list[str] | None = None


def find_kind(cell: str) -> Kind:
    if _INTEGER.fullmatch(cell):
        return "integer" if abs(int(cell)) <= MAX_EXACT_INTEGER else "long"
    if _DECIMAL.fullmatch(cell):
        return "decimal"
    return "missing" if cell.lower() in _MISSING else "text"


def choose_cell_parser(kinds: set[Kind]) -> Callable[[str], object]:
    """A column holds numbers if every cell is one or is missing."""
    if kinds <= {"integer", "long"}:
        return int
    return Text if kinds & {"long", "text"} or kinds == {"missing"} else _parse_float


def looks_numeric(kinds: set[Kind], text: str) -> bool:
    """Whether a column with this first cell of text was probably meant to hold numbers."""
    return "decimal" in kinds or bool(_FORMATTED.fullmatch(text))


def _parse_float(cell: str) -> float:
    return math.nan if cell.lower() in _MISSING else float(cell)


def choose_labels(
    table: TableFile, columns: list[str], separator: str | None, known: Collection[str] = ()
) -> Labels:
    """`known` has other splits' class names, as all of this split's may look like numbers."""
    for name, row in () if table.has_quoting else table:
        if any(row[column].startswith('"') for column in columns):
            raise ValueError(
                f"{name} has a quoted label, but not all quotes are paired. Check them."
            )
    cells = (row[column].lower() for _, row in table for column in columns)
    if separator and (len(columns) == 1 or any(cell not in _FLAGS for cell in cells)):
        return _choose_tags(table, columns, separator, known)
    if len(columns) == 1:
        return _choose_single(table, columns[0], known)
    return _choose_vector(table, columns)


def _choose_single(table: TableFile, column: str, known: Collection[str]) -> Labels:
    rows: dict[str, str] = {}  # The first that has each cell.
    for name, row in table:
        rows.setdefault(row[column], name)
    names = set(map(normalize_class, rows)) - {""}
    if names.isdisjoint(map(normalize_class, known)):
        if (parse := choose_cell_parser(set(map(find_kind, rows)))) is not Text:
            return Labels(lambda row: parse(row[column]))
        _check_names(rows, column)
        _check_spelling(names, table)
    classes = sort_classes(names)
    numbers = _number(classes)
    return Labels(
        lambda row: numbers.get(normalize_class(row[column]), UNLABELLED), classes or None
    )


def _check_names(rows: dict[str, str], column: str) -> None:
    """Refuse a column of numbers that a few cells would turn into class names."""
    kinds = Counter(map(find_kind, rows))
    texts = [cell for cell in rows if find_kind(cell) == "text" and cell.strip(digits)]
    if texts and all(map(_FORMATTED.fullmatch, texts)):
        fault = "which is ambiguous. Write each number plainly, with a decimal point, or pass "
        fault += "--label-separator for several labels"
    elif len(texts) == kinds["text"] == 1 and kinds["integer"] + 3 * kinds["decimal"] > 2:
        fault = "which otherwise holds numbers. Correct it, or empty it if the label is unknown"
    else:
        return
    raise ValueError(
        f"{rows[texts[0]]} has {texts[0]!r} in {column!r}, {fault}. If the cells are class names, "
        "list them with --classes."
    )


def _check_spelling(names: set[str], table: TableFile) -> None:
    """Refuse two spellings of one name. A letter's case may well be what tells classes apart."""
    spellings: dict[str, str] = {}
    for name in sorted(names):
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(folded) > 2 and (other := spellings.setdefault(folded, name)) != name:
            raise ValueError(
                f"{table.path} has the labels {other!r} and {name!r}. Spell them alike, or list "
                "the classes with --classes if they differ."
            )


def _choose_vector(table: TableFile, columns: list[str]) -> Labels:
    def list_cells(row: Row) -> list[str]:
        return [_FLAGS.get(row[column].lower(), row[column]) for column in columns]

    for name, row in table:
        for column, cell in zip(columns, list_cells(row), strict=True):
            if find_kind(cell) == "text":
                raise ValueError(
                    f"{name} has {cell!r} in {column!r}, but several label columns must hold "
                    "TRUE, FALSE or numbers, without a decimal comma. If the cells are class "
                    "names, add --label-separator."
                )
    titles = [table.titles[table.columns.index(column)] for column in columns]
    return Labels(lambda row: np.array(list(map(_parse_float, list_cells(row))), "f4"), titles)


def _choose_tags(
    table: TableFile, columns: list[str], separator: str, known: Collection[str]
) -> Labels:
    def split(row: Row) -> set[str]:
        tags = (tag for column in columns for tag in row[column].split(separator))
        return set(map(normalize_class, tags)) - {""}

    tags = {tag for _, row in table for tag in split(row)}
    if len(columns) > 1 and {tag.lower() for tag in tags} <= {"yes", "no", "y", "n", "x"}:
        raise ValueError(
            f"The label columns of {table.path} hold {sorted(tags)}, which are not class names. "
            "If each column is a class, fill it with 1 and 0, or TRUE and FALSE."
        )
    if tags.isdisjoint(known):
        _check_spelling(tags, table)
    classes = sort_classes(tags)
    are_numbers = all(find_kind(tag) == "integer" and tag.isdecimal() for tag in tags)
    if tags and are_numbers and int(classes[-1]) < _MAX_TAG and tags.isdisjoint(known):
        classes = [str(number) for number in range(int(classes[-1]) + 1)]
    positions = _number(classes)

    def read(row: Row) -> np.ndarray:
        vector = np.zeros(len(classes), np.float32)
        vector[[positions[tag] for tag in split(row)]] = 1
        return vector

    return Labels(read, classes)


def _number(classes: Iterable[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(classes)}
