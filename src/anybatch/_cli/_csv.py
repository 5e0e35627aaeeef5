"""Sizes from a CSV file, as scripts and spreadsheets save one."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TypeAlias

import numpy as np

from anybatch._errors import BatchError, some
from anybatch._plan._table import LONGEST_AXIS, Array

_SEPARATORS = ",;\t| "
_GLANCE = 200
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,'\u2019_\s]*([eE][-+]?\d+)?|#?(?i:n/?a|nan|null|none|-)")
"""What stands where a number should, whether or not it is a size."""
_WHOLE = re.compile(
    r"\+?(\d{1,3}(?:(?:['\u2019_\s]\d{3})+|(?:,\d{3}){2,}|(?:\.\d{3}){2,})|\d+)(?:[.,](?:0{1,2}|0{4,}))?"
)
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?\d\d?")
_AXIS = re.compile(
    r"((image|img|video|num|n) ?)?(height|width|depth|frames|slices|rows|cols|[hwdt])( ?(px|pixels))?"
)
_IDENTIFIER = re.compile(r"|unnamed \d+|(.* )?(id|idx|index|label|class|file|filename|name|path|split|fold)")
_TOTALS = frozenset({"total", "totals", "grand total", "sum", "mean", "average"})

Row: TypeAlias = tuple[int, list[str]]
"""A line number and its cells."""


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
        rows = _rows(text, max(_SEPARATORS, key=lambda separator: _fit(text[:100_000], separator)))
        header, first = _split(list(islice(rows, _GLANCE)))
        if not first:
            raise BatchError(
                f"{path} has no rows of numbers. It needs one a sample:\n  height,width\n  480,640"
            )
        fields, remarks = _choose(header, [cells for _, cells in first], wanted, path)
        used = [column for field in fields for column in field]
        numbers = _numbers(chain(first, rows), used, header or first[0][1], path, remarks)
        table = np.fromiter(numbers, np.int64).reshape(-1, len(used))
    except csv.Error as error:
        raise BatchError(f"{path} is not a CSV file: {error}") from error
    names = (" x ".join(column.name for column in field) for field in fields)
    return {name: table[:, [*map(used.index, field)]] for name, field in zip(names, fields)}, remarks


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = list(map(str.strip, row))
        if any(cells):
            yield reader.line_num, cells


def _count(cells: Iterable[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _split(rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
    """The header, if there is one, and the rows of data. What stands above them is a title."""
    counts = [_count(cells) for _, cells in rows]
    usual = sorted(counts)[len(counts) // 2] if rows else 0
    for at, (_, cells) in enumerate(rows[:-1]):
        if counts[at] == sum(map(bool, cells)):
            break
        if not counts[at] and counts[at + 1] and sum(map(bool, cells)) >= max(usual, counts[at + 1]) - 1:
            return cells, rows[at + 1 :]
    return None, next((rows[at:] for at, count in enumerate(counts) if count >= max(usual, 1)), [])


def _fit(text: str, separator: str) -> tuple[int, bool]:
    """How well the rows that this separator gives agree with their header, or with one another."""
    header, rows = _split(list(islice(_rows(text, separator), _GLANCE)))
    width = len(header or (rows[0][1] if rows else ()))
    even = sum(len(cells) == width and _count(cells) > 0 for _, cells in rows)
    return even * (1 + bool(header)), width > 1


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _choose(
    header: list[str] | None, rows: list[list[str]], wanted: Sequence[str] | None, path: str
) -> tuple[list[list[_Column]], list[str]]:
    """The columns of each field."""
    names = map(_words, header) if header else (f"column {at + 1}" for at in range(len(rows[0])))
    columns = [_Column(at, name) for at, name in enumerate(names)]
    if wanted:
        return [[_find(columns, name, path) for name in field.split(",")] for field in wanted], []
    numeric = [c for c in columns if 2 * _count(row[c.at] for row in rows if c.at < len(row)) >= len(rows)]
    axes = [column for column in columns if _AXIS.fullmatch(column.name)] if header else numeric
    fields = [axes] if axes else [[column] for column in numeric if not _IDENTIFIER.fullmatch(column.name)]
    if not fields:
        listed = some([column.name for column in columns], 12)
        raise BatchError(f"No column of {path} looks like a size. Choose among {listed} with --columns.")
    unused = [c.name for c in numeric if c.name and not any(c in field for field in fields)]
    remarks = [f"Not used: {some(unused)}. --columns chooses others."] if unused else []
    if len(fields) > 1:
        together = ",".join(field[0].name.replace(" ", "_") for field in fields)
        remarks.append(f"Each column is taken as a field. If they are the axes of one: --columns {together}")
    return fields, remarks


def _find(columns: list[_Column], name: str, path: str) -> _Column:
    for column in columns:
        if _words(name) in (column.name, str(column.at + 1)):
            return column
    raise BatchError(f"{path} has no column {name!r}. It has: {some([c.name for c in columns], 12)}.")


def _numbers(
    rows: Iterable[Row], used: list[_Column], top: list[str], path: str, remarks: list[str]
) -> Iterator[int]:
    """The sizes, row by row. `top` is the header, or the first row. Notes may follow the last row."""
    note = None
    for line, cells in rows:
        own = [cells[column.at] if column.at < len(cells) else "" for column in used]
        if not cells[0].isdecimal() and _words(cells[0]) in _TOTALS:
            remarks.append(f"Line {line} is a summary, and is not used.")
        elif not any(map(_NUMBER.fullmatch, own)) and (
            cells == top or (" " in cells[0] and not any(own[1:]))
        ):
            note = note if cells == top else note or line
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
        raise BatchError(
            f"{where} is {cell!r}, which may be thousands or a fraction. Write whole numbers without separators."
        )
    raise BatchError(
        f"{where} is {cell[:40]!r}, but a size is a whole number from 0 to {LONGEST_AXIS:,}. "
        "Count pixels, frames or tokens, not seconds."
    )
