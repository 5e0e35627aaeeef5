"""The whole pipeline in the graph: flatten, group, `padded_batch`, and then each field's layout."""

from __future__ import annotations

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from anybatch._collate import (
    DROPPED_BEFORE,
    LEFT_PADDING,
    Keep,
    Nested,
    Pack,
    Pad,
    SampleAxes,
    Stack,
    assemble_batch,
    extra_size_tables,
)
from anybatch._core import BatchError, BatchWarning, Path, PathSpec, Tree, format_path
from anybatch._loader import Collate, decide_fillers, warn_of_cost_without_fillers
from anybatch._plan import PlanOptions, ShortBatches
from anybatch.tensorflow._graph._buckets import Buckets, choose_buckets, fit_one_shape
from anybatch.tensorflow._graph._checks import check_shapes, columns_of, is_largest_field
from anybatch.tensorflow._graph._fields import GraphField, read_fields
from anybatch.tensorflow._graph._flat_samples import FlatSample, FlatSamples, PaddedPart
from anybatch.tensorflow._graph._grouping import batch_by_bucket, bucket_index
from anybatch.tensorflow._graph._pack import (
    finish_pack,
    finish_ragged,
    finish_sparse,
    indexed_field,
    packed_lengths,
)
from anybatch.tensorflow._graph._pad import find_fill, finish_pad, shapes_that_fit, too_large_error
from anybatch.tensorflow._graph._pipeline import Finiteness, finiteness
from anybatch.tensorflow._graph._tensors import pad_to, shape_of
from anybatch.tensorflow._signature import common_length, output_shapes, round_up, sampler_rows
from anybatch.tensorflow._tf_data import map_elements, marked_without_fillers

if TYPE_CHECKING:
    from anybatch._plan import Sizes


class GraphBatcher:
    """The constructor settles the fields, the buckets and the fills. `dataset()` then builds the pipeline."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        collator: Collate,
        options: PlanOptions,
        *,
        bucket: bool,
        bucket_by: Sequence[PathSpec],
        sizes: Sizes | str | os.PathLike[str] | None,
    ) -> None:
        sample, self._walk, self._fields = read_fields(dataset, collator)
        if not self._fields:
            raise BatchError("The dataset's elements hold no tensor to batch.")
        collator = decide_fillers(
            collator, sample, max_shapes=options.max_shapes, drop_last=options.drop_last
        )
        self._collator = collator
        self._samples = FlatSamples(dataset, self._fields)
        self._cardinality = int(dataset.cardinality())

        is_static_without_fillers = options.max_shapes is not None and not collator._fillers
        self._all_batches_are_full = options.drop_last
        if is_static_without_fillers and not options.drop_last:
            self._all_batches_are_full = finiteness(dataset) is Finiteness.INFINITE
        has_short_batches = is_static_without_fillers and not self._all_batches_are_full

        self._buckets: Buckets | None = None
        if bucket:
            self._buckets = choose_buckets(
                self._samples, self._fields, bucket_by, sizes, options, has_short_batches=has_short_batches
            )
        self._short_batches: ShortBatches | None = None
        if self._buckets is not None:
            self._short_batches = self._buckets.short_batches
        elif has_short_batches:
            self._short_batches = fit_one_shape(options, self._cardinality)
            options = self._short_batches.options
        if self._short_batches is not None:
            warn_of_cost_without_fillers(self._short_batches)
        self._options = options

        self._sampler_fields = [field for field in self._fields if sampler_rows(field.column)]
        """The fields whose static shapes are a sampler's, and so come with batch sizes."""
        self._static_rows = self._find_static_rows()

        fillers = bool(collator._fillers) and self._static_rows is not None and not options.drop_last
        columns = columns_of(self._fields)
        self._real_name = collator._flag(sample, self._walk, columns)
        self._fills = {
            field.path: find_fill(field, collator, columns, fillers=fillers) for field in self._fields
        }
        self._fill_numbers = {path: fill.number for path, fill in self._fills.items()}
        self._has_fillers = fillers
        if fillers:
            self._warn_if_fillers_are_unmarked()

    def _find_static_rows(self) -> Sequence[int] | None:
        """The batch size of each static shape, or None if the shapes are not static."""
        if self._buckets is not None and self._options.max_shapes is not None:
            return list(map(int, self._buckets.rows))
        if self._sampler_fields:
            return sampler_rows(self._sampler_fields[0].column)
        if self._options.max_shapes is not None:
            return [self._options.batch_size or 1]
        return None

    def _warn_if_fillers_are_unmarked(self) -> None:
        has_masks = any(field.layout._siblings for field in self._fields)
        if self._collator.real or self._collator.with_sizes or has_masks:
            return
        message = (
            'Static shapes add filler rows, and nothing marks them. Pass real="real" to get a flag a row.'
        )
        warnings.warn(message, BatchWarning, stacklevel=5)

    def dataset(self) -> tf.data.Dataset:
        samples = self._samples
        options = self._options
        if self._buckets is None:
            batches = samples.padded_batch(
                samples.dataset, options.batch_size or 1, self._fill_numbers, drop_last=options.drop_last
            )
        else:
            batches = batch_by_bucket(samples, self._buckets, options, self._fill_numbers)
        if self._short_batches is not None:
            # A checkpoint of batches with filler rows has other buckets. It lacks this step, and so fails to load.
            batches = batches.take(np.iinfo(np.int64).max)
        finished = map_elements(batches, self._finish_batch)
        if self._has_fillers:
            return finished
        return marked_without_fillers(finished)

    def _finish_batch(self, flat_batch: FlatSample) -> Tree:
        """The user's batch, from an element of `padded_batch`."""
        parts = self._samples.split_by_field(flat_batch, self._fill_numbers)
        sizes = _sizes_by_field(parts)
        count = shape_of(flat_batch[0])[0]

        shape_index, checks = self._choose_static_shape(flat_batch[-1], sizes, count)
        for field in self._fields:
            if isinstance(field.layout, (Pad, Stack)) and field.shape:
                checks += check_shapes(field, self._fields, sizes)
        checks += self._check_budget(sizes, count)

        outputs: dict[Path, list[tf.Tensor]] = {}
        for kept in self._walk.fields:
            if kept.values[0] is None and isinstance(kept.layout, Keep):
                outputs[kept.path] = [None]
        with tf.control_dependencies(checks):
            rows = None
            if self._static_rows is not None and self._collator._fillers:
                rows = tf.gather(np.array(self._static_rows, np.int64), shape_index)
            for field in self._fields:
                outputs[field.path] = self._apply_layout(field, parts, shape_index, rows)

        extras = {}
        if self._real_name:
            is_real = tf.range(count if rows is None else rows) < count
            extras[self._real_name] = tf.ensure_shape(is_real, [self._constant_rows()])
        batch = assemble_batch(self._walk.root, outputs, extras)
        if not self._collator.with_sizes:
            return batch
        return batch, self._size_tables(sizes, outputs, rows)

    def _constant_rows(self) -> int | None:
        """The number of rows, if every batch has the same."""
        if self._static_rows is not None and (self._collator._fillers or self._all_batches_are_full):
            return common_length(self._static_rows)
        # A random resize may fill several buckets differently in the next pass. One bucket always gets all samples.
        has_one_bucket = len(self._static_rows or ()) == 1 and self._options.mixing != 0
        if self._short_batches is not None and has_one_bucket and self._cardinality >= 0:
            return self._short_batches.rows
        if self._options.drop_last:
            return self._options.batch_size
        return None

    def _choose_static_shape(
        self, keys: tf.Tensor, sizes: Mapping[Path, tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor | None, list[tf.Operation]]:
        """The index of the batch's static shape, and the checks that it has one."""
        if self._static_rows is None:
            return None, []
        if self._buckets is not None and self._options.max_shapes is not None:
            index = bucket_index(keys[0], self._options)
            field, *others = [bucketed.field for bucketed in self._buckets.fields]
            other_names = "".join(f" or {format_path(other.path)!r}" for other in others)
            error = too_large_error(field, self._buckets.shapes, other_names)
            return index, [field.require(index < len(self._static_rows), error, sizes[field.path])]
        if not self._sampler_fields:
            return 0, []

        # The first of the sampler's shapes that holds every field and has enough rows.
        fits = count <= np.array(self._static_rows, np.int64)
        for field in self._sampler_fields:
            fits &= shapes_that_fit(field, tf.reduce_max(sizes[field.path], 0))
        field = self._sampler_fields[0]
        return tf.argmax(fits), [
            field.require(tf.reduce_any(fits), too_large_error(field), sizes[field.path])
        ]

    def _check_budget(self, sizes: Mapping[Path, tf.Tensor], count: tf.Tensor) -> list[tf.Operation]:
        """Buckets keep the budget, except that a sample which is over it alone gets a batch of its own."""
        budget = self._options.budget
        buckets = self._buckets
        if budget is None or buckets is None or buckets.static or self._options.oversize == "alone":
            return []
        elements = 0
        for field, axes in buckets.fields:
            lengths = tf.gather(tf.reduce_max(sizes[field.path], 0), axes)
            if isinstance(field.layout, Pad):
                lengths = round_up(lengths, field.layout)
            elements += tf.reduce_prod(lengths)
        field = buckets.fields[0].field
        advice = "Raise the budget, or give such a sample a batch of its own:\n  oversize='alone'"
        error = field.error(
            f"a sample is too large for the budget of {budget:,.0f}, even alone", advice=advice
        )
        return [field.require(count * elements <= int(budget), error, sizes[field.path])]

    def _apply_layout(
        self,
        field: GraphField,
        parts: Mapping[Path, list[PaddedPart]],
        shape_index: tf.Tensor | None,
        rows: tf.Tensor | None,
    ) -> list[tf.Tensor]:
        """The batched field, and then its masks, offsets and so on."""
        own_parts = parts[field.path]
        if isinstance(field.example, tf.SparseTensor):
            return [finish_sparse(field, own_parts, rows)]
        if isinstance(field.layout, (Keep, Nested)):
            batched = finish_ragged(field, own_parts, rows)
            if isinstance(batched, tf.Tensor):
                batched = tf.ensure_shape(batched, (self._constant_rows(), *field.shape))
            return [batched]

        fill = self._fills[field.path]
        if isinstance(field.layout, Pack):
            outputs = finish_pack(field, fill, own_parts[0], rows, self._indexed_counts(field, parts))
        else:
            may_pad = False
            if fill.unless_largest:
                may_pad = is_largest_field(field, self._fields, _sizes_by_field(parts))
            outputs = finish_pad(field, fill, own_parts[0], shape_index, rows, may_pad=may_pad)
        shapes = output_shapes(field.column, field.shape, self._constant_rows())
        return [tf.ensure_shape(output, shape) for output, shape in zip(outputs, shapes)]

    def _indexed_counts(self, field: GraphField, parts: Mapping[Path, list[PaddedPart]]) -> tf.Tensor | None:
        """How many entries each sample has in the field that `shift_by` names. That field may be the count itself."""
        if field.layout.shift_by is None:
            return None
        other = indexed_field(field, self._fields)
        values, sizes = parts[other.path][0]
        if other.shape:
            return packed_lengths(other, sizes)
        return tf.cast(values, tf.int64)

    def _size_tables(
        self, sizes: Mapping[Path, tf.Tensor], outputs: Mapping[Path, list[tf.Tensor]], rows: tf.Tensor | None
    ) -> dict[Hashable, tf.Tensor]:
        """What `with_sizes` adds beside the batch."""
        constant_rows = self._constant_rows()
        tables = {}
        field_axes = {}
        for field in self._fields:
            is_array = field.is_dense and not isinstance(field.layout, (Stack, Keep))
            if is_array and (field.shape or self._collator._rules.layout(field.path)):
                table = _final_sizes(field, sizes[field.path], rows)
                tables[field.path] = tf.ensure_shape(table, [constant_rows, len(field.shape)])
                field_axes[field.path] = SampleAxes(len(field.shape), field.declared_axes)

        # The graph packs no rows, so it never has a table of them.
        for added in extra_size_tables(self._walk.root, field_axes):
            table = tables[added.field]
            if added.kind == DROPPED_BEFORE:
                table = tf.fill([shape_of(table)[0], 1], np.int64(added.dropped))
                tables[added.path] = tf.ensure_shape(table, [constant_rows, 1])
                continue
            if added.kind == LEFT_PADDING:
                table = shape_of(outputs[added.field][0])[1:] - table
            table = tf.gather(table, np.array(added.axes, np.int64), axis=1)
            tables[added.path] = tf.ensure_shape(table, [constant_rows, len(added.axes)])
        return {format_path(path): table for path, table in tables.items()}


def _sizes_by_field(parts: Mapping[Path, list[PaddedPart]]) -> dict[Path, tf.Tensor]:
    return {path: own_parts[0].sizes for path, own_parts in parts.items()}


def _final_sizes(field: GraphField, sizes: tf.Tensor, rows: tf.Tensor | None) -> tf.Tensor:
    """A field's sizes as the user gets them: after any truncation, and with zeros for filler rows."""
    if getattr(field.layout, "truncate", False):
        is_packed_axis = np.arange(len(field.shape)) == (field.declared_axes or ())[0]
        sizes = tf.where(is_packed_axis, packed_lengths(field, sizes)[:, None], sizes)
    if rows is None:
        return sizes
    return pad_to(sizes, [rows, len(field.shape)], 0)
