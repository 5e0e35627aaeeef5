"""What the page shows beyond the text: thumbnails, the spread of sizes, and two batches side by side."""

from __future__ import annotations

import base64
import io
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from anybatch._core import Array, Path, import_optional, parse_path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import Finding, random_order
from anybatch._doctor._scanning import THUMBNAIL_SIDE, small_rgb, spatial_axes
from anybatch._doctor._sources import refuse_huge_images
from anybatch._loader import BatchSampler
from anybatch._sizes import Axes

BUCKETS = 8
_MOST_TILES = 16
_MOST_PLANNED = 20_000


@dataclass
class Previews:
    """`planned` are the fields that the plan is made over, with their padded axes."""

    context: CheckContext
    planned: dict[Path, Axes]
    batch_size: int

    @cached_property
    def path(self) -> Path | None:
        """The field that is drawn: the planned image if there is one."""
        image = self.context.image
        return image.path if image and image.path in self.planned else next(iter(self.planned), None)

    @cached_property
    def axes(self) -> Axes:
        """The one or two axes that are drawn."""
        assert self.path is not None
        field, padded = self.context.all_fields[self.path], self.planned[self.path]
        if field.role == "image" and {*padded} <= {
            *(sides := spatial_axes(field.shapes.max(axis=0).tolist()))
        }:
            return sides
        return padded[-2:]

    @cached_property
    def valid(self) -> Array:
        assert self.path is not None
        return np.flatnonzero(self.context.all_fields[self.path].has_shape & ~self.context.faulty)

    @cached_property
    def rows(self) -> Array:
        """The sound samples, or a seeded choice of them where planning all would take long."""
        rows = self.valid
        return rows if len(rows) <= _MOST_PLANNED else np.sort(rows[random_order(len(rows))[:_MOST_PLANNED]])

    def sizes(self, rows: Array) -> Array:
        assert self.path is not None
        return self.context.all_fields[self.path].shapes[rows][:, self.axes].astype(np.int64)

    def odd_sizes(self, rows: Array) -> Array:
        """The sizes of samples that may have another rank than the rest, as a grey image has."""
        assert self.path is not None
        field = self.context.all_fields[self.path]
        flat = [g for g in field.groups if field.role == "image" and g.form.rank == 2 != field.usual.rank]
        grey = [group.shapes[np.isin(group.rows, rows)] for group in flat if len(self.axes) == 2]
        return np.concatenate([self.sizes(rows[field.has_shape[rows]]), *grey])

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
        context, path = self.context, parse_path(finding.path)
        field = context.all_fields.get(path)
        paths = [context.image.path] if context.image else []
        paths += [path] if field and field.role in ("image", "mask") and path not in paths else []
        return [] if finding.kind == "bomb" else [uri for own in paths if (uri := self.thumbnail(row, own))]

    def thumbnail(self, row: int, path: Path) -> str | None:
        """A data URI, or None for a value that cannot be read or drawn."""
        pillow, role = import_optional("PIL.Image"), self.context.all_fields[path].role
        with suppress(Exception), refuse_huge_images(), np.errstate(all="ignore"):
            picture = pillow.fromarray(small_rgb(self.context.value(row, path), role == "mask"))
            picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            picture.save(buffer := io.BytesIO(), "JPEG", quality=82)
            return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        return None
