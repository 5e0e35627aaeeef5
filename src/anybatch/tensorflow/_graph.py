"""Batching a `tf.data.Dataset` in the graph: measure, group, `padded_batch`, then each field's layout."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._collate import (
    DROPPED_BEFORE,
    LEFT_PADDING,
    FieldAxes,
    Keep,
    Nested,
    Pack,
    Pad,
    Stack,
    added_tables,
    assemble,
)
from anybatch._core import BatchError, BatchWarning, Path, format_path
from anybatch._loader import Collate, decide_fillers, warn_of_price
from anybatch._plan import PlanOptions
from anybatch.tensorflow._buckets import Buckets, choose_buckets, fit_one_shape
from anybatch.tensorflow._carry import Carrier
from anybatch.tensorflow._checks import check_shapes, columns_of, is_largest_field
from anybatch.tensorflow._equal_shapes import MOST_ROWS, make_key, number_in
from anybatch.tensorflow._fields import GraphField, map_elements, read_fields, traced
from anybatch.tensorflow._pack import finish_pack, finish_ragged, finish_sparse, indexed_field, packed_lengths
from anybatch.tensorflow._pad import find_fill, finish_pad, fitting, too_large
from anybatch.tensorflow._signature import only, output_shapes, planned_rows, round_up
from anybatch.tensorflow._source import Ending, find_ending
from anybatch.tensorflow._tensors import pad_to, shape_of


class GraphBatcher:
    """Everything that can be settled while the pipeline is built. `dataset()` then builds it."""

    def __init__(
        self,
        dataset: Any,
        collator: Collate,
        options: PlanOptions,
        *,
        bucket: bool,
        bucket_by: Any,
        sizes: Any,
    ) -> None:
        sample, self.walk, self.fields = read_fields(dataset, collator)
        if not self.fields:
            raise BatchError("The dataset's elements hold no tensor to batch.")
        collator = decide_fillers(
            collator, sample, max_shapes=options.max_shapes, drop_last=options.drop_last
        )
        self.collator, self.options = collator, options
        self.carrier = Carrier(dataset, self.fields)
        self.count = int(dataset.cardinality())
        unfilled = options.max_shapes is not None and not collator._fillers
        # A pass that never ends has no short batch.
        self.all_full = options.drop_last or (unfilled and find_ending(dataset) is Ending.NEVER)
        short = unfilled and not self.all_full
        self.buckets = None
        if bucket:
            self.buckets = choose_buckets(self.carrier, self.fields, bucket_by, sizes, options, short=short)
        self.short_batches = None if self.buckets is None else self.buckets.short_batches
        if short and self.buckets is None:
            self.short_batches = fit_one_shape(options, self.count)
            self.options = options = self.short_batches.options
        if self.short_batches is not None:
            warn_of_price(self.short_batches)
        self.planned = [field for field in self.fields if planned_rows(field.column)]
        self.static_rows = planned_rows(self.planned[0].column) if self.planned else None
        if self.buckets is not None and options.max_shapes is not None:
            self.static_rows = self.buckets.rows.tolist()
        elif options.max_shapes is not None and not self.planned:
            self.static_rows = [options.batch_size or 1]
        fillers = bool(collator._fillers) and self.static_rows is not None and not options.drop_last
        columns = columns_of(self.fields)
        self.real = collator._flag(sample, self.walk, columns)
        self.fills = {
            field.path: find_fill(field, collator.fill, columns, fillers=fillers, flagged=bool(collator.real))
            for field in self.fields
        }
        self.numbers = {path: fill.number for path, fill in self.fills.items()}
        if fillers and not (
            collator.real or collator.with_sizes or any(f.layout._siblings for f in self.fields)
        ):
            message = (
                'Static shapes add filler rows, and nothing marks them. Pass real="real" to get a flag a row.'
            )
            warnings.warn(message, BatchWarning, stacklevel=4)

    def dataset(self) -> Any:
        samples, drop_last = self.carrier.dataset, self.options.drop_last
        if self.buckets is None:
            batches = self.carrier.batch(
                samples, self.options.batch_size or 1, self.numbers, drop_last=drop_last
            )
        else:
            batches = self._group(self.buckets)
        if self.short_batches is not None:
            # A checkpoint of batches with filler rows has other buckets. It lacks this step, and so fails to load.
            batches = batches.take(np.iinfo(np.int64).max)
        return map_elements(batches, self._finish)

    def _group(self, buckets: Buckets) -> Any:
        places = [(field, axis) for field, axes in buckets.fields for axis in axes]

        # A sample that no bucket holds goes on alone and unpadded, to be reported by `_finish`.
        shapes, counts = np.vstack((buckets.shapes, [-1] * len(places))), np.append(buckets.rows, 1)

        def window_size(key: Any) -> Any:
            if self.options.mixing == 0 and not buckets.static:
                return number_in(key)
            return tf.gather(counts, self._bucket_of(key))

        def reduce(key: Any, window: Any) -> Any:
            targets: dict[Path, dict[int, Any]] = {}
            if buckets.static:
                shape = tf.gather(shapes, self._bucket_of(key))
                for at, (field, axis) in enumerate(places):
                    if isinstance(field.layout, Pad):
                        targets.setdefault(field.path, {})[axis] = shape[at]
            rows, drop_last = window_size(key), self.options.drop_last
            return self.carrier.batch(window, rows, self.numbers, drop_last=drop_last, targets=targets)

        return self.carrier.keyed(lambda vector: self._key(vector, buckets)).group_by_window(
            traced(lambda *sample: sample[-1]),
            traced(reduce),
            window_size_func=traced(window_size),
        )

    def _key(self, vector: Any, buckets: Buckets) -> Any:
        """Samples with the same key are batched together."""
        if self.options.mixing != 0:
            return self._first_bucket(vector, buckets)
        rounded = []
        for (field, axes), steps in zip(buckets.fields, buckets.multiples):
            lengths = tf.gather(vector, self.carrier.columns(field, axes))
            rounded.append((lengths + (steps - 1)) // steps * steps)
        if buckets.static:
            return make_key(tf.concat(rounded, 0), self._first_bucket(vector, buckets))
        rows = tf.constant(min(self.options.batch_size or MOST_ROWS, MOST_ROWS), tf.int64)
        if self.options.budget is not None:
            cost = tf.maximum(sum(map(tf.reduce_prod, rounded)), 1)
            rows = tf.clip_by_value(int(self.options.budget) // cost, 1, rows)
        return make_key(tf.concat(rounded, 0), rows)

    def _bucket_of(self, key: Any) -> Any:
        return number_in(key) if self.options.mixing == 0 else key

    def _first_bucket(self, vector: Any, buckets: Buckets) -> Any:
        """The first bucket that holds a sample, or the number of buckets if none does."""
        bounds = np.full((len(buckets.shapes) + 1, vector.shape[0]), np.iinfo(np.int64).max)
        bounds[:-1, [at for pair in buckets.fields for at in self.carrier.columns(*pair)]] = buckets.shapes
        return tf.argmax(tf.reduce_all(vector <= bounds, 1))

    def _finish(self, batch: Sequence[Any]) -> Any:
        parts = self.carrier.unload(batch, self.numbers)
        sizes = {path: own[0][1] for path, own in parts.items()}
        count = shape_of(batch[0])[0]
        entry, checks = self._entry(batch[-1], sizes, count)
        for field in self.fields:
            if isinstance(field.layout, (Pad, Stack)) and field.shape:
                checks += check_shapes(field, self.fields, sizes)
        with tf.control_dependencies(checks + self._check_budget(sizes, count)):
            rows = None
            if self.static_rows is not None and self.collator._fillers:
                rows = tf.gather(np.array(self.static_rows, np.int64), entry)
            values = {field.path: self._outputs(field, parts, entry, rows) for field in self.fields}
        length, known = count if rows is None else rows, self._known_rows()
        real = self.real
        extras = {real: tf.ensure_shape(tf.range(length) < count, [known])} if real else {}
        nones = {
            f.path: [None] for f in self.walk.fields if f.values[0] is None and isinstance(f.layout, Keep)
        }
        result = assemble(self.walk.root, nones | values, extras)
        if not self.collator.with_sizes:
            return result
        return result, self._size_tables(sizes, values, rows)

    def _size_tables(
        self, sizes: Mapping[Path, Any], values: Mapping[Path, list[Any]], rows: Any
    ) -> dict[Any, Any]:
        known = self._known_rows()
        tables, sized = {}, {}
        for field in self.fields:
            is_array = isinstance(field.example, tf.Tensor) and not isinstance(field.layout, (Stack, Keep))
            if is_array and (field.shape or self.collator._rules.layout(field.path)):
                table = _table(field, sizes[field.path], rows)
                tables[field.path] = tf.ensure_shape(table, [known, len(field.shape)])
                sized[field.path] = FieldAxes(len(field.shape), field.declared)
        # The graph packs no rows, so it never has a table of them.
        for added in added_tables(self.walk.root, sized):
            table = tables[added.field]
            if added.kind == DROPPED_BEFORE:
                table = tf.fill([shape_of(table)[0], 1], np.int64(added.dropped))
                tables[added.path] = tf.ensure_shape(table, [known, 1])
                continue
            if added.kind == LEFT_PADDING:
                table = shape_of(values[added.field][0])[1:] - table
            table = tf.gather(table, np.array(added.axes, np.int64), axis=1)
            tables[added.path] = tf.ensure_shape(table, [known, len(added.axes)])
        return {format_path(path): table for path, table in tables.items()}

    def _known_rows(self) -> int | None:
        if self.static_rows is not None and (self.collator._fillers or self.all_full):
            return only(self.static_rows)
        # A random resize may fill several buckets otherwise in the next pass. One bucket gets all samples.
        one_bucket = len(self.static_rows or ()) == 1 and self.options.mixing != 0
        if self.short_batches is not None and one_bucket and self.count >= 0:
            return self.short_batches.rows
        return self.options.batch_size if self.options.drop_last else None

    def _entry(self, keys: Any, sizes: Mapping[Path, Any], count: Any) -> tuple[Any, list[Any]]:
        """The first of a sampler's static shapes that holds every field and has enough rows."""
        if self.static_rows is None:
            return None, []
        if self.buckets is not None and self.options.max_shapes is not None:
            entry, (field, *others) = self._bucket_of(keys[0]), [f for f, _ in self.buckets.fields]
            fault = too_large(
                field, self.buckets.shapes, "".join(f" or {format_path(f.path)!r}" for f in others)
            )
            return entry, [field.require(entry < len(self.static_rows), fault, sizes[field.path])]
        if not self.planned:
            return 0, []
        fits = count <= np.array(self.static_rows, np.int64)
        for field in self.planned:
            fits &= fitting(field, tf.reduce_max(sizes[field.path], 0))
        field = self.planned[0]
        return tf.argmax(fits), [field.require(tf.reduce_any(fits), too_large(field), sizes[field.path])]

    def _check_budget(self, sizes: Mapping[Path, Any], count: Any) -> list[Any]:
        """Buckets keep the budget, except that a sample which is over it alone gets a batch of its own."""
        budget = self.options.budget
        if budget is None or self.buckets is None or self.buckets.static or self.options.oversize == "alone":
            return []
        cost = 0
        for field, axes in self.buckets.fields:
            lengths = tf.gather(tf.reduce_max(sizes[field.path], 0), axes)
            cost += tf.reduce_prod(
                round_up(lengths, field.layout) if isinstance(field.layout, Pad) else lengths
            )
        field = self.buckets.fields[0][0]
        advice = "Raise the budget, or give such a sample a batch of its own:\n  oversize='alone'"
        fault = field.fault(
            f"a sample is too large for the budget of {budget:,.0f}, even alone", advice=advice
        )
        return [field.require(count * cost <= int(budget), fault, sizes[field.path])]

    def _outputs(
        self, field: GraphField, parts: Mapping[Path, list[Any]], entry: Any, rows: Any
    ) -> list[Any]:
        if isinstance(field.example, tf.SparseTensor):
            return [finish_sparse(field, parts[field.path], rows)]
        if isinstance(field.layout, (Keep, Nested)):
            ragged = finish_ragged(field, parts[field.path], rows)
            dense = isinstance(ragged, tf.Tensor)
            return [tf.ensure_shape(ragged, (self._known_rows(), *field.shape)) if dense else ragged]
        fill, (padded, sizes) = self.fills[field.path], parts[field.path][0]
        if isinstance(field.layout, Pack):
            counts = None
            if field.layout.shift_by is not None:
                other = indexed_field(field, self.fields)
                numbers, table = parts[other.path][0]
                counts = packed_lengths(other, table) if other.shape else tf.cast(numbers, tf.int64)
            outputs = finish_pack(field, fill, padded, sizes, rows, counts)
        else:
            tables = {path: own[0][1] for path, own in parts.items()}
            spared = fill.unless_largest and is_largest_field(field, self.fields, tables)
            outputs = finish_pad(field, fill, padded, sizes, entry, rows, spared=spared)
        shapes = output_shapes(field.column, field.shape, self._known_rows())
        return [tf.ensure_shape(output, shape) for output, shape in zip(outputs, shapes)]


def _table(field: GraphField, sizes: Any, rows: Any) -> Any:
    """A field's sizes as the user gets them: after any cut, and with zeros for filler rows."""
    if getattr(field.layout, "truncate", False):
        cut = np.arange(len(field.shape)) == (field.declared or ())[0]
        sizes = tf.where(cut, packed_lengths(field, sizes)[:, None], sizes)
    return sizes if rows is None else pad_to(sizes, [rows, len(field.shape)], 0)
