"""Loading one batch as the flat arrays of the dataset's spec.

TensorFlow would silently cast an array of another dtype, so each batch is checked against the spec here.

A checkpoint of the iterator can hold nothing of ours but the position in a range. So that position has a fingerprint
of the plan in its high bits, and the step in its low ones. A checkpoint of another plan is recognised by it. The
earliest checkpoints have 0 for a fingerprint.
"""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from anybatch._collate import (
    Batch,
    CollateContext,
    Collator,
    Column,
    Drop,
    Field,
    Nested,
    Pad,
    SampleOrigin,
    collator_options,
    describe_value,
    empty_shape_like,
    pad_fix,
)
from anybatch._core import (
    Array,
    BatchError,
    BatchWarning,
    Path,
    PathSpec,
    Tree,
    format_path,
    leaves,
    map_leaves,
    parse_path,
)
from anybatch._loader import RESUME_WITH_FILLERS, BatchSource, Fetched
from anybatch.tensorflow._python._spec import infer_spec
from anybatch.tensorflow._python._text import batch_text, holds_lists_of_text
from anybatch.tensorflow._signature import sampler_rows

_STEP_BITS = 32
_FINGERPRINT_BITS = 30


class BatchLoader:
    """What the graph calls for each batch.

    Attributes:
        element_spec: The structure of a batch, with a spec for each array.
        has_static_rows: Whether short batches are completed with filler rows.
        first_position: The position of the first batch of a pass.
    """

    def __init__(self, steps: BatchSource) -> None:
        self._steps = steps
        layouts = (steps.collator.layouts or {}).values()
        has_ragged_tensors = any(isinstance(layout, Nested) for layout in layouts)
        self._collator = replace(steps.collator, framework="tensorflow" if has_ragged_tensors else "numpy")

        checksum = zlib.crc32(f"{steps.fingerprint()} {steps.rank}".encode())
        self._fingerprint = checksum % 2**_FINGERPRINT_BITS + 1
        self.first_position = self._fingerprint << _STEP_BITS

        if steps.example is None:
            raise BatchError("The samples that were read to learn their structure are all None.")
        samples = self._read_examples(steps.example)
        self._is_ragged_text = {field.path: holds_lists_of_text(field) for field in samples.kept}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BatchWarning)
            example = self._collate(steps.example)
        self.element_spec = infer_spec(steps, samples, example, self._is_ragged_text)
        self.has_static_rows = bool(samples.fillers) and any(map(sampler_rows, samples.columns))
        self._specs = self._leaves_by_name(self.element_spec)

        identity = steps.identity()
        self._has_static_equal_shapes = identity.get("mixing") == 0 and identity.get("max_shapes") is not None

    def _read_examples(self, first: Fetched) -> Batch:
        """All the samples that were read while planning, by field."""
        by_index: dict[Hashable, Tree] = {
            index: sample for index, sample in self._steps.examples.items() if sample is not None
        }
        by_index.update(zip(first.indices or (), first.samples))
        # These are no batch, so they go through a plain collator, to which no budget applies.
        samples = Collator(**collator_options(self._collator))._read(
            list(by_index.values()), CollateContext(list(by_index))
        )
        assert samples is not None
        return samples

    def load(self, epoch: np.int64, position: np.int64) -> list[Array]:
        """The batch at a position, for a dataset with indices."""
        fingerprint, step = divmod(int(position), 1 << _STEP_BITS)
        if fingerprint != self._fingerprint:
            self._check_foreign_checkpoint(fingerprint)
        if step >= len(self._steps):
            raise StopIteration
        return self._flat_batch(self._steps.fetch(int(epoch), step))

    def generate(self, epoch: np.int64) -> Iterator[tuple[Array, ...]]:
        """All batches in turn, for a dataset that can only be read so."""
        for samples in self._steps.groups(int(epoch)):
            yield tuple(self._flat_batch(samples))

    def _check_foreign_checkpoint(self, fingerprint: int) -> None:
        """Only a checkpoint with no fingerprint may go on, and only under options that it could have had."""
        avoids_fillers = self._steps.avoids_fillers
        if fingerprint or avoids_fillers:
            hint = f"\n{RESUME_WITH_FILLERS}" if avoids_fillers else ""
            raise BatchError(
                "Cannot resume: the iterator's checkpoint was saved with other samples, options, rank or "
                f"world size. To start the epoch over, leave the iterator out when restoring.{hint}"
            )
        if self._has_static_equal_shapes:
            raise BatchError(
                "Cannot resume: the iterator's checkpoint was saved when max_shapes overrode mixing=0. "
                "Leave mixing out."
            )

    def _collate(self, samples: Fetched) -> Tree:
        """The collator's result, with string arrays in place of kept lists."""
        result = samples.collate(self._collator)
        if result is None:
            raise BatchError(
                f"Dataset indices {list(samples.indices or ())} are all None, which leaves no batch."
            )
        batch, sizes = result if self._collator.with_sizes else (result, None)
        if () in self._is_ragged_text:
            batch = batch_text((), batch, ragged=self._is_ragged_text[()])
        else:
            if isinstance(batch, list):
                batch = tuple(batch)
            batch = map_leaves(self._list_to_text, batch)
        if sizes is None:
            return batch
        return batch, sizes

    def _list_to_text(self, path: Path, value: object) -> object:
        if type(value) is not list:
            return value
        return batch_text(path, value, ragged=self._is_ragged_text.get(path, False))

    def _leaves_by_name(self, result: Tree) -> dict[PathSpec, tf.Tensor]:
        """The arrays of a batch, or their specs, under the names that errors give them."""
        batch, sizes = result if self._collator.with_sizes else (result, {})
        by_name: dict[PathSpec, tf.Tensor] = {format_path(path): value for path, value in leaves(batch)}
        for name, table in sizes.items():
            by_name[f"the sizes of {name}"] = table
        return by_name

    def _flat_batch(self, samples: Fetched) -> list[Array]:
        batch = self._collate(samples)
        values = self._leaves_by_name(batch)
        for name in values.keys() ^ self._specs.keys():
            raise self._missing_field_error(name, values.get(name, self._specs.get(name)), samples)
        for name, value in values.items():
            spec = self._specs[name]
            if tf.as_dtype(value.dtype) != spec.dtype or not spec.shape.is_compatible_with(value.shape):
                raise BatchError(
                    f"Cannot batch {name!r}: the first samples read gave it the signature {spec.dtype.name} "
                    f"{spec.shape}.\n  {_name_samples(samples)}: {describe_value(value)}\n"
                    f"{self._mismatch_advice(name, value)}"
                )
        return [np.asarray(part) for part in tf.nest.flatten(batch, expand_composites=True)]

    def _missing_field_error(self, name: PathSpec, batched: tf.Tensor, samples: Fetched) -> BatchError:
        column = self._as_column(name, batched)
        drop = column.field.fix(Drop())
        advice = f"Leave it out:\n{drop}"
        if column.rank and column.dtype != "string":
            empty = empty_shape_like(tuple(length or 0 for length in column.shapes[0]))
            fix = pad_fix(column, empty=empty, dtype=column.dtype)
            advice = f"If it has no entries in the others, give the shape that stands in for it:\n{fix}"
            advice += f"\nOr leave it out:\n{drop}"
        return BatchError(
            f"Cannot batch {name!r}: only some samples have it, and tf.data needs one structure.\n"
            f"  {_name_samples(samples)}\n{advice}"
        )

    def _mismatch_advice(self, name: PathSpec, value: tf.Tensor) -> str:
        column = self._as_column(name, value)
        expected_dtype = self._specs[name].dtype
        dtype = tf.as_dtype(value.dtype)
        if not isinstance(column.field.layout, Pad) or tf.string in (expected_dtype, dtype):
            return "Correct those samples."
        if dtype != expected_dtype:
            wider = np.result_type(column.dtype, expected_dtype.as_numpy_dtype)
            fix = pad_fix(replace(column, dtype=wider.name), dtype=wider)
            return f"Correct those samples. Or, if their values are on the scale of the rest, convert all:\n{fix}"
        fix = pad_fix(column, axes=range(column.rank))
        return f"Correct those samples. Or, if that axis is not the channels, say that it may vary:\n{fix}"

    def _as_column(self, name: PathSpec, batched: tf.Tensor) -> Column:
        """A batched array or its spec as a field with no data, to word a fix. Its first axis counts as ragged."""
        rules = self._collator._rules
        path = parse_path(name)
        field = Field(path, [], rules.layout(path) or Pad(), SampleOrigin((), None), rules=rules)
        shape = (None, *batched.shape[2:]) if len(batched.shape) > 1 else ()
        return Column(field, [shape], tf.as_dtype(batched.dtype).name)  # type: ignore[list-item]


def _name_samples(samples: Fetched) -> str:
    positions = range(len(samples.samples))
    return SampleOrigin(positions, samples.indices).name(positions)
