"""The geometry of the page's charts, in the units of their SVG view boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anybatch._dtypes import Array

_BINS = 40
_CELLS = 90


@dataclass(frozen=True)
class Scale:
    """Maps 0 to `most` onto `start` to `end`."""

    most: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return round(self.start + min(value / self.most, 1) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        unit = 10 ** np.floor(np.log10(max(self.most / 5, 1)))
        step = int(next(unit * n for n in (1, 2, 5, 10) if self.most / (unit * n) <= 5.5))
        return [
            (self(at), f"{at // 1000:,}k" if at and step >= 10_000 else f"{at:,}")
            for at in range(0, int(self.most) + 1, step)
        ]


def scatter(sizes: Array, odd: Array, buckets: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Sizes `[n, 2]` as dots whose area grows with their count, so the page is small for any `n`."""
    most = 1.06 * np.maximum(
        sizes.max(axis=0), np.minimum(odd.max(axis=0, initial=0), 1.5 * sizes.max(axis=0))
    )
    y, x = Scale(max(most[0], 1), 326, 12), Scale(max(most[1], 1), 54, 428)
    cells = (sizes / np.maximum(most, 1) * _CELLS).astype(np.int64) @ (_CELLS, 1)
    _, first, counts = np.unique(cells, return_index=True, return_counts=True)
    radii = 2 + 6 * np.sqrt((counts - 1) / counts.max())
    return {
        "x": x,
        "y": y,
        "dots": [(x(w), y(h), round(r, 1)) for (h, w), r in zip(sizes[first].tolist(), radii.tolist())],
        "odd": sorted({(x(w), y(h)) for h, w in odd.tolist()}),
        "buckets": [(x(w), y(h), f"{h} x {w}") for h, w in buckets],
    }


def histogram(lengths: Array, edges: Sequence[int]) -> dict[str, Any]:
    step = int(lengths.max()) // _BINS + 1
    counts = np.bincount(lengths // step)
    x, y = Scale(step * (len(counts) + 1), 54, 428), Scale(1.05 * counts.max(), 136, 12)
    bars = [
        (
            x(at * step),
            y(count),
            round(max(x(step) - x(0) - 1, 1), 1),
            f"{at * step:,} to {at * step + step - 1:,}: {count:,}",
        )
        for at, count in enumerate(counts.tolist())
        if count
    ]
    return {"x": x, "y": y, "bars": bars, "edges": [x(edge + 1) for edge in sorted(set(edges))]}
