"""Where the table lies in a CSV file: its separator, its header and its first row of data.

    Photo sizes,           a title
    # Exported: Monday     a note
    height,width           the header
    px,px                  units
    480,640                the data

Only the first rows are looked at. A row that might be data is kept, so that its fault is reported.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import median_high
from typing import NamedTuple

_SPACE = r"[^\S\t]"
"""What may stand between thousands. A tab never does."""
NUMBER = re.compile(
    rf"[-+]?[.,]?\d(?:[\d.,'\u2019_]|{_SPACE})*([eE][-+]?\d+)?"
    r"|#?(?i:n/?a|nan|null|none|-|-?inf(inity)?)|#[A-Z/0]+[!?]"
)
"""What stands where a number should, whether or not it is a size."""

_SEPARATORS = ",;\t| "
_GLANCE_ROWS, _GLANCE_CHARACTERS = 200, 100_000
_DECLARED_SEPARATOR = re.compile(r"sep=(.)\n")
_NO_ROW = re.compile(r"^(```\w*|# [\W\d]*?)$", re.MULTILINE)
"""A Markdown fence, or numbers that are commented out."""
_COMMENT_MARK = re.compile(r"^# ", re.MULTILINE)
"""`np.savetxt` writes it before the header."""
_NOTE = re.compile(r"(?!Unnamed)[\w ]+: ")
_UNSPLIT_ROW = re.compile(r",|\s\d+$")
"""In a lone name, the sign of a row that another separator would split."""
_WORDS_AND_NUMBER = re.compile(r"\w+ \d+|\d+ \w+")
_UNIT = re.compile(r"[(\[]?(px|pixels?|voxels?|count|int(eger|\d*)|-|)[)\]]?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def numbers(self) -> int:
        return count_numbers(self.cells)

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


@dataclass(frozen=True)
class Table:
    header: list[str] | None
    first: list[Row]
    """The first rows of data."""
    rest: Iterator[Row]

    @property
    def top(self) -> list[str]:
        """The cells of the header, or else of the first row."""
        return self.header or self.first[0].cells


def count_numbers(cells: Iterable[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def find_table(text: str) -> Table:
    # Lines are emptied and not removed, so that errors give the file's own line numbers.
    text = _COMMENT_MARK.sub("", _NO_ROW.sub("", text))
    if declared := _DECLARED_SEPARATOR.match(text):
        return _read(text[declared.end() - 1 :], declared[1])
    start = text[:_GLANCE_CHARACTERS]
    separator = max(_SEPARATORS, key=lambda candidate: _agreement(_read(start, candidate)))
    return _read(text, separator)


def _agreement(table: Table) -> tuple[int, bool]:
    """How well the rows agree with their header, or with one another. Several columns win a tie."""
    if not table.first:
        return 0, False
    width = len(table.top)
    score = sum(len(row.cells) == width and row.numbers > 0 for row in table.first)
    if table.header and (width > 1 or not _UNSPLIT_ROW.search(table.header[0])):
        score *= 2
    return score, width > 1


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        row = Row(reader.line_num, list(map(str.strip, cells)))
        if any(row.cells):
            yield row


def _read(text: str, separator: str) -> Table:
    rest = _rows(text, separator)
    rows = list(islice(rest, _GLANCE_ROWS))
    numeric = [row for row in rows if row.numbers]
    if not numeric:
        return Table(None, [], rest)
    if header := _numbered_header(rows[0].cells):
        return Table(header, rows[1:], rest)
    usual = median_high(row.numbers for row in numeric)
    width = median_high(len(row.cells) for row in numeric)

    for at, (row, below) in enumerate(pairwise(rows)):
        among_data = len(row.cells) == width and below.numbers > 0
        if row.numbers >= usual and (among_data or row.numbers == len(row.filled)):
            break
        if _is_header(row, below, usual):
            if at and _holds_units(row, rows[at - 1]):
                return Table(rows[at - 1].cells, rows[at + 1 :], rest)
            if at and _is_spoilt_size(row, rows[at - 1]):
                return Table(rows[at - 1].cells, rows[at:], rest)
            return Table(row.cells, rows[at + 1 :], rest)

    start = next(at for at, row in enumerate(rows) if row.numbers >= usual)
    while start and rows[start - 1].numbers and len(rows[start - 1].cells) == width:
        start -= 1
    return Table(None, rows[start:], rest)


def _numbered_header(cells: list[str]) -> list[str] | None:
    """The header that pandas writes for an array: `0,1`, or `,0,1` above an index."""
    index = cells[:1] == [""]
    names = cells[1:] if index else cells
    if len(cells) < 2 or names != [str(at) for at in range(len(names))]:
        return None
    header = [f"axis {name}" for name in names]
    return ["", *header] if index else header


def _is_header(row: Row, below: Row, usual: int) -> bool:
    if row.numbers or not below.numbers or _NOTE.match(" ".join(row.filled)):
        return False
    columns = max(usual, below.numbers)
    if columns > 1 and row.filled == row.cells[:1]:
        # A title, unless it is a bare name right above its numbers, whose commas may be thousands.
        is_title = len(row.cells) > 1 or " " in row.cells[0] or below.line > row.line + 1
        return not is_title
    # An index has no name.
    return len(row.filled) >= columns - 1


def _is_spoilt_size(row: Row, above: Row) -> bool:
    """Whether this is the likes of `about 120` right under the name of the only column."""
    if len(row.cells) != 1 or len(above.cells) != 1 or above.line + 1 != row.line:
        return False
    return bool(_WORDS_AND_NUMBER.fullmatch(row.cells[0]))


def _holds_units(row: Row, above: Row) -> bool:
    if above.numbers or len(above.cells) != len(row.cells) or len(above.filled) < len(row.filled):
        return False
    repeats = len(set(row.filled)) < len(row.filled)
    return repeats or all(map(_UNIT.fullmatch, row.cells))
