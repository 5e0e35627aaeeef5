"""The private parts of TensorFlow and Keras that `exact` relies on."""

import keras
import tensorflow as tf

from anybatch.tensorflow._exact import _internals as internals


def operation(function, kind):
    graph = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None])).graph
    return next(op for op in graph.get_operations() if op.type.endswith(kind))


def test_a_called_function_keeps_its_custom_gradient_and_says_whether_xla_compiles_it():
    for compiles in (False, True):
        inner = tf.function(lambda x: tf.nn.silu(x), jit_compile=compiles, autograph=False)
        call = operation(inner, "PartitionedCall")
        assert internals.must_compile(call) == compiles
    graph = internals.function_graph(call, "f")
    (custom,) = [op for op in graph.get_operations() if internals.gradient_override(op)]
    assert custom.type == "IdentityN"
    assert callable(internals.gradient_function(custom))


def test_a_trace_for_xla_is_told_from_others():
    answers = [internals.is_compiling()]
    for compiles in (False, True):
        tf.function(
            lambda: answers.append(internals.is_compiling()), jit_compile=compiles
        ).get_concrete_function()
    assert answers == [False, False, True]


def test_a_variable_that_is_marked_as_read_is_watched():
    variable = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        internals.mark_as_read(variable)
    assert len(tape.watched_variables()) == 1


def test_autograph_converts_a_model_inside_an_entry_point():
    def model(x):
        if x > 0:
            return x
        return -x

    entry = internals.entry_point(lambda x: internals.call_with_autograph(model, (x,), {}))
    assert tf.function(entry)(tf.constant(-2.0)) == 2


def test_added_losses_are_taken_from_nested_layers():
    inner = keras.layers.ActivityRegularization(l1=1.0)
    model = keras.Sequential([keras.Sequential([inner])])
    model(tf.ones((1, 3)))
    assert inner in internals.layers_of(model)
    assert sum(internals.take_added_losses(model)) == 3
    assert sum(model.losses) == 0


def test_each_compilation_is_told_from_the_last():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    assert internals.compilation_of(model) is None
    model.compile("sgd", "mse")
    first = internals.compilation_of(model)
    assert not internals.has_compiled_metrics(model)
    assert (internals.loss_tracker(model) is None) == keras.__version__.startswith("2")
    model.compile("sgd", "mse", metrics=["mae"])
    assert internals.compilation_of(model) is not first
    assert internals.has_compiled_metrics(model)
