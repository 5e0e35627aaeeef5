"""Tracing a model into a concrete graph, and handing that graph to the walk.

Every call traces anew. So an eager call sees the model's Python as it is now, and inside a `tf.function` the model
is traced exactly when that function is.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._core import owner_of
from anybatch._exact import BATCH, Expr, arguments, traced
from anybatch.tensorflow._exact import _operations  # noqa: F401
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._internals import (
    call_with_autograph,
    layers_of,
    mark_as_read,
    take_added_losses,
)
from anybatch.tensorflow._exact._kernels import KERNELS
from anybatch.tensorflow._exact._numbers import is_knowable, known
from anybatch.tensorflow._exact._replay import trace
from anybatch.tensorflow._exact._static_shapes import (
    ShapeReads,
    agree,
    keeping_values,
    variables_of,
    watching_shapes,
)
from anybatch.tensorflow._exact._walk import ROOT, Computed, Item, Known, Resource, Tensor, Walk

Arguments = arguments.Arguments


class TracingError(Exception):
    """The model has raised in a trace, or has taken another path there than for a sample alone."""


@dataclass(frozen=True)
class _Trace:
    function: Any
    structure: traced.Structure
    shape_reads: ShapeReads


class TensorFlowReader(traced.Reader):
    """`finish` is applied to the model's output, in the trace. `owner` is the layer or module behind a function."""

    kernels = KERNELS

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        owner: Any = None,
        finish: Callable[[Any], Any] = lambda output: output,
        model_inputs: Callable[[Any], Any] = lambda argument: argument,
        keeps_traces: bool = False,
    ) -> None:
        self._model = model
        self._owner = owner_of(model) if owner is None else owner
        self._finish = finish
        self._model_inputs = model_inputs
        self._keeps_traces = keeps_traces
        self._has_seen_statistics = False

    def key(self, arguments: Arguments) -> Hashable | None:
        return () if self._keeps_traces else None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [x for x in tf.nest.flatten((args, kwargs)) if isinstance(x, tf.Tensor) and x.shape.rank]
        # A call on two copies of a sample is only made to find the batch axis.
        is_trial = tensors[0].shape[0] == 2
        with keeping_values(variables_of(self._owner) + self._metric_variables() if is_trial else ()):
            return self._finish(self._model(*args, **kwargs))

    def _metric_variables(self) -> list[Any]:
        metrics = self._owner.metrics if isinstance(self._owner, tf.keras.layers.Layer) else []
        return [variable for metric in metrics for variable in metric.variables]

    def takes_batch_statistics(self, arguments: Arguments) -> bool:
        if not self._trains(arguments):
            return self._has_seen_statistics and self._trains(arguments) is None
        norms = [x for x in layers_of(self._owner) if isinstance(x, tf.keras.layers.BatchNormalization)]
        return self._has_seen_statistics or any(norm.trainable for norm in norms)

    def _trains(self, arguments: Arguments) -> bool | None:
        """None if the call does not say."""
        training = arguments.holding(arguments.batches, arguments.shared)[1].get("training")
        return training if isinstance(training, bool) else None

    def fixed_axes(self, arguments: Arguments) -> dict[traced.InputAxis, int]:
        """The lengths in the `keras.Input`s of a functional or sequential model."""
        declared = getattr(self._owner, "inputs", None) if isinstance(self._owner, tf.keras.Model) else None
        args, _ = arguments.holding(arguments.batches, arguments.shared)
        if not declared or not args:
            return {}
        places = {id(batch): index for index, batch in enumerate(arguments.batches)}
        given = self._model_inputs(args[0])
        if isinstance(given, Mapping) and all(x.name in given for x in declared):
            given = [given[x.name] for x in declared]
        given = tf.nest.flatten(given)
        fixed = {}
        for batch, expected in zip(given, declared) if len(given) == len(declared) else ():
            if id(batch) in places and len(batch.shape) == len(expected.shape):
                for axis, length in enumerate(expected.shape[1:]):
                    if length is not None:
                        fixed[places[id(batch)], axis] = length
        return fixed

    def read(
        self, builder: traced.Builder, arguments: Arguments, batches: list[Computed], shared: list[Computed]
    ) -> traced.Reading:
        if self._trains(arguments) is False:
            builder.pools = False
        found = self._trace(arguments, [_spec_of(x) for x in (*batches, *shared)])
        graph = found.function.graph
        self._has_seen_statistics = any(map(_is_batch_statistic, graph.get_operations()))
        for variable in graph.variables:
            mark_as_read(variable)
        accumulating = {id(variable.handle) for variable in self._metric_variables()}
        captured = [_captured(builder, tensor, accumulating) for tensor in found.function.captured_inputs]
        walk = Walk(builder, not _are_on_host(arguments), _without_static_length(arguments, batches))
        outputs = walk.call(graph, [*batches, *shared, *captured])
        if not all(isinstance(x, (Computed, Known)) for x in outputs):
            raise traced.NoRule("the model returns something other than tensors")
        if found.shape_reads.places:
            # Another batch has other sizes to compare.
            self._keeps_traces = False
            builder.place = "the model"
            self._compare_with_plain_calls(found, arguments, builder, batches)
        return traced.Reading(outputs, found.structure)

    def _trace(self, arguments: Arguments, specs: list[tf.TensorSpec]) -> _Trace:
        count = len(arguments.batches)
        structures = []

        def run(*tensors: Tensor) -> list[Tensor]:
            try:
                args, kwargs = arguments.holding(tensors[:count], tensors[count:])
                with tf.name_scope(ROOT):
                    output = call_with_autograph(self._model, args, kwargs)
                leaves, structure = self.flatten(self._finish(output))
            finally:
                take_added_losses(self._owner)
            structures.append(structure)
            return leaves

        try:
            with watching_shapes() as shape_reads:
                function = trace(run, specs)
        except traced.NoRule:
            raise
        except Exception as error:
            raise TracingError(_summary(error)) from error
        for leaf in tf.nest.flatten(structures[-1].rebuild([None] * len(structures[-1].paths))):
            if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor, tf.TensorArray)):
                raise traced.NoRule(f"the model returns a {type(leaf).__name__}")
        return _Trace(function, structures[-1], shape_reads)

    def _compare_with_plain_calls(
        self, found: _Trace, arguments: Arguments, builder: traced.Builder, batches: list[Computed]
    ) -> None:
        graph = found.function.graph
        draws = any(op.type.startswith(("Random", "Truncated")) for op in graph.get_operations())
        with tf.init_scope():
            shared = [_stand_in(x, x.shape) if tf.is_symbolic_tensor(x) else x for x in arguments.shared]
            for samples in _probes(arguments, builder, batches, found.shape_reads):
                try:
                    with keeping_values(graph.variables):
                        plain, _ = self.flatten(self.call(*arguments.holding(samples, shared)))
                except Exception:
                    # The model does not take these sizes, or it reads a tensor of the enclosing graph.
                    continue
                finally:
                    take_added_losses(self._owner)
                try:
                    with keeping_values(graph.variables):
                        is_same = agree(found.function(*samples, *shared), plain, in_values=not draws)
                except tf.errors.InvalidArgumentError:
                    is_same = False
                if not is_same:
                    shapes = " and ".join(str(tuple(x.shape[1:])) for x in samples)
                    raise TracingError(
                        f"{found.shape_reads.places[0]} reads x.shape, which holds None in a trace, and so a sample "
                        f"of shape {shapes} gets another result than alone. Use tf.shape(x)"
                    )


def _spec_of(x: Computed) -> tf.TensorSpec:
    shape = [None if length is BATCH or isinstance(length, Expr) else int(length) for length in x.shape]
    return tf.TensorSpec(shape, x.dtype)


def _are_on_host(arguments: Arguments) -> bool:
    are_static = all(x.shape.is_fully_defined() for x in arguments.batches)
    return are_static and all(table is None or isinstance(table, np.ndarray) for table in arguments.tables)


def _without_static_length(arguments: Arguments, batches: list[Computed]) -> frozenset[Expr]:
    symbols = set()
    for given, x in zip(arguments.batches, batches):
        for static, length in zip(given.shape, x.shape):
            if static is None and isinstance(length, Expr):
                symbols.add(length)
    return frozenset(symbols)


def _captured(builder: traced.Builder, tensor: Tensor, accumulating: set[int]) -> Item:
    if tensor.dtype == tf.resource:
        return Resource(tensor, id(tensor) in accumulating)
    if not tensor.shape.is_fully_defined():
        raise traced.NoRule("the model reads a tensor of unknown shape that is not among its arguments")
    values = ARRAYS.on_host(tensor) if tensor.dtype.is_integer or tensor.dtype.is_bool else None
    if values is not None and is_knowable(tensor.shape, tensor.dtype):
        return known(values, tensor.dtype)
    return builder.constant(tensor, tensor.dtype)


def _is_batch_statistic(op: tf.Operation) -> bool:
    """Whether an operation gives a few numbers for each channel from a tensor whose first axis is unknown."""
    if op.type.startswith("FusedBatchNorm"):
        return bool(op.get_attr("is_training")) and op.inputs[0].shape[0] is None
    if op.type != "Mean" or not op.inputs[0].shape.rank or op.inputs[0].shape[0] is not None:
        return False
    count, axes = op.outputs[0].shape.num_elements() or 0, op.inputs[1].shape.num_elements()
    # One channel gives one number, as a mean of everything does, but its axis is kept.
    return count > 1 or (count == 1 and axes is not None and axes < op.inputs[0].shape.rank)


def _summary(error: Exception) -> str:
    """The line that says what is wrong. Autograph puts a traceback before it, and Keras the layer."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    while len(lines) > 1 and lines[0].startswith(("in user code", "File ")):
        del lines[: 2 if lines[0].startswith("File ") else 1]
    count = 2 if lines and "Exception encountered" in lines[0] else 1
    return " ".join(lines[:count]) or type(error).__name__


def _probes(
    arguments: Arguments, builder: traced.Builder, batches: list[Computed], reads: ShapeReads
) -> Iterator[list[Tensor]]:
    """Batches of one: a sample of each shape, or made-up ones where the sizes are traced."""
    tables = arguments.tables
    if _are_on_host(arguments) and not any(map(tf.is_symbolic_tensor, arguments.batches)):
        seen = set()
        for row in range(arguments.batches[0].shape[0]):
            shapes = tuple(() if table is None else tuple(table[row].tolist()) for table in tables)
            if shapes not in seen and any(map(any, shapes)):
                seen.add(shapes)
                pairs = zip(arguments.batches, shapes)
                yield [x[(slice(row, row + 1), *map(slice, shape))] for x, shape in pairs]
        return
    examples = [[int(builder.guards.example(length)) for length in x.shape] for x in batches]
    yield [_stand_in(x, shape) for x, shape in zip(batches, examples)]
    for constant in sorted(reads.constants):
        for axis in range(1, max(x.rank for x in batches)):
            changed = [list(shape) for shape in examples]
            for x, shape in zip(batches, changed):
                if axis < x.rank and x.is_ragged(axis):
                    shape[axis] = constant
            if changed != examples:
                yield [_stand_in(x, shape) for x, shape in zip(batches, changed)]


def _stand_in(like: Any, shape: Sequence[int]) -> Tensor:
    """Numbers between 0 and 1, or for integers 0 and 1 themselves, which nearly every model takes."""
    numbers = np.random.default_rng(0).random(tuple(shape))
    return ARRAYS.asarray(numbers if like.dtype.is_floating else numbers.round(), like.dtype)
