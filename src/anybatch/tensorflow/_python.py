"""A `tf.data.Dataset` of batches that the collator makes from a Python dataset, with its signature inferred."""

import os
import warnings
import zlib
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._collate import (
    MOST_CHANNELS,
    Batch,
    Collator,
    Column,
    Context,
    Drop,
    Field,
    Fields,
    Nested,
    Pack,
    Pad,
    SampleOrigin,
    Stack,
    describe,
    empty_like,
    extents,
    is_nan,
    masked_fix,
    options_of,
    outline,
    pad_fix,
)
from anybatch._core import BatchError, BatchWarning, Path, format_path, leaves, map_leaves, parse_path
from anybatch._loader import RESUME_WITH_FILLERS, Collate, Fetched, Request, Steps
from anybatch.tensorflow._fields import Known, traced
from anybatch.tensorflow._python_steps import plan_steps
from anybatch.tensorflow._share import as_share
from anybatch.tensorflow._signature import only, output_shapes, planned_rows
from anybatch.tensorflow._versions import map_until_stopped

_STEP_BITS = 32


def from_python(dataset: Any, collator: Collate, request: Request, num_workers: int) -> Any:
    steps = plan_steps(dataset, collator, request)
    if num_workers and not steps.indexed:
        raise ValueError(
            "num_workers needs a dataset with indices and steady sizes. Any other is read by one thread, so "
            "leave it out."
        )
    batches = _Batches(steps)
    specs = tf.nest.flatten(batches.signature, expand_composites=True)

    def restore(*arrays: Any) -> Any:
        shaped = [tf.ensure_shape(array, spec.shape) for array, spec in zip(arrays, specs)]
        return tf.nest.pack_sequence_as(batches.signature, shaped, expand_composites=True)

    def load(epoch: Any, position: Any) -> Any:
        # Declared stateless, or the iterator could not be saved.
        dtypes = [spec.dtype for spec in specs]
        return restore(*tf.numpy_function(batches.load, [epoch, position], dtypes, stateful=False))

    def one_pass(epoch: Any) -> Any:
        if not steps.indexed:
            flat = tuple(tf.TensorSpec(spec.shape, spec.dtype) for spec in specs)
            made = tf.data.Dataset.from_generator(batches.generate, args=[epoch], output_signature=flat)
            return made.map(traced(restore))
        # Reading ahead stays inside the pass: once `_epoch` is exhausted, its state is no longer saved.
        # The count is explicit, or tf.data would call a dataset that is not thread-safe from several threads.
        positions = tf.data.Dataset.range(batches.first_position, np.iinfo(np.int64).max)
        return map_until_stopped(
            positions, traced(lambda position: load(epoch, position)), max(num_workers, 1)
        )

    dataset = _epoch(steps.chunks.seed).flat_map(traced(one_pass))
    if steps.stream is None:
        with suppress(TypeError):
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(steps)))
    return dataset if steps.world_size == 1 else as_share(dataset)


def _epoch(seed: int) -> Any:
    """One number, which is new in each pass and part of the iterator's checkpoint.

    `Dataset.random` would mix in `tf.random.set_seed`, which ranks often set differently.
    """
    draws = tf.raw_ops.RandomDatasetV2(
        seed=seed % 2**63,
        seed2=1,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        output_types=[tf.int64],
        output_shapes=[()],
        rerandomize_each_iteration=True,
    )
    return tf.data.experimental.from_variant(draws, tf.TensorSpec((), tf.int64)).take(1)


class _Batches:
    """Each batch as the flat arrays of `signature`, checked here because TensorFlow would cast them silently.

    A checkpoint of the iterator can hold nothing of ours but the position in a range. So that position has the
    plan's fingerprint in its high bits, and the step in its low ones. Version 1 checkpoints that were saved
    with no fingerprint have 0 there.
    """

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        nested = any(isinstance(layout, Nested) for layout in (steps.collator.layouts or {}).values())
        self.collator = replace(steps.collator, framework="tensorflow" if nested else "numpy")
        fingerprint = zlib.crc32(f"{steps.fingerprint()} {steps.rank}".encode())
        self.first_position = (fingerprint % 2**30 + 1) << _STEP_BITS
        identity = steps.identity()
        self._planned_otherwise = identity.get("mixing") == 0 and identity.get("max_shapes") is not None
        first = steps.example
        if first is None:
            raise BatchError("The samples that were read to learn their structure are all None.")
        present: dict[Any, Any] = {at: sample for at, sample in steps.examples.items() if sample is not None}
        present |= zip(first.indices or (), first.samples)
        # These are no batch, so no budget applies to them.
        read = Collator(**options_of(self.collator))._read(list(present.values()), Context(list(present)))
        assert read is not None
        self.depths = {field.path: _depth(field) for field in read.kept}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BatchWarning)
            example = self._collate(first)
        self.signature = self._infer(read, example)
        self.specs = dict(self._leaves(self.signature))

    def load(self, epoch: Any, position: Any) -> list[Any]:
        fingerprint, step = divmod(int(position), 1 << _STEP_BITS)
        avoids_fillers = self.steps.avoids_fillers
        if fingerprint != self.first_position >> _STEP_BITS and (fingerprint or avoids_fillers):
            hint = f"\n{RESUME_WITH_FILLERS}" if avoids_fillers else ""
            raise BatchError(
                "Cannot resume: the iterator's checkpoint was saved with other samples, options, rank or "
                f"world size. To start the epoch over, leave the iterator out when restoring.{hint}"
            )
        if not fingerprint and self._planned_otherwise:
            raise BatchError(
                "Cannot resume: the iterator's checkpoint was saved when max_shapes overrode mixing=0. "
                "Leave mixing out."
            )
        if step >= len(self.steps):
            raise StopIteration
        return self._flatten(self.steps.fetch(int(epoch), step))

    def generate(self, epoch: Any) -> Iterator[tuple[Any, ...]]:
        return (tuple(self._flatten(samples)) for samples in self.steps.groups(int(epoch)))

    def _collate(self, samples: Fetched) -> Any:
        result = samples.collate(self.collator)
        if result is None:
            raise BatchError(
                f"Dataset indices {list(samples.indices or ())} are all None, which leaves no batch."
            )
        batch, sizes = result if self.collator.with_sizes else (result, None)
        if () in self.depths:
            batch = _strings((), batch, self.depths[()])
        else:
            batch = tuple(batch) if isinstance(batch, list) else batch
            batch = map_leaves(
                lambda p, v: _strings(p, v, self.depths.get(p, 0)) if type(v) is list else v, batch
            )
        return batch if sizes is None else (batch, sizes)

    def _leaves(self, result: Any) -> Iterator[tuple[Hashable, Any]]:
        batch, sizes = result if self.collator.with_sizes else (result, {})
        yield from ((format_path(path), value) for path, value in leaves(batch))
        yield from ((f"the sizes of {name}", table) for name, table in sizes.items())

    def _flatten(self, samples: Fetched) -> list[Any]:
        batch = self._collate(samples)
        values, count = dict(self._leaves(batch)), len(samples.samples)
        who = SampleOrigin(range(count), samples.indices).name(range(count))
        for name in values.keys() ^ self.specs.keys():
            column = self._as_column(name, values.get(name, self.specs.get(name)))
            drop = column.field.fix(Drop())
            advice = f"Leave it out:\n{drop}"
            if column.rank and column.dtype != "string":
                empty = empty_like(tuple(length or 0 for length in column.shapes[0]))
                fix = pad_fix(column, empty=empty, dtype=column.dtype)
                advice = f"If it has no entries in the others, give the shape that stands in for it:\n{fix}"
                advice += f"\nOr leave it out:\n{drop}"
            raise BatchError(
                f"Cannot batch {name!r}: only some samples have it, and tf.data needs one structure.\n"
                f"  {who}\n{advice}"
            )
        for name, value in values.items():
            spec = self.specs[name]
            if tf.as_dtype(value.dtype) != spec.dtype or not spec.shape.is_compatible_with(value.shape):
                raise BatchError(
                    f"Cannot batch {name!r}: the first samples read gave it the signature {spec.dtype.name} "
                    f"{spec.shape}.\n  {who}: {describe(value)}\n{self._signature_advice(name, value)}"
                )
        return [np.asarray(part) for part in tf.nest.flatten(batch, expand_composites=True)]

    def _as_column(self, name: Any, batched: Any) -> Column:
        """A batched array or its spec as a field with no data, to word a fix. Its first axis counts as ragged."""
        rules, path = self.collator._rules, parse_path(name)
        field = Field(path, [], rules.layout(path) or Pad(), SampleOrigin((), None), rules=rules)
        shape = (None, *batched.shape[2:]) if len(batched.shape) > 1 else ()
        return Column(field, [shape], tf.as_dtype(batched.dtype).name)  # type: ignore[list-item]

    def _signature_advice(self, name: Any, value: Any) -> str:
        spec, column = self.specs[name], self._as_column(name, value)
        if not isinstance(column.field.layout, Pad) or tf.string in (spec.dtype, tf.as_dtype(value.dtype)):
            return "Mend those samples."
        if spec.dtype != tf.as_dtype(value.dtype):
            wider = np.result_type(column.dtype, spec.dtype.as_numpy_dtype)
            fix = pad_fix(replace(column, dtype=wider.name), dtype=wider)
            return (
                f"Mend those samples. Or, if their values are on the scale of the rest, convert all:\n{fix}"
            )
        fix = pad_fix(column, axes=range(column.rank))
        return f"Mend those samples. Or, if that axis is not the channels, say that it may vary:\n{fix}"

    def _known_rows(self, read: Batch) -> int | None:
        """The number of rows, if every batch has the same."""
        planned = next(filter(None, map(planned_rows, read.columns)), None)
        if planned and read.fillers:
            return only(planned)
        if self.collator.skip_none or self.collator._rules.flattens:
            return None
        if self.steps.short_batches is not None:
            return self.steps.short_batches.rows
        return self.steps.chunks.batch_size if self.steps.chunks.drop_last else None

    def _infer(self, read: Batch, example: Any) -> Any:
        """The example's structure, with only the lengths that no later batch may change."""
        rows = self._known_rows(read)
        batch, sizes = example if self.collator.with_sizes else (example, None)
        arrays = [column for column in read.columns if not isinstance(column.field.layout, Nested)]
        known: dict[Path, Known] = {}
        for column in arrays:
            path, names = column.field.path, column.field.layout._siblings
            own, *siblings = output_shapes(column, _sample_shape(column), rows)
            known |= {path: own} | {(*path[:-1], name): shape for name, shape in zip(names, siblings)}
        if () in known and isinstance(batch, tuple):
            known[(0,)] = known[()]

        def spec(path: Path, value: Any) -> Any:
            if isinstance(value, tf.RaggedTensor):
                shape = (None, *value.shape[1:])
                return tf.RaggedTensorSpec(shape, value.dtype, value.ragged_rank, value.row_splits.dtype)
            by_row = len(value.shape) == 1 and (path in self.depths or path == (self.collator.real,))
            return tf.TensorSpec(
                known.get(path, [rows] if by_row else [None] * len(value.shape)), value.dtype
            )

        signature = map_leaves(spec, batch)
        if sizes is None:
            return signature
        return signature, {
            name: tf.TensorSpec((rows, table.shape[1]), tf.int64) for name, table in sizes.items()
        }


def _sample_shape(column: Column) -> Known:
    """What the layout fixes. Lengths that merely agree in a few samples stay unknown, except channels."""
    layout, (largest, ragged) = column.field.layout, extents(column)
    if isinstance(layout, Stack):
        return largest
    axes = [layout.axis] if isinstance(layout, Pack) else layout.axes
    if axes is not None:
        free = {*column.absolute_axes(axes), *ragged}
        return tuple(None if axis in free or not length else length for axis, length in enumerate(largest))
    last = len(largest) - 1
    channels = last > 0 and last not in ragged and 0 < largest[last] <= MOST_CHANNELS
    return (*[None] * last, largest[last]) if channels else (None,) * len(largest)


def _depth(field: Field) -> int:
    """0 for a kept field of strings and 1 for lists of them. Nothing else can be kept in `tf.data`."""
    values = list(map(_as_text, field.values))
    listed = any(isinstance(value, list) for value in values)
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if not all(item is None or isinstance(item, (str, bytes, os.PathLike)) for item in items):
        has_records = any(isinstance(item, Mapping) for item in items)
        batched = field.fix(Fields()) if has_records else masked_fix(outline(field))
        advice = f"Leave it out:\n{field.fix(Drop())}\nOr, if it holds numbers, batch them:\n{batched}"
        raise field.fault(
            "tf.data carries only tensors and strings", list(map(describe, field.values)), advice
        )
    return int(listed)


def _as_text(value: Any) -> Any:
    """Text that a dataset holds in a tensor or an array as Python's own, and pandas' NaN for none as None."""
    if isinstance(value, tf.Tensor) and (value.dtype == tf.string or value.shape == (0,)):
        value = value.numpy()
    if isinstance(value, np.ndarray) and (value.dtype.kind in "OSU" or value.shape == (0,)):
        return value.tolist()
    return None if is_nan(value) else value


def _strings(path: Path, kept: list[Any], depth: int) -> Any:
    """Kept text as a string array, or a ragged one. Filler rows and absent values are empty."""
    kept = list(map(_as_text, kept))
    items = [item for value in kept for item in value or ()] if depth else kept
    try:
        array = np.array(
            [b"" if item is None else tf.compat.as_bytes(os.fspath(item)) for item in items], object
        )
    except TypeError as error:
        raise BatchError(
            f"Cannot batch {format_path(path)!r}: tf.data carries only tensors and strings."
        ) from error
    if not depth:
        return array
    return tf.RaggedTensor.from_row_lengths(
        tf.constant(array, tf.string), [len(value or ()) for value in kept]
    )
