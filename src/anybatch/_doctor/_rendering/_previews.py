"""What the page shows beyond the text: thumbnails, the spread of sizes, and two batches side by side."""

from __future__ import annotations

import base64
import io
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from anybatch._core import Array, Path, import_optional, parse_path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import Finding, random_order
from anybatch._doctor._scanning import THUMBNAIL_SIDE, ScannedField, small_rgb, spatial_axes
from anybatch._doctor._sources import refuse_huge_images
from anybatch._loader import BatchSampler
from anybatch._sizes import Axes

BUCKETS = 8
_MOST_TILES = 16
_MOST_PLANNED = 20_000


@dataclass
class Previews:
    """Reads samples again for the page. `planned` are the fields that are planned on, with their padded axes."""

    context: CheckContext
    planned: dict[Path, Axes]
    batch_size: int

    def charted_field(self) -> ChartedField | None:
        """The image if it is planned on, or else the first field that is."""
        if not self.planned:
            return None
        field = self.context.image
        if field is None or field.path not in self.planned:
            field = self.context.all_fields[next(iter(self.planned))]
        return ChartedField(field, self.planned[field.path], self.context.valid_rows(field), self.batch_size)

    def thumbnails(self, finding: Finding, row: int) -> list[str]:
        """The sample's image and, if the finding is about a mask or another image, that too."""
        if finding.kind == "bomb":
            return []
        paths = []
        if self.context.image:
            paths.append(self.context.image.path)
        field = self.context.all_fields.get(parse_path(finding.path))
        if field and field.role in ("image", "mask") and field.path not in paths:
            paths.append(field.path)
        thumbnails = [self.thumbnail(row, path) for path in paths]
        return [uri for uri in thumbnails if uri]

    def thumbnail(self, row: int, path: Path) -> str | None:
        """A data URI, or None for a value that cannot be read or drawn."""
        pillow = import_optional("PIL.Image")
        is_mask = self.context.all_fields[path].role == "mask"
        with suppress(Exception), refuse_huge_images(), np.errstate(all="ignore"):
            picture = pillow.fromarray(small_rgb(self.context.value(row, path), is_mask=is_mask))
            picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            buffer = io.BytesIO()
            picture.save(buffer, "JPEG", quality=82)
            return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        return None


class ChartedField:
    """The field whose sizes the page draws, on one or two of its axes."""

    def __init__(self, field: ScannedField, padded_axes: Axes, valid_rows: Array, batch_size: int) -> None:
        self.field = field
        self.valid_rows = valid_rows
        self._batch_size = batch_size
        self.axes = padded_axes[-2:]
        if field.role == "image":
            spatial = spatial_axes(field.shapes.max(axis=0).tolist())
            if set(padded_axes) <= set(spatial):
                self.axes = spatial
        # Planning a huge dataset would take long, so a seeded choice of samples stands for it.
        self._planned_rows = valid_rows
        if len(valid_rows) > _MOST_PLANNED:
            self._planned_rows = np.sort(valid_rows[random_order(len(valid_rows))[:_MOST_PLANNED]])

    def sizes(self, rows: Array) -> Array:
        return self.field.shapes[rows][:, self.axes].astype(np.int64)

    def odd_sizes(self, rows: Array) -> Array:
        """The sizes of samples that may have another rank than the rest, as a grey image has."""
        field = self.field
        sizes = [self.sizes(rows[field.has_shape[rows]])]
        if field.role == "image" and field.usual.rank != 2 and len(self.axes) == 2:
            for group in field.groups:
                if group.form.rank == 2:
                    sizes.append(group.shapes[np.isin(group.rows, rows)])
        return np.concatenate(sizes)

    def buckets(self) -> list[tuple[int, ...]]:
        sizes = self.sizes(self._planned_rows)
        sampler = BatchSampler(sizes, batch_size=self._batch_size, max_shapes=BUCKETS, rank=0, world_size=1)
        return [tuple(shape) for shape in sampler.shapes or ()]

    def typical_batches(self) -> dict[str, tuple[Array, float]]:
        """The samples and the padding of the random and the planned batch whose padding is the median."""
        sizes = self.sizes(self._planned_rows)
        batch_size = min(self._batch_size, _MOST_TILES)
        order = random_order(len(sizes)).tolist()
        ways = {
            "random": [order[start : start + batch_size] for start in range(0, len(order), batch_size)],
            "planned": list(BatchSampler(sizes, batch_size=batch_size, rank=0, world_size=1)),
        }
        typical = {}
        for name, batches in ways.items():
            full_size = max(map(len, batches))
            full = [batch for batch in batches if len(batch) == full_size]
            data_shares = [_data_share(sizes[batch]) for batch in full]
            median = int(np.argsort(data_shares)[len(full) // 2])
            typical[name] = self._planned_rows[full[median]], 1 - data_shares[median]
        return typical


def _data_share(sizes: Array) -> float:
    """The share of a padded batch that is not padding."""
    return float(sizes.prod(axis=1).mean() / max(sizes.max(axis=0).prod(), 1))
