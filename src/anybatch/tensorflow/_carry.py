"""Getting samples through `padded_batch` together with their shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._core import Path
from anybatch.tensorflow._fields import GraphField, map_elements, parts_of, traced
from anybatch.tensorflow._tensors import PADDED_BATCH_RANK, shape_of, unflatten


class Carrier:
    """`dataset` has each sample as a flat tuple: one vector of shapes, then the fields' dense tensors.

    Only shapes that the graph does not know are in the vector, since each operation on a single sample
    costs microseconds.
    """

    def __init__(self, dataset: Any, fields: Sequence[GraphField]) -> None:
        self._source, self._fields = dataset, fields
        self._parts: list[tuple[Path, Any, slice | None]] = []
        self.dataset = map_elements(dataset, self._flatten)

    def replace(self, dataset: Any) -> None:
        """Take the flat samples from another dataset."""
        self._source, self.dataset = None, dataset

    def keyed(self, key: Callable[[Any], Any]) -> Any:
        """`dataset` with `key(vector)` last. A key function that only picks an element is never called."""
        if self._source is None:
            return self.dataset.map(traced(lambda *flat: (*flat, key(flat[0]))))

        def flatten(sample: Any) -> tuple[Any, ...]:
            flat = self._flatten(sample)
            return *flat, key(flat[0])

        return map_elements(self._source, flatten)

    def _flatten(self, sample: Any) -> tuple[Any, ...]:
        parts = [(field.path, part) for field in self._fields for part in parts_of(field, sample)]
        measured, end, self._parts = [], 0, []
        for path, part in parts:
            place = None
            if not part.shape.is_fully_defined():
                place, end = slice(end, end + part.shape.rank), end + part.shape.rank
                measured.append(shape_of(part))
            self._parts.append((path, tf.TensorSpec(part.shape, part.dtype), place))
        sizes = tf.concat(measured, 0) if measured else tf.zeros(0, tf.int64)
        return sizes, *(tf.reshape(part, [-1]) if _is_flat(part) else part for _, part in parts)

    def columns(self, field: GraphField, axes: Sequence[int]) -> list[int]:
        """Where some axes of a field of unknown shape are in the vector."""
        place = next(place for path, _, place in self._parts if path == field.path)
        assert place is not None
        return [place.start + axis for axis in axes]

    def batch(
        self,
        dataset: Any,
        size: Any,
        fills: Mapping[Path, Any],
        *,
        drop_last: bool,
        targets: Mapping[Path, Mapping[int, Any]] | None = None,
    ) -> Any:
        """Pad to the largest sample, or at once to `targets`, which has lengths by field and axis."""
        shapes = [spec.shape for spec in dataset.element_spec]
        for at, (path, spec, _) in enumerate(self._parts, 1):
            if targets and path in targets and not _is_flat(spec):
                lengths = [targets[path].get(a, -1) if n is None else n for a, n in enumerate(spec.shape)]
                shapes[at] = tf.stack([tf.cast(length, tf.int64) for length in lengths])
        values = (np.int64(0), *self._fills(fills), np.int64(0))[: len(shapes)]
        return dataset.padded_batch(size, tuple(shapes), values, drop_remainder=drop_last)

    def unload(self, batch: Sequence[Any], fills: Mapping[Path, Any]) -> dict[Path, list[tuple[Any, Any]]]:
        """For each field, the padded batch and the `[B, rank]` sizes of each of its parts."""
        found: dict[Path, list[tuple[Any, Any]]] = {}
        for (path, spec, place), padded, fill in zip(self._parts, batch[1:], self._fills(fills)):
            sizes = self._sizes(spec, place, batch[0])
            padded = unflatten(padded, sizes, fill) if _is_flat(spec) else padded
            found.setdefault(path, []).append((padded, sizes))
        return found

    def _fills(self, fills: Mapping[Path, Any]) -> list[Any]:
        """A field's first part takes its fill. The others are row lengths."""
        left = dict(fills)
        return [tf.constant(left.pop(path, 0), spec.dtype) for path, spec, _ in self._parts]

    @staticmethod
    def _sizes(spec: Any, place: slice | None, vector: Any) -> Any:
        if place is not None:
            return vector[..., place]
        known = tf.constant(spec.shape.as_list(), tf.int64)
        return known if vector.shape.rank == 1 else tf.tile(known[None], [shape_of(vector)[0], 1])


def _is_flat(part: Any) -> bool:
    return bool(part.shape.rank > PADDED_BATCH_RANK)
