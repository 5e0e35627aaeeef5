"""Tracing a model into a concrete graph, and handing that graph to the walk.

The batch axis and the ragged axes are None in the trace, so a batch of images `[8, 480, 640, 3]` is traced as
`[None, None, None, 3]`. Every call traces anew. So an eager call sees the model's Python as it is now, and inside a
`tf.function` the model is traced exactly when that function is.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

from anybatch._core import Tree, owner_of
from anybatch._exact import BATCH, Expr, arguments, traced
from anybatch.tensorflow._exact import _operations  # noqa: F401
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._folding import is_knowable, known
from anybatch.tensorflow._exact._internals import (
    call_with_autograph,
    layers_of,
    mark_as_read,
    take_added_losses,
)
from anybatch.tensorflow._exact._kernels import KERNELS
from anybatch.tensorflow._exact._raw_ops import trace
from anybatch.tensorflow._exact._shape_check import TraceCheck, TracingError, are_sizes_on_host
from anybatch.tensorflow._exact._shape_reads import ShapeReads, watching_shapes
from anybatch.tensorflow._exact._variables import metric_variables_of, preserving_state, variables_of
from anybatch.tensorflow._exact._walk import ROOT_SCOPE, Computed, GraphWalk, Item, Known, Resource

Arguments = arguments.Arguments


@dataclass(frozen=True)
class _TracedModel:
    function: tf.types.experimental.ConcreteFunction
    """It takes the batches and then the shared tensors, and gives the flat outputs."""
    structure: traced.OutputStructure
    shape_reads: ShapeReads


class TensorFlowReader(traced.TraceReader):
    """Reads one model for the shared driver.

    Args:
        owner: The layer or module whose variables `model` uses, if `model` is a function.
        finish: Applied to the model's output, inside the trace.
        model_inputs: Picks the owner's inputs out of the first argument of `model`.
        keeps_traces: For `predict`, during which the model does not change.
    """

    kernels = KERNELS

    def __init__(
        self,
        model: Callable[..., Tree],
        *,
        owner: object = None,
        finish: Callable[[Tree], Tree] = lambda output: output,
        model_inputs: Callable[[Tree], Tree] = lambda argument: argument,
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

    def call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Tree:
        tensors = [x for x in tf.nest.flatten((args, kwargs)) if isinstance(x, tf.Tensor) and x.shape.rank]
        preserved = []
        if tensors[0].shape[0] == 2:
            # A call on two copies of a sample is only made to find the batch axis.
            preserved = variables_of(self._owner) + metric_variables_of(self._owner)
        with preserving_state(preserved):
            return self._finish(self._model(*args, **kwargs))

    def takes_batch_statistics(self, arguments: Arguments) -> bool:
        training = _training_argument(arguments)
        if training is None:
            return self._has_seen_statistics
        if not training:
            return False
        norms = [x for x in layers_of(self._owner) if isinstance(x, tf.keras.layers.BatchNormalization)]
        return self._has_seen_statistics or any(norm.trainable for norm in norms)

    def fixed_axes(self, arguments: Arguments) -> dict[traced.InputAxis, int]:
        """The lengths in the `keras.Input`s of a functional or sequential model."""
        if not isinstance(self._owner, tf.keras.Model):
            return {}
        declared = getattr(self._owner, "inputs", None)
        args, _ = arguments.holding(arguments.batches, arguments.shared)
        if not declared or not args:
            return {}
        inputs = self._model_inputs(args[0])
        if isinstance(inputs, Mapping) and all(x.name in inputs for x in declared):
            inputs = [inputs[x.name] for x in declared]
        inputs = tf.nest.flatten(inputs)
        if len(inputs) != len(declared):
            return {}

        index_of = {id(batch): index for index, batch in enumerate(arguments.batches)}
        fixed = {}
        for batch, expected in zip(inputs, declared):
            if id(batch) in index_of and len(batch.shape) == len(expected.shape):
                for axis, length in enumerate(expected.shape[1:]):
                    if length is not None:
                        fixed[index_of[id(batch)], axis] = length
        return fixed

    def read(
        self, builder: traced.Builder, arguments: Arguments, batches: list[Computed], shared: list[Computed]
    ) -> traced.LoweredTrace:
        if _training_argument(arguments) is False:
            builder.pools = False
        model = self._trace(arguments, [_spec_of(x) for x in (*batches, *shared)])
        graph = model.function.graph
        self._has_seen_statistics = any(map(_is_batch_statistic, graph.get_operations()))
        for variable in graph.variables:
            mark_as_read(variable)

        metric_handles = {id(variable.handle) for variable in metric_variables_of(self._owner)}
        captured = [_captured_item(builder, x, metric_handles) for x in model.function.captured_inputs]
        walk = GraphWalk(
            builder, not are_sizes_on_host(arguments), _without_static_length(arguments, batches)
        )
        outputs = walk.call(graph, [*batches, *shared, *captured])
        if not all(isinstance(x, (Computed, Known)) for x in outputs):
            raise traced.NoRule("the model returns something other than tensors")

        if model.shape_reads.places:
            # Another batch has other sizes to compare.
            self._keeps_traces = False
            builder.place = "the model"
            check = TraceCheck(model.function, model.shape_reads, partial(self._flat_call, arguments))
            check.run(arguments, builder, batches)
        return traced.LoweredTrace(outputs, model.structure)

    def _flat_call(
        self, arguments: Arguments, batches: Sequence[tf.Tensor], shared: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        try:
            return self.flatten(self.call(*arguments.holding(batches, shared)))[0]
        finally:
            take_added_losses(self._owner)

    def _trace(self, arguments: Arguments, specs: list[tf.TensorSpec]) -> _TracedModel:
        count = len(arguments.batches)
        # TensorFlow traces twice if the model makes variables. The last structure is the one that counts.
        structures = []

        def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
            try:
                args, kwargs = arguments.holding(tensors[:count], tensors[count:])
                with tf.name_scope(ROOT_SCOPE):
                    output = call_with_autograph(self._model, args, kwargs)
                leaves, structure = self.flatten(self._finish(output))
            finally:
                take_added_losses(self._owner)
            structures.append(structure)
            return leaves

        shape_reads = ShapeReads()
        try:
            with watching_shapes(shape_reads):
                function = trace(run, specs)
        except traced.NoRule:
            raise
        except Exception as error:
            raise TracingError(_summary(error)) from error
        shape_reads.add_nested(function.graph)

        structure = structures[-1]
        for leaf in tf.nest.flatten(structure.rebuild([None] * len(structure.paths))):
            if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor, tf.TensorArray)):
                raise traced.NoRule(f"the model returns a {type(leaf).__name__}")
        return _TracedModel(function, structure, shape_reads)


def _training_argument(arguments: Arguments) -> bool | None:
    """None if the call does not say."""
    _, kwargs = arguments.holding(arguments.batches, arguments.shared)
    training = kwargs.get("training")
    if isinstance(training, bool):
        return training
    return None


def _spec_of(x: Computed) -> tf.TensorSpec:
    shape = [None if length is BATCH or isinstance(length, Expr) else int(length) for length in x.shape]
    return tf.TensorSpec(shape, x.dtype)


def _without_static_length(arguments: Arguments, batches: list[Computed]) -> frozenset[Expr]:
    """The symbols of the axes whose padded length is unknown too."""
    symbols = set()
    for tensor, x in zip(arguments.batches, batches):
        for static, length in zip(tensor.shape, x.shape):
            if static is None and isinstance(length, Expr):
                symbols.add(length)
    return frozenset(symbols)


def _captured_item(builder: traced.Builder, tensor: tf.Tensor, metric_handles: set[int]) -> Item:
    """The item of a tensor or variable that the model closes over."""
    if tensor.dtype == tf.resource:
        return Resource(tensor, is_metric=id(tensor) in metric_handles)
    if not tensor.shape.is_fully_defined():
        raise traced.NoRule("the model reads a tensor of unknown shape that is not among its arguments")
    if (tensor.dtype.is_integer or tensor.dtype.is_bool) and is_knowable(tensor.shape, tensor.dtype):
        values = ARRAYS.on_host(tensor)
        if values is not None:
            return known(values, tensor.dtype)
    return builder.constant(tensor, tensor.dtype)


def _is_batch_statistic(op: tf.Operation) -> bool:
    """Whether an operation gives a few numbers for each channel from a tensor whose first axis is unknown."""
    if op.type.startswith("FusedBatchNorm"):
        return bool(op.get_attr("is_training")) and op.inputs[0].shape[0] is None
    if op.type != "Mean":
        return False
    x, axes = op.inputs
    if not x.shape.rank or x.shape[0] is not None:
        return False
    result_count = op.outputs[0].shape.num_elements() or 0
    if result_count != 1:
        return result_count > 1
    # One channel gives one number, as a mean of everything does, but its axis is kept.
    axis_count = axes.shape.num_elements()
    return bool(axis_count is not None and axis_count < x.shape.rank)


def _summary(error: Exception) -> str:
    """The line that says what is wrong. Autograph puts a traceback before it, and Keras the layer."""
    without_colours = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip() for line in without_colours.splitlines() if line.strip()]
    while len(lines) > 1 and lines[0].startswith(("in user code", "File ")):
        if lines[0].startswith("File "):
            del lines[0]  # The line of code follows.
        del lines[0]
    if not lines:
        return type(error).__name__
    if "Exception encountered" in lines[0]:
        return " ".join(lines[:2])
    return lines[0]
