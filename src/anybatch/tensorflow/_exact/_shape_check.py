"""Deciding whether a trace is right, after the model's Python has read a length that was None in it.

With the samples at hand, the trace is compared with a plain call for each distinct shape, which settles it.

In a graph the samples are unknown, so made-up ones are compared. They could miss `if x.shape[1] == self.window:`. So
the plain calls also record each comparison of a length, and the trace is accepted only if every comparison

    has had both answers, in calls that agreed with the trace, or
    only validates the input: given the other answer, the model raises `AssertionError` or `ValueError`.

Where results cannot be compared, as with random numbers, only the second kind is accepted. A length that goes
through `int()` or NumPy can be watched no further, so it is refused unless it is the same in every call, as a number
of channels is. Only where NumPy reads it out of a list, as in `np.prod([h, w])`, does nothing report it, and the
made-up samples are the only test.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress

import numpy as np
import tensorflow as tf

from anybatch._core import BatchError
from anybatch._exact import arguments, traced
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._raw_ops import trace
from anybatch.tensorflow._exact._shape_reads import Comparison, LengthComparisons, ShapeReads, watching_shapes
from anybatch.tensorflow._exact._variables import preserving_state, running_functions_eagerly

Arguments = arguments.Arguments
PlainCall = Callable[[Sequence[tf.Tensor], Sequence[tf.Tensor]], list[tf.Tensor]]
"""The model's flat outputs, from its batches and its shared tensors."""


class TracingError(Exception):
    """The model has raised in a trace, or has taken another path there than for a sample alone."""


def are_sizes_on_host(given: Arguments) -> bool:
    are_static = all(x.shape.is_fully_defined() for x in given.batches)
    return are_static and all(table is None or isinstance(table, np.ndarray) for table in given.tables)


class TraceCheck:
    """`run` raises unless the traced `function` gives each sample the result of a plain call."""

    def __init__(
        self, function: tf.types.experimental.ConcreteFunction, reads: ShapeReads, plain_call: PlainCall
    ) -> None:
        self._function = function
        self._reads = reads
        self._plain_call = plain_call
        operations = function.graph.get_operations()
        self._is_random = any(op.type.startswith(("Random", "Truncated")) for op in operations)
        self._shared: list[tf.Tensor] = []
        self._answers: dict[Comparison, set[bool]] = {}
        self._sample_of: dict[Comparison, list[tf.Tensor]] = {}
        """For each comparison, a batch of one that reaches it."""
        self._compared_constants: set[int] = set()
        self._converted: dict[Comparison, list[float]] = {}
        self._has_run = False

    def run(self, given: Arguments, builder: traced.Builder, batches: list[traced.Computed]) -> None:
        has_samples = are_sizes_on_host(given) and not any(map(tf.is_symbolic_tensor, given.batches))
        with tf.init_scope():
            self._shared = [
                _made_up(x.shape, x.dtype) if tf.is_symbolic_tensor(x) else x for x in given.shared
            ]
            if has_samples:
                self._compare(_sample_of_each_shape(given), watches=self._is_random)
            else:
                self._compare_made_up_samples(builder, batches)
            for comparison in self._unverified():
                if not self._only_validates(comparison):
                    raise self._error(_may_branch(comparison))
        if not has_samples and not self._has_run:
            self._refuse_any_comparison(builder, batches, given)

    def _compare_made_up_samples(self, builder: traced.Builder, batches: list[traced.Computed]) -> None:
        shapes = _example_shapes(builder, batches)
        example = [_made_up(shape, x.dtype) for shape, x in zip(shapes, batches)]
        self._compare([example], watches=True)
        self._compare(_with_other_lengths(batches, shapes, self._reads.constants), watches=True)
        if self._converted:
            # Only a second length shows whether a converted number depends on it.
            longest = max(max(shape) for shape in shapes)
            self._compare(
                _with_other_lengths(batches, shapes, {longest // 2, longest - 1} - {0}), watches=True
            )
        if self._unverified() and not self._is_random:
            lengths: set[int] = set()
            for constant in self._compared_constants:
                lengths.update((constant - 1, constant, constant + 1))
            lengths -= {0, *self._reads.constants}
            self._compare(_with_other_lengths(batches, shapes, lengths), watches=True)

    def _compare(self, samples: Iterable[list[tf.Tensor]], *, watches: bool) -> None:
        for sample in samples:
            comparisons = LengthComparisons(self._reads)
            try:
                expected = self._call(sample, comparisons if watches else None)
            except Exception:
                # The model does not take these sizes, or it reads a tensor of the enclosing graph.
                continue
            if not self._trace_gives(expected, sample):
                shapes = " and ".join(str(tuple(x.shape[1:])) for x in sample)
                raise self._error(
                    f"{self._reads.places[0]} reads x.shape, which holds None in a trace, and so a sample "
                    f"of shape {shapes} gets another result than alone. Use tf.shape(x)"
                )
            self._has_run = True
            self._compared_constants |= comparisons.constants
            for comparison, answers in comparisons.answers.items():
                self._answers.setdefault(comparison, set()).update(answers)
                self._sample_of.setdefault(comparison, sample)
            for instruction, numbers in comparisons.converted.items():
                if self._converted.setdefault(instruction, numbers) != numbers:
                    raise self._error(_may_branch(instruction))

    def _call(self, sample: list[tf.Tensor], comparisons: LengthComparisons | None) -> list[tf.Tensor]:
        watching = nullcontext() if comparisons is None else watching_shapes(comparisons)
        # A `tf.function` would reuse its trace for unknown lengths, and so agree with ours.
        eagerly = running_functions_eagerly() if self._reads.has_nested_functions else nullcontext()
        with preserving_state(self._function.graph.variables), watching, eagerly:
            return self._plain_call(sample, self._shared)

    def _trace_gives(self, expected: list[tf.Tensor], sample: list[tf.Tensor]) -> bool:
        try:
            with preserving_state(self._function.graph.variables):
                found = self._function(*sample, *self._shared)
        except tf.errors.InvalidArgumentError:
            return False
        if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
            return False
        return self._is_random or all(map(_are_close, found, expected))

    def _unverified(self) -> list[Comparison]:
        """The comparisons for which agreement with the trace has not been seen under both answers."""
        if self._is_random:
            return list(self._answers)
        return [comparison for comparison, answers in self._answers.items() if len(answers) < 2]

    def _only_validates(self, comparison: Comparison) -> bool:
        try:
            self._call(self._sample_of[comparison], LengthComparisons(self._reads, inverted=comparison))
        except Exception as error:
            return isinstance(error, (AssertionError, ValueError))
        return False

    def _refuse_any_comparison(
        self, builder: traced.Builder, batches: list[traced.Computed], given: Arguments
    ) -> None:
        """For a model that cannot run eagerly. A trace with static shapes still shows its comparisons."""
        specs = [
            tf.TensorSpec(shape, x.dtype) for shape, x in zip(_example_shapes(builder, batches), batches)
        ]
        comparisons = LengthComparisons(self._reads)
        with suppress(Exception), watching_shapes(comparisons):
            trace(lambda *sample: self._plain_call(sample, given.shared), specs)
        for comparison in comparisons.answers:
            raise self._error(_may_branch(comparison))

    def _error(self, reason: str) -> Exception:
        if self._reads.has_nested_functions:
            # Running the samples one at a time would not help, since that function now has a trace for any length.
            return BatchError(f"exact cannot run this model, which calls a tf.function: {reason}.")
        return TracingError(reason)


def _may_branch(comparison: Comparison) -> str:
    return (
        f"{comparison.place} reads x.shape, which holds None in a trace, and compares or converts that length, "
        "so a sample may take another path than alone. Use tf.shape(x)"
    )


def _sample_of_each_shape(given: Arguments) -> Iterator[list[tf.Tensor]]:
    """Batches of one, without filler rows."""
    seen = set()
    for row in range(given.batches[0].shape[0]):
        shapes = tuple(() if table is None else tuple(table[row].tolist()) for table in given.tables)
        is_filler = not any(map(any, shapes))
        if shapes in seen or is_filler:
            continue
        seen.add(shapes)
        yield [x[(slice(row, row + 1), *map(slice, shape))] for x, shape in zip(given.batches, shapes)]


def _example_shapes(builder: traced.Builder, batches: list[traced.Computed]) -> list[list[int]]:
    shapes = []
    for x in batches:
        shapes.append([int(builder.guards.example(length)) for length in x.shape])
    return shapes


def _with_other_lengths(
    batches: list[traced.Computed], shapes: list[list[int]], lengths: set[int]
) -> Iterator[list[tf.Tensor]]:
    """Made-up batches of one, each with one of the lengths along one ragged axis."""
    for length in sorted(lengths):
        for axis in range(1, max(x.rank for x in batches)):
            changed = [list(shape) for shape in shapes]
            for x, shape in zip(batches, changed):
                if axis < x.rank and x.is_ragged(axis):
                    shape[axis] = length
            if changed != shapes:
                yield [_made_up(shape, x.dtype) for shape, x in zip(changed, batches)]


def _made_up(shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    """Numbers between 0 and 1, or for integers 0 and 1 themselves, which nearly every model takes."""
    numbers = np.random.default_rng(0).random(tuple(shape))
    if not dtype.is_floating:
        numbers = numbers.round()
    return ARRAYS.asarray(numbers, dtype)


def _are_close(found: tf.Tensor, expected: tf.Tensor) -> bool:
    if not found.dtype.is_floating:
        return np.array_equal(found, expected)
    is_half_precision = found.dtype.size < 4
    tolerance = 2e-2 if is_half_precision else 1e-4
    found_values = tf.cast(found, tf.float64).numpy()
    expected_values = tf.cast(expected, tf.float64).numpy()
    scale = np.abs(expected_values).max(initial=0, where=np.isfinite(expected_values))
    return np.allclose(found_values, expected_values, rtol=0, atol=tolerance * scale, equal_nan=True)
