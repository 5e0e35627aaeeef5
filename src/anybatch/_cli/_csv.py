"""Sizes from a CSV file, as scripts and spreadsheets save one."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from anybatch._cli._csv_layout import NUMBER, Table, count_numbers, find_table
from anybatch._core import Array, BatchError, first_few
from anybatch._plan import LONGEST_AXIS

_WHOLE = re.compile(
    r"\+?(\d{1,3}(?:(?:['\u2019_\s]\d{3})+|(?:,\d{3}){2,}|(?:\.\d{3}){2,})|\d+)(?:[.,](?:0{1,2}|0{4,}))?"
)
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?\d\d?")
_AXES = ("frames", "t", "depth", "slices", "d", "height", "rows", "h", "width", "cols", "w")
"""In the order of an array's axes, whatever the order of the columns."""
_AXIS = re.compile(rf"((image|img|video|num|n) ?)?(?P<axis>{'|'.join(_AXES)})( ?(px|pixels))?|axis \d+")
_IDENTIFIER = re.compile(r"|unnamed \d+|(.* )?(id|idx|index|label|class|file|filename|name|path|split|fold)")
_TOTALS = frozenset({"total", "totals", "grand total", "sum", "mean", "average"})


@dataclass(frozen=True)
class _Column:
    at: int
    name: str


def read_csv(path: str, wanted: Sequence[str] | None) -> tuple[dict[str, Array], list[str]]:
    """Each field's sizes, and remarks on what was not used. Each of `wanted` lists one field's columns."""
    text = Path(path).read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise BatchError(f"{path} is not text in UTF-8. Save it as CSV UTF-8.")
    try:
        table = find_table(text)
        if not table.first:
            raise BatchError(
                f"{path} has no rows of numbers. It needs one a sample:\n  height,width\n  480,640"
            )
        fields, remarks = _choose(table, wanted, path)
        used = [column for field in fields for column in field]
        sizes = np.fromiter(_numbers(table, used, path, remarks), np.int64).reshape(-1, len(used))
    except csv.Error as error:
        raise BatchError(f"{path} is not a CSV file: {error}") from error
    by_field = {}
    for field in fields:
        name = " x ".join(column.name for column in field)
        if name in by_field:
            raise BatchError(f"{path} has several columns named {name!r}. Give each a name of its own.")
        by_field[name] = sizes[:, [used.index(column) for column in field]]
    return by_field, remarks


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _choose(table: Table, wanted: Sequence[str] | None, path: str) -> tuple[list[list[_Column]], list[str]]:
    """The columns of each field."""
    columns = []
    for at, cell in enumerate(table.top):
        columns.append(_Column(at, _words(cell) if table.header else f"column {at + 1}"))
    if wanted:
        return [[_find(columns, name, path) for name in field.split(",")] for field in wanted], []
    numeric = [column for column in columns if _holds_numbers(table, column)]
    axes = numeric
    if table.header:
        axes = sorted((column for column in columns if _AXIS.fullmatch(column.name)), key=_axis_order)
    if axes:
        fields = [axes]
    else:
        by_name = sorted(numeric, key=lambda column: column.name)
        fields = [[column] for column in by_name if not _IDENTIFIER.fullmatch(column.name)]
    if not fields:
        listed = first_few([column.name for column in columns], 12)
        raise BatchError(f"No column of {path} looks like a size. Choose among {listed} with --columns.")
    unused = [c.name for c in numeric if c.name and not any(c in field for field in fields)]
    remarks = [f"Not used: {first_few(unused)}. --columns chooses others."] if unused else []
    if len(fields) > 1:
        together = ",".join(field[0].name.replace(" ", "_") for field in fields)
        remarks.append(f"Each column is taken as a field. If they are the axes of one: --columns {together}")
    return fields, remarks


def _holds_numbers(table: Table, column: _Column) -> bool:
    cells = [row.cells[column.at] for row in table.first if column.at < len(row.cells)]
    return 2 * count_numbers(cells) >= len(table.first)


def _axis_order(column: _Column) -> int:
    match = _AXIS.fullmatch(column.name)
    return _AXES.index(match["axis"]) if match and match["axis"] else 0


def _find(columns: list[_Column], name: str, path: str) -> _Column:
    for column in columns:
        if _words(name) in (column.name, str(column.at + 1)):
            return column
    raise BatchError(f"{path} has no column {name!r}. It has: {first_few([c.name for c in columns], 12)}.")


def _numbers(table: Table, used: list[_Column], path: str, remarks: list[str]) -> Iterator[int]:
    """The sizes, row by row. The header may come again, and notes may follow the last row."""
    top, note = table.top, None
    for line, cells in chain(table.first, table.rest):
        own = [cells[column.at] if column.at < len(cells) else "" for column in used]
        if not cells[0].isdecimal() and _words(cells[0]) in _TOTALS:
            remarks.append(f"Line {line} is a summary, and is not used.")
        elif not any(map(NUMBER.fullmatch, own)) and (
            cells == table.header or (" " in cells[0] and not any(own[1:]))
        ):
            note = note if cells == table.header else note or line
        elif note is not None:
            raise BatchError(f"{path}, line {note}: there is text among the rows. Delete that line.")
        elif any(cells[len(top) :]):
            raise BatchError(
                f"{path}, line {line}: there are {len(cells)} cells, where {len(top)} are expected. "
                "Write numbers without separators."
            )
        else:
            for cell, column in zip(own, used):
                plain = cell.isdecimal() and len(cell) < 10
                yield int(cell) if plain else _whole(cell, f"{path}, line {line}: {column.name}")
    if note is not None:
        remarks.append(f"From line {note} on there is only text, which is not used.")


def _whole(cell: str, where: str) -> int:
    if match := _WHOLE.fullmatch(cell) or _SCIENTIFIC.fullmatch(cell):
        number = float(re.sub(r"\D", "", match[1]) if match.re is _WHOLE else cell)
        if number.is_integer() and number <= LONGEST_AXIS:
            return int(number)
    if not cell:
        raise BatchError(f"{where} is empty. Fill it in, or delete the row.")
    if re.fullmatch(r"\d{1,3}[.,]\d{3}", cell):
        message = f"{where} is {cell!r}, which may be thousands or a fraction. Write whole numbers without separators."
    else:
        message = f"{where} is {cell[:40]!r}, but a size is a whole number from 0 to {LONGEST_AXIS:,}."
        if re.fullmatch(r"\d*[.,]\d+", cell):
            message += " Count pixels, frames or tokens, not seconds."
        else:
            message += " Correct it, or delete the line if it is no sample."
    if "," in cell:
        message += " If the comma separates columns, name each of them in the header."
    raise BatchError(message)
