"""The private parts of TensorFlow and Keras that `exact` uses. tests/tensorflow_exact/test_internals.py tests each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from importlib import import_module
from typing import Any

import tensorflow as tf

from anybatch._core import BatchError, Tree

# The attributes under which Keras lets a mask, or the logits of a softmax, travel with a tensor.
KERAS_MASK = "_keras_mask"
KERAS_LOGITS = "_keras_logits"


def function_graphs(op: tf.Operation, attribute: str) -> list[tf.Graph]:
    """The graphs of the functions that an operation calls, as they were traced, so with their custom gradients."""
    functions = op.get_attr(attribute)
    if not isinstance(functions, list):
        functions = [functions]
    graphs = []
    for function in functions:
        graph = op.graph
        while graph._get_function(function.name) is None:
            graph = graph.outer_graph
        graphs.append(graph._get_function(function.name).graph)
    return graphs


def function_graph(op: tf.Operation, attribute: str) -> tf.Graph:
    return function_graphs(op, attribute)[0]


def called_graphs(op: tf.Operation) -> list[tf.Graph]:
    """The graphs of all functions, branches and loop bodies of an operation."""
    graphs = []
    for attribute in op.op_def.attr:
        if "func" in attribute.type:
            graphs += function_graphs(op, attribute.name)
    return graphs


def gradient_override(op: tf.Operation) -> str | None:
    """The name under which a gradient other than that of its type is registered for this operation."""
    try:
        name: str = op.get_attr("_gradient_op_type").decode()
    except ValueError:
        return None
    if name == op.type:
        return None
    return name


def gradient_function(op: tf.Operation) -> Callable[..., Tree]:
    find = import_module("tensorflow.python.framework.ops").get_gradient_function
    function: Callable[..., Tree] = find(op)
    return function


def must_compile(op: tf.Operation) -> bool:
    """Whether a call is that of a function with `jit_compile=True`."""
    try:
        return bool(op.get_attr("_XlaMustCompile"))
    except ValueError:
        return False


def is_compiling() -> bool:
    """Whether the graph that is being traced is for XLA."""
    if tf.executing_eagerly():
        return False
    control_flow = import_module("tensorflow.python.ops.control_flow_util")
    return bool(control_flow.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def _call(function: Callable[..., Tree], args: Sequence[object], kwargs: Mapping[str, object]) -> Tree:
    return function(*args, **kwargs)


def call_with_autograph(
    function: Callable[..., Tree], args: Sequence[object], kwargs: Mapping[str, object]
) -> Tree:
    """Convert this function as `tf.function` would, though the code around it is not to be converted."""
    context = import_module("tensorflow.python.autograph.core.ag_ctx")
    enabled = context.ControlStatusCtx(context.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(_call, enabled)(function, args, kwargs)


def entry_point(function: Callable[..., Tree]) -> Any:
    """A function that autograph leaves alone when its caller is converted, and whose errors keep their type."""

    @wraps(function)
    def run(*args: object, **kwargs: object) -> Tree:
        try:
            return function(*args, **kwargs)
        except BatchError as error:
            error.ag_pass_through = True  # type: ignore[attr-defined]
            raise

    return tf.autograph.experimental.do_not_convert(run)


def mark_as_read(variable: tf.Variable) -> None:
    """Have the gradient tapes and the graph watch a variable, as a read through the variable itself would."""
    import_module("tensorflow.python.ops.resource_variable_ops").variable_accessed(variable)


def layers_of(model: object) -> list[tf.keras.layers.Layer]:
    """A Keras layer and every layer inside it. For a `tf.Module`, the Keras 2 layers among its submodules."""
    if isinstance(model, tf.keras.layers.Layer):
        return list(model._flatten_layers())
    return [part for part in getattr(model, "submodules", ()) if isinstance(part, tf.keras.layers.Layer)]


def take_added_losses(model: object) -> list[tf.Tensor]:
    """What the layers gave to `add_loss`, eagerly or in the graph that is being traced. They no longer hold it."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    taken = []
    for layer in layers_of(model):
        # Keras 2 keeps those of a call apart from the symbolic ones of a functional model.
        held = layer._eager_losses if hasattr(layer, "_eager_losses") else layer._losses
        for index in reversed(range(len(held))):
            if getattr(held[index], "graph", None) is graph:
                taken.append(held.pop(index))
        if not held and layer._losses:
            # Without any from a call, Keras 2 would hand out those of the graph that the model was built in.
            with tf.init_scope():
                held.append(tf.zeros(()))
    return taken


def compilation_of(model: tf.keras.Model) -> object:
    """An object that each call of `compile` replaces. None if there was no such call."""
    return getattr(model, "_compile_config", None)


def build_symbolically(model: tf.keras.Model, batch: Tree) -> None:
    model._symbolic_build(data_batch=batch)


def has_compiled_metrics(model: tf.keras.Model) -> bool:
    # Keras 3 keeps the metrics of an earlier call of `compile` if the last one named none.
    if hasattr(model, "_compile_metrics"):
        return model._compile_metrics is not None
    options = model._compile_config.config
    return bool(options["metrics"] or options["weighted_metrics"])


def update_compiled_metrics(model: tf.keras.Model, y: Tree, predicted: Tree, weights: Tree) -> None:
    """`compute_metrics` without the results, for which Keras 2 would wait for the other replicas."""
    metrics = model._compile_metrics if hasattr(model, "_compile_metrics") else model.compiled_metrics
    metrics.update_state(y, predicted, weights)


def loss_tracker(model: tf.keras.Model) -> tf.keras.metrics.Metric | None:
    """The mean that Keras 3 reports as "loss". In Keras 2 it is None, since `compute_loss` updates that itself."""
    return getattr(model, "_loss_tracker", None)
