"""The geometry of the page's charts, in the units of their SVG view boxes.

Real sizes crowd onto a few lines and points: most of COCO has a side of 640, and a fifth of it is 480 x 640.
Dots would hide one another there, so samples are counted in the cells of a grid, and shaded by the count.
A few huge images would squeeze the rest into a corner, so the axes may end before them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anybatch._core import Array

_CELLS = 36
_SHADES = 5
_SHOWN, _FAR = 0.98, 1.5
"""An axis ends at this quantile of the lengths, if the longest is this many times longer."""
_LEFT, _RIGHT, _TOP = 54, 428, 12
_MAP_BOTTOM, _HISTOGRAM_BOTTOM = 326, 136
"""The edges of the plotting areas, inside the view boxes of `page/report.html`."""
_MOST_RINGS = 8
_COMMONEST = 6


@dataclass(frozen=True)
class ChartBins:
    """`count` runs of `step` lengths each, from `least` on."""

    least: int
    step: int
    count: int

    @classmethod
    def around(cls, lengths: Array) -> ChartBins:
        least, most = int(lengths.min()), int(lengths.max())
        usual = int(np.quantile(lengths, _SHOWN, method="higher"))
        if most > _FAR * usual:
            most = usual
        step = _round_step((most - least + 1) / _CELLS)
        # Round sizes are the common ones, so they lie in the middle of their cells. One more ends each side.
        start = max(least // step - 1, 0) * step - step // 2
        return cls(start, step, (most - start) // step + 2)

    @property
    def most(self) -> int:
        return self.least + self.step * self.count

    def bin_of(self, lengths: Array) -> Array:
        return np.asarray((lengths - self.least) // self.step)

    def middle(self, length: int) -> float:
        return length - (length - self.least) % self.step + self.step / 2

    def span(self, position: int) -> str:
        low = self.least + position * self.step
        if self.step == 1:
            return f"{low:,}"
        return f"{max(low, 0):,} to {low + self.step - 1:,}"


@dataclass(frozen=True)
class AxisScale:
    """Maps `least` to `most` onto `start` to `end`."""

    least: float
    most: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = min(max((value - self.least) / (self.most - self.least), 0), 1)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        step = _round_step((self.most - self.least) / 6)
        first = -(-int(self.least) // step) * step
        ticks = []
        for position in range(first, int(self.most) + 1, step):
            label = f"{position // 1000:,}k" if position and step >= 5000 else f"{position:,}"
            ticks.append((self(position), label))
        return ticks


def _round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20 and so on that is at least this."""
    unit = 10 ** int(np.log10(max(least, 1)))
    return int(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least))


def size_map(sizes: Array, odd: Array, buckets: Sequence[Sequence[int]]) -> dict[str, object]:
    """Sizes `[n, 2]` as shaded cells, so the page is small for any `n`. `odd` sizes get a ring."""
    rows, columns = ChartBins.around(sizes[:, 0]), ChartBins.around(sizes[:, 1])
    x = AxisScale(columns.least, columns.most, _LEFT, _RIGHT)
    y = AxisScale(rows.least, rows.most, _MAP_BOTTOM, _TOP)
    row_of, column_of = rows.bin_of(sizes[:, 0]), columns.bin_of(sizes[:, 1])
    inside = (row_of < rows.count) & (column_of < columns.count)
    places, counts = np.unique(row_of[inside] * columns.count + column_of[inside], return_counts=True)
    floors = _shade_floors(int(counts.max(initial=1)))
    cells = []
    for place, count in zip(places.tolist(), counts.tolist()):
        row, column = divmod(place, columns.count)
        left, top = x(columns.least + column * columns.step), y(rows.least + (row + 1) * rows.step)
        shade = _shade(int(np.searchsorted(floors, count, "right")) - 1, len(floors))
        cells.append((left, top, shade, f"{rows.span(row)} by {columns.span(column)}: {count:,}"))

    def centre(height: int, width: int) -> tuple[float, float]:
        return x(columns.middle(width)), y(rows.middle(height))

    rings = dict.fromkeys(centre(*size) for size in odd.tolist())
    corners = []
    for height, width in buckets:
        if height < rows.most and width < columns.most:
            corners.append((*centre(height, width), f"{height} x {width}"))
    return {
        "x": x,
        "y": y,
        "cell": (round((x.end - x.start) / columns.count, 1), round((y.start - y.end) / rows.count, 1)),
        "cells": cells,
        "shades": _legend(floors, int(counts.max(initial=1))),
        "odd": list(rings)[:_MOST_RINGS],
        "buckets": corners,
        "beyond": int((~inside).sum()),
        "largest": sizes.max(axis=0).tolist(),
    }


def _shade_floors(most: int) -> list[int]:
    """The least count of each shade, in about equal ratios."""
    floors = {1}
    for position in range(1, _SHADES):
        floors.add(_round_step(most ** (position / _SHADES)))
    return sorted(floor for floor in floors if floor <= most)


def _shade(level: int, levels: int) -> int:
    """Fewer levels are spread over all the shades, and the last is always the darkest."""
    if levels == 1:
        return _SHADES - 1
    return round(level * (_SHADES - 1) / (levels - 1))


def _legend(floors: list[int], most: int) -> list[tuple[int, str]]:
    legend = []
    for level, (low, beyond) in enumerate(zip(floors, [*floors[1:], most + 1])):
        label = f"{low:,}" if beyond == low + 1 else f"{low:,} to {beyond - 1:,}"
        legend.append((_shade(level, len(floors)), label))
    return legend


def commonest_sizes(sizes: Array) -> tuple[int, list[tuple[list[int], int]]]:
    """The number of different sizes, and the commonest ones with their counts."""
    different, counts = np.unique(sizes, axis=0, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:_COMMONEST]
    order = order[counts[order] > 1]
    return len(different), list(zip(different[order].tolist(), counts[order].tolist()))


def histogram(lengths: Array, edges: Sequence[int]) -> dict[str, object]:
    bins = ChartBins.around(lengths)
    places = bins.bin_of(lengths)
    counts = np.bincount(places[places < bins.count])
    x = AxisScale(bins.least, bins.most, _LEFT, _RIGHT)
    y = AxisScale(0, 1.05 * counts.max(), _HISTOGRAM_BOTTOM, _TOP)
    width = round(max((x.end - x.start) / bins.count - 1, 1), 1)
    bars = []
    for position in np.flatnonzero(counts).tolist():
        count = int(counts[position])
        bars.append(
            (x(bins.least + position * bins.step), y(count), width, f"{bins.span(position)}: {count:,}")
        )
    shown = [x(edge + 1) for edge in sorted(set(edges)) if edge < bins.most]
    return {"x": x, "y": y, "bars": bars, "edges": shown, "beyond": len(lengths) - int(counts.sum())}
