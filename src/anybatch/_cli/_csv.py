"""Reads a table of sizes from a CSV file.

    Photo sizes,           a title, which is skipped
    height,width           the header
    px,px                  units, which are skipped
    480,640                the data
    Total,640              a summary, which is skipped with a remark

The `csv` module finds the separator and splits the cells. This module decides which rows are samples and which
columns are sizes. A row that might be a sample is never skipped: it is read, or refused with its line number.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

import numpy as np

from anybatch._core import Array, BatchError, first_few
from anybatch._plan import LONGEST_AXIS

_SEPARATORS = ["\t", ";", "|", ",", " "]
"""In order of preference: a comma or a space may also stand inside a number."""
_SNIFFED_LINES = 20
_PROBED_ROWS = 200

_MARKUP = re.compile(r"^(```\w*$|sep=.$|# [\W\d]*?$|# )", re.MULTILINE)
"""A Markdown fence, Excel's `sep=`, numbers that are commented out, and the mark before `np.savetxt`'s header."""
_NUMERIC = re.compile(
    r"[-+.,]?\d[\d.,'\u2019_\s]*(e[-+]?\d+)?|#?(n/?a|nan|null|none|-|-?inf(inity)?)|#[a-z/0]+[!?]", re.I
)
"""A number, or what programs write for a missing one."""
_GROUPED_DIGITS = re.compile(r"\d{1,3}((['\u2019\s]\d{3})+|(,\d{3}){2,}|(\.\d{3}){2,})")
_UNIT = re.compile(r"[(\[]?(px|pixels?|voxels?|count|int(eger|\d*)|-*)[)\]]?", re.I)
_NOTE = re.compile(r"(?!Unnamed)[\w ]+: ")
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")

_AXES = ("frames", "t", "depth", "slices", "d", "height", "rows", "h", "width", "cols", "w")
"""In the order of an array's axes, whatever the order of the columns."""
_AXIS = re.compile(rf"((image|img|video|num|n) ?)?(?P<axis>{'|'.join(_AXES)})( ?(px|pixels))?|axis \d+")
_IDENTIFIER = re.compile(r"|unnamed \d+|(.* )?(id|idx|index|label|class|file|filename|name|path|split|fold)")


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""

    def count_numbers(self) -> int:
        return sum(map(_is_numeric, self.cells))


class _CsvColumn(NamedTuple):
    position: int
    name: str


def read_csv(path: str, wanted: Sequence[str] | None) -> tuple[dict[str, Array], list[str]]:
    """Each field's sizes, and remarks on what was not used. Each of `wanted` lists one field's columns."""
    text = Path(path).read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise BatchError(f"{path} is not text in UTF-8. Save it as CSV UTF-8.")
    # Lines are emptied and not removed, so that errors give the file's own line numbers.
    text = _MARKUP.sub("", text)
    separator = _find_separator(text)
    rows = _read_rows(text, separator, path)
    header, first_rows = _split_header(list(islice(rows, _PROBED_ROWS)), separator)
    if not first_rows:
        raise BatchError(
            f"{path} has no rows of numbers, so no column holds sizes. Its separator was taken to be "
            f"{separator!r}. It needs one row a sample, all with the same number of cells:\n  height,width\n  480,640"
        )

    remarks: list[str] = []
    names = list(map(_normalise, header)) or [f"column {n + 1}" for n in range(len(first_rows[0].cells))]
    columns = [_CsvColumn(position, name) for position, name in enumerate(names)]
    if wanted:
        fields = [_named_columns(columns, field, path) for field in wanted]
    else:
        fields = _size_columns(columns, first_rows, bool(header), path, remarks)

    used = list(chain.from_iterable(fields))
    lengths = _read_sizes(chain(first_rows, rows), header, len(columns), used, path, remarks)
    sizes = np.fromiter(lengths, np.int64).reshape(-1, len(used))
    by_field = {}
    for field in fields:
        name = " x ".join(column.name for column in field)
        if name in by_field:
            raise BatchError(f"{path} has several columns named {name!r}. Give each a name of its own.")
        by_field[name] = sizes[:, [used.index(column) for column in field]]
    return by_field, remarks


def _is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell))


def _normalise(name: str) -> str:
    """A column's name as words in lower case: "imageHeight (px)" becomes "image height px"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def _find_separator(text: str) -> str:
    # The sniffer needs lines that agree, so it gets some from the middle, away from titles and closing notes.
    lines = [line for line in text.split("\n", _PROBED_ROWS)[:_PROBED_ROWS] if re.search(r"\d", line)]
    third = len(lines) // 3
    sample = "\n".join(lines[third : len(lines) - third][:_SNIFFED_LINES])
    # It would count the separators in quoted text, and take an apostrophe for a quote.
    sample = re.sub(r'"[^"]*"|\'', "", sample)
    sniffer = csv.Sniffer()
    sniffer.preferred = _SEPARATORS
    try:
        return sniffer.sniff(re.sub(" +", " ", sample), "".join(_SEPARATORS)).delimiter
    except csv.Error:
        return ","  # A single column has none.


def _read_rows(text: str, separator: str, path: str) -> Iterator[_CsvRow]:
    """The rows that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            row = _CsvRow(reader.line_num, list(map(str.strip, cells)))
            if any(row.cells):
                yield row
    except csv.Error as error:
        raise BatchError(f"{path} is not a CSV file: {error}") from error


def _split_header(rows: list[_CsvRow], separator: str) -> tuple[list[str], list[_CsvRow]]:
    """The names of the columns, if there are any, and the rows below them."""
    numeric = [row for row in rows if row.count_numbers()]
    if not numeric:
        return [], []
    # For an array, pandas writes the header `0,1`, or `,0,1` above an index.
    top = rows[0].cells
    numbered = [cell for cell in top if cell]
    if len(top) > 1 and top[-1] and numbered == list(map(str, range(len(numbered)))):
        return [f"axis {cell}" if cell else "" for cell in top], rows[1:]

    # The data begins with the first row that is like most others, or with damaged rows right above that one.
    usual_shape = median_high((row.count_numbers(), len(row.cells)) for row in numeric)
    start = [(row.count_numbers(), len(row.cells)) for row in rows].index(usual_shape)
    first_usual = rows[start]
    while start > 0 and _may_be_sample(rows, start - 1):
        start -= 1
    if start > 1 and _holds_units(rows[start - 1], rows[start - 2]):
        return rows[start - 2].cells, rows[start:]
    for position in reversed(range(start)):
        if _is_header(rows[position], first_usual, separator):
            return rows[position].cells, rows[position + 1 :]
    return [], rows[start:]


def _may_be_sample(rows: list[_CsvRow], position: int) -> bool:
    """Whether a row has a number, or is the likes of "about 120" right under the name of the only column."""
    row = rows[position]
    if row.count_numbers():
        return True
    has_line_above = position > 0 and rows[position - 1].line == row.line - 1
    return has_line_above and bool(re.fullmatch(r"\w+ \d+|\d+ \w+", ",".join(row.cells)))


def _holds_units(row: _CsvRow, above: _CsvRow) -> bool:
    """Whether a row under the header holds known units, or one word several times, as in "mm,mm"."""
    if above.count_numbers() or len(above.cells) != len(row.cells):
        return False
    words = [cell for cell in row.cells if cell]
    return len(set(words)) < len(words) or all(map(_UNIT.fullmatch, words))


def _is_header(row: _CsvRow, data: _CsvRow, separator: str) -> bool:
    """Whether a row above the data names the columns, and is no title or note."""
    if _NOTE.match(" ".join(row.cells)):
        return False
    if any(row.cells[1:]) or data.count_numbers() == 1:
        return True
    # One name right above "1,200" may head a single column. Such a file is ambiguous, and is refused later.
    return separator in ", " and len(row.cells) == 1 and row.line == data.line - 1


def _named_columns(columns: list[_CsvColumn], field: str, path: str) -> list[_CsvColumn]:
    """The columns that one `--columns` lists, by name or by number."""
    found = []
    for name in field.split(","):
        matches = [
            column for column in columns if _normalise(name) in (column.name, str(column.position + 1))
        ]
        if not matches:
            listed = first_few([column.name for column in columns], 12)
            raise BatchError(f"{path} has no column {name!r}. It has: {listed}.")
        found.append(matches[0])
    return found


def _size_columns(
    columns: list[_CsvColumn], rows: list[_CsvRow], has_header: bool, path: str, remarks: list[str]
) -> list[list[_CsvColumn]]:
    """The columns of each field. Axes make one field; without any, each column of numbers is a field."""
    numeric = []

    for column in columns:
        numbers = sum(_is_numeric(row.cell(column.position)) for row in rows)
        if 2 * numbers >= len(rows):
            numeric.append(column)

    axes = numeric
    if has_header:
        axes = sorted((column for column in columns if _AXIS.fullmatch(column.name)), key=_axis_order)
    if axes:
        fields = [axes]
    else:
        by_name = sorted(numeric, key=lambda column: column.name)
        fields = [[column] for column in by_name if not _IDENTIFIER.fullmatch(column.name)]
    if not fields:
        listed = first_few([column.name for column in columns], 12)
        raise BatchError(f"No column of {path} looks like a size. Choose among {listed} with --columns.")

    used = set().union(*fields)
    unused = [column.name for column in numeric if column.name and column not in used]
    if unused:
        remarks.append(f"Not used: {first_few(unused)}. --columns chooses others.")
    if len(fields) > 1:
        together = ",".join(field[0].name.replace(" ", "_") for field in fields)
        remarks.append(f"Each column is taken as a field. If they are the axes of one: --columns {together}")
    return fields


def _axis_order(column: _CsvColumn) -> int:
    match = _AXIS.fullmatch(column.name)
    return _AXES.index(match["axis"]) if match and match["axis"] else 0


def _read_sizes(
    rows: Iterator[_CsvRow],
    header: list[str],
    width: int,
    used: list[_CsvColumn],
    path: str,
    remarks: list[str],
) -> Iterator[int]:
    """The sizes, row by row. Summaries, repeated headers and closing notes are skipped."""
    first_note = None
    for row in rows:
        first_cell = row.cells[0]
        cells = [row.cell(column.position) for column in used]
        is_too_wide = any(row.cells[width:])
        is_sentence = is_too_wide or (" " in first_cell and not any(cells[1:]))
        if row.cells == header:
            continue
        if not first_cell.isdecimal() and _normalise(first_cell) in _SUMMARIES:
            remarks.append(f"Line {row.line} is a summary, and is not used.")
        elif is_sentence and not any(map(_is_numeric, cells)):
            first_note = first_note or row.line
        elif first_note:
            raise BatchError(f"{path}, line {first_note}: there is text among the rows. Delete that line.")
        elif is_too_wide:
            raise BatchError(
                f"{path}, line {row.line}: there are {len(row.cells)} cells, not {width}. Write numbers without "
                "separators. If the comma separates columns, name each of them in the header."
            )
        else:
            for cell, column in zip(cells, used):
                is_plain = cell.isdecimal() and len(cell) < 10
                yield int(cell) if is_plain else _parse_size(cell, f"{path}, line {row.line}: {column.name}")
    if first_note:
        remarks.append(f"From line {first_note} on there is only text, which is not used.")


def _parse_size(cell: str, where: str) -> int:
    if not cell:
        raise BatchError(f"{where} is empty. Fill it in, or delete the row.")
    if re.fullmatch(r"\+?\d{1,3}[.,]\d{3}", cell):
        raise BatchError(
            f"{where} is {cell!r}, which may be thousands or a fraction. Write whole numbers without separators."
        )
    digits = _GROUPED_DIGITS.sub(lambda match: re.sub(r"\D", "", match[0]), cell)
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        number = float("nan")
    if number.is_integer() and 0 <= number <= LONGEST_AXIS:
        return int(number)
    advice = "Correct it, or delete the line if it is no sample."
    if re.fullmatch(r"\d*[.,]\d+", cell):
        advice = "Count pixels, frames or tokens, not seconds."
    raise BatchError(
        f"{where} is {cell[:40]!r}, but a size is a whole number from 0 to {LONGEST_AXIS:,}. {advice}"
    )
