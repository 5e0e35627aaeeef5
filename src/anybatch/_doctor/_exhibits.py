"""What the page shows beyond the text: thumbnails, the spread of sizes, and two batches side by side."""

from __future__ import annotations

import base64
import io
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._core import Array, Path, decode_raw, import_optional, parse_path
from anybatch._doctor._case import Case
from anybatch._doctor._cost import random_order
from anybatch._doctor._finding import Finding
from anybatch._doctor._roles import plane
from anybatch._doctor._scan import guarded
from anybatch._doctor._sources import OnDisk
from anybatch._loader import BatchSampler
from anybatch._sizes import Axes

BUCKETS = 8
_SIDE = 160
_MOST_TILES = 16
_MOST_PLANNED = 20_000
_CLASSES = np.array(
    [
        (30, 34, 46),
        (86, 180, 233),
        (230, 159, 0),
        (0, 158, 115),
        (240, 228, 66),
        (204, 121, 167),
        (213, 94, 0),
    ],
    np.uint8,
)


@dataclass
class Exhibits:
    """`planned` are the fields that the plan is made over, with their padded axes."""

    case: Case
    planned: dict[Path, Axes]
    batch_size: int

    @cached_property
    def path(self) -> Path | None:
        """The field that is drawn: the planned image if there is one."""
        image = self.case.image
        return image.path if image and image.path in self.planned else next(iter(self.planned), None)

    @cached_property
    def axes(self) -> Axes:
        """The one or two axes that are drawn."""
        assert self.path is not None
        track, padded = self.case.all_tracks[self.path], self.planned[self.path]
        if track.role == "image" and {*padded} <= {*(sides := plane(track.table.max(axis=0).tolist()))}:
            return sides
        return padded[-2:]

    @cached_property
    def sound(self) -> Array:
        assert self.path is not None
        return np.flatnonzero(self.case.all_tracks[self.path].known & ~self.case.faulty)

    @cached_property
    def rows(self) -> Array:
        """The sound samples, or a seeded choice of them where planning all would take long."""
        rows = self.sound
        return rows if len(rows) <= _MOST_PLANNED else np.sort(rows[random_order(len(rows))[:_MOST_PLANNED]])

    def sizes(self, rows: Array) -> Array:
        assert self.path is not None
        return self.case.all_tracks[self.path].table[rows][:, self.axes].astype(np.int64)

    def odd_sizes(self, rows: Array) -> Array:
        """The sizes of samples that may have another rank than the rest, as a grey image has."""
        assert self.path is not None
        track = self.case.all_tracks[self.path]
        flat = [g for g in track.groups if track.role == "image" and g.form.rank == 2 != track.usual.rank]
        grey = [group.shapes[np.isin(group.rows, rows)] for group in flat if len(self.axes) == 2]
        return np.concatenate([self.sizes(rows[track.known[rows]]), *grey])

    def buckets(self) -> list[tuple[int, ...]]:
        sampler = BatchSampler(
            self.sizes(self.rows), batch_size=self.batch_size, max_shapes=BUCKETS, rank=0, world_size=1
        )
        return [tuple(shape) for shape in sampler.shapes or ()]

    def batches(self) -> dict[str, tuple[Array, float]]:
        """The samples and the padding of the random and the planned batch whose padding is the median."""
        sizes, size = self.sizes(self.rows), min(self.batch_size, _MOST_TILES)
        order = random_order(len(sizes))
        ways: dict[str, list[Any]] = {
            "random": [order[start : start + size] for start in range(0, len(order), size)],
            "planned": list(BatchSampler(sizes, batch_size=size, rank=0, world_size=1)),
        }
        typical = {}
        for name, batches in ways.items():
            full = [batch for batch in batches if len(batch) == max(map(len, batches[:64]))]
            real = [
                sizes[batch].prod(axis=1).mean() / max(sizes[batch].max(axis=0).prod(), 1) for batch in full
            ]
            middle = int(np.argsort(real)[len(real) // 2])
            typical[name] = self.rows[full[middle]], 1 - float(real[middle])
        return typical

    def thumbnails(self, finding: Finding, row: int) -> list[str]:
        """The sample's image and, if the finding is about a mask, that too."""
        case, path = self.case, parse_path(finding.path)
        track = case.all_tracks.get(path)
        paths = [case.image.path] if case.image else []
        paths += [path] if track and track.role in ("image", "mask") and path not in paths else []
        return [] if finding.kind == "bomb" else [uri for own in paths if (uri := self.thumbnail(row, own))]

    def thumbnail(self, row: int, path: Path) -> str | None:
        """A data URI, or None for a value that cannot be read or drawn."""
        pillow, role = import_optional("PIL.Image"), self.case.all_tracks[path].role
        with suppress(Exception), guarded(), np.errstate(all="ignore"):
            picture = pillow.fromarray(pixels_of(self.case.value(row, path), role == "mask"))
            picture.thumbnail((_SIDE, _SIDE))
            picture.save(buffer := io.BytesIO(), "JPEG", quality=82)
            return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        return None


def pixels_of(value: Any, mask: bool) -> Array:
    """An image, a mask or a slice of a volume as 8-bit colour, small enough to work on."""
    value = value.open() if isinstance(value, OnDisk) else value
    if backend := backend_of(value):
        values = decode_raw(backend.to_numpy(value), backend.dtype_name(value))
    else:
        values = np.asarray(value if mask or value.mode[0] in "IF" else value.convert("RGB"))
    values = np.moveaxis(values, plane(values.shape), (0, 1))
    step = max(max(values.shape[:2]) // (2 * _SIDE), 1)
    values = values[::step, ::step]
    while values.ndim > 3:
        longest = 2 + int(np.argmax([length != 3 for length in values.shape[2:]]))
        values = values.take(values.shape[longest] // 2, longest)
    values = np.atleast_3d(values)
    if mask:
        classes = np.unique(values.max(axis=2), return_inverse=True)[1].reshape(values.shape[:2])
        return _CLASSES[classes % len(_CLASSES)]
    values = (
        values[..., :3]
        if values.shape[2] in (3, 4)
        else values[..., [values.shape[2] // 2 * (values.shape[2] > 4)] * 3]
    )
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return np.ascontiguousarray(values, np.uint8)
