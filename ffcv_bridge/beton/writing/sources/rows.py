"""Reads the rows of a table as spreadsheets and scripts write it, one at a time."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ffcv_bridge.beton.writing.records import IMAGE_SUFFIXES, compose_accents, has_image_suffix
from ffcv_bridge.beton.writing.sources.files import ImageFinder

_DELIMITERS = ",;\t"
_MAX_TITLE_ROWS = 20
# A path, which may have spaces if it has an extension, and the rest of the line.
_SPACED = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+)(?:\s+(.*))?", re.I)

Row = dict[str, str]  # From a column's name to its cell.


class _Candidate(NamedTuple):
    """A row near the top of a table, as one delimiter splits it."""

    delimiter: str
    number: int
    cells: list[str]


class _QuotingError(ValueError):
    pass


def normalize_title(title: str) -> str:
    return "_".join(compose_accents(title).lower().split())


class TableFile:
    """The rows below the first row that names the `needed` columns, of which the first has paths.

    A list that starts with an image has no header. Its columns are `unnamed`, or `needed`.
    """

    def __init__(
        self, path: Path, needed: Sequence[str], finder: ImageFinder, unnamed: Sequence[str] = ()
    ) -> None:
        self.path = path
        self._finder = finder
        self.has_quoting = True
        csv.field_size_limit(sys.maxsize)
        self._delimiter, self._header_row, self.titles = self._find_header(needed, unnamed)
        self.has_header = self._header_row > 0
        self.columns = list(map(normalize_title, self.titles))
        for column in filter(None, self.columns):
            if self.columns.count(column) > 1:
                raise ValueError(f"{path} has two columns named {column!r}. Rename one.")
        self._paths = self.columns.index(needed[0])
        try:
            self.count = sum(1 for _ in self)
        except _QuotingError as error:
            if self._is_header_quoted():
                raise
            self.has_quoting = False  # Its program wrote each cell as it was, quotes and all.
            try:
                self.count = sum(1 for _ in self)
            except ValueError:
                raise error from None

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """Yield each row that is not empty, with its name for messages."""
        width = len(self.columns)
        for number, cells in islice(self._read(self._delimiter, True), self._header_row, None):
            name = f"Row {number} of {self.path}"
            if any(cells[width:]):
                raise ValueError(
                    f"{name} has more cells than the columns {self.titles!r:.200}. Name each "
                    f"column in a header, and put quotes around a cell with {self._delimiter!r}."
                )
            if any(cells):
                row = zip(self.columns, cells + [""] * width, strict=False)
                yield name, {column: cell for column, cell in row if column}

    def _read(self, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        number = 0
        taken: list[str] = []  # The lines of the row being read.
        rows = self._split(self._read_lines(taken), delimiter, strict)
        try:
            for number, cells in enumerate(rows, 1):
                if strict and self._is_misjoined(taken, cells):
                    number -= 1
                    raise csv.Error("a quote joins several rows or cells")
                taken.clear()
                yield number, [cell.strip() for cell in cells]
        except csv.Error as error:
            problem = f"Row {number + 1} of {self.path} is not valid CSV: {error}."
            raise _QuotingError(f"{problem} Check its quotes.") from error

    def _read_lines(self, taken: list[str]) -> Iterator[str]:
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            try:
                for line in file:
                    taken.append(line)
                    yield line
            except UnicodeDecodeError as error:
                raise ValueError(f'{self.path} is not UTF-8. Save it as "CSV UTF-8".') from error

    def _split(self, lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
        if delimiter == " ":
            matches = (_SPACED.fullmatch(line.strip()) for line in lines)
            return (list(filter(None, match.groups())) if match else [] for match in matches)
        if not self.has_quoting:
            return (line.split(delimiter) for line in lines)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def _is_misjoined(self, lines: list[str], cells: list[str]) -> bool:
        if len(lines) > 1:
            return sum(map(self._is_row, lines)) > 1
        width = lines[0].count(self._delimiter) + 1
        return self._delimiter != " " and len(cells) < width == len(self.columns)

    def _is_row(self, line: str) -> bool:
        """Whether a line, if it had no quotes, would name an image in the column of paths."""
        cells = line.split(self._delimiter)
        cell = "".join(cells[self._paths : self._paths + 1]).strip()
        return len(cells) > 1 and (has_image_suffix(cell) or self._finder.has(cell))

    def _is_header_quoted(self) -> bool:
        lines = islice(self._read_lines([]), max(self._header_row - 1, 0), self._header_row)
        return any('"' in line for line in lines)

    def _find_header(self, needed: Sequence[str], unnamed: Sequence[str]) -> _Candidate:
        """Return the header. Its number is 0 if the list has none."""

        def list_missing(row: _Candidate) -> list[str]:
            titles = set(map(normalize_title, row.cells))
            return [title for title in needed if title not in titles]

        def rank(row: _Candidate) -> tuple[int, int]:
            return -len(list_missing(row)), sum(map(bool, row.cells))

        rows = [
            _Candidate(delimiter, number, cells)
            for delimiter in f"{_DELIMITERS} "
            for number, cells in islice(self._read(delimiter), _MAX_TITLE_ROWS)
            if any(cells)
        ]
        delimited = [row for row in rows if row.delimiter != " " or not list_missing(row)]
        header = max(delimited, key=rank, default=_Candidate(",", 0, []))
        if not (missing := list_missing(header)):
            return header
        first = min((row.number for row in rows), default=0)
        starts = [row for row in rows if row.number == first]
        for delimiter, _, cells in sorted(starts, key=lambda row: len(row.cells) < 2):
            if needed[0] == "image" and self._finder.has(cells[0]):
                has_mask = len(cells) > 1 and has_image_suffix(cells[1])
                usual = ["image", "mask" if has_mask else "label"][: len(cells)]
                return _Candidate(delimiter, 0, list(unnamed or usual))
        remedy = "Add a header row, or name the columns with --image-column and --label-column."
        titles = map(normalize_title, header.cells)
        others = [title for title in titles if title and title not in needed]
        if any(has_image_suffix(row.cells[0]) for row in starts):
            remedy = "Its first line names no image that is here, so check --images."
        elif others and needed[0] not in missing:
            remedy += f" To store a column as it is, pass --field image --field {others[0]}."
        raise ValueError(
            f"{self.path} has no column {missing[0]!r}, only {header.cells!r:.200}. {remedy}"
        )
