"""Programs in TensorFlow: a `tf.Module` or a Keras model, with Keras layers and variables."""

import keras
import numpy as np
import tensorflow as tf

import anybatch.tensorflow
from tests.programs import _tensorflow_recipes
from tests.programs._tracing import Model, TracingFramework, initial_value


class _Module(tf.Module):
    def __init__(self, forward):
        super().__init__()
        self._forward = forward

    def __call__(self, *inputs):
        return self._forward(self, *inputs)


class _KerasModel(keras.Model):
    def __init__(self, forward):
        super().__init__(name="program")
        self._forward = forward
        # Its layers are built by the first run of the steps.
        self.built = True

    def call(self, *inputs):
        return self._forward(self, *inputs)


class _TensorFlowModel(Model):
    def __init__(self, framework, program):
        forward = framework.forward(program)
        owner = _KerasModel(forward) if len(program.steps) % 3 == 0 else _Module(forward)
        self.layers = framework.make_layers(program.steps, owner)
        self._build(framework, program)
        self._variables, self._weights = {}, {}
        for step in program.steps:
            for attribute, _ in step.attributes:
                self._initialise(attribute, getattr(owner, attribute))

    def _build(self, framework, program):
        """A Keras layer makes its weights in its first call. Some samples may be too small to reach it."""
        for batch in program.batches:
            for sample in batch.samples:
                inputs = [tf.constant(x[None]) for x in framework.draw(sample, program.fields)]
                try:
                    self.layers._forward(self.layers, *inputs)
                except Exception:
                    continue
                return

    def _initialise(self, attribute, layer):
        for number, variable in enumerate(getattr(layer, "weights", [layer])):
            name = f"{attribute}.{number}"
            variable.assign(initial_value(name, variable.shape, positive="variance" in variable.name))
            self._variables[name] = variable
            if variable.trainable:
                self._weights[name] = variable

    def wrapped(self):
        return anybatch.tensorflow.exact(self.layers, with_sizes=True)

    def state(self):
        return {name: variable.numpy() for name, variable in self._variables.items()}

    def set_state(self, state):
        for name, array in state.items():
            self._variables[name].assign(array)

    def prepare(self, function, route, *, differentiated, open_axes=None):
        # AutoGraph converts what `run` calls, as it does in a user's training step.
        def run(*tensors):
            if differentiated is None:
                return function(list(tensors))[1], None
            sources = [tensors[index] for index in differentiated] + list(self._weights.values())
            with tf.GradientTape() as tape:
                tape.watch(sources[: len(differentiated)])
                loss, results = function(list(tensors))
                loss = tf.cast(loss, tf.float32)
            gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
            return results, list(map(tf.convert_to_tensor, gradients))

        def on_arrays(arrays):
            compiled = run
            if route == "open":
                compiled = tf.function(run, input_signature=list(map(_open_spec, arrays, open_axes)))
            elif route in ("static", "xla"):
                compiled = tf.function(run, jit_compile=route == "xla")
            results, gradients = compiled(*map(tf.constant, arrays))
            results = [[np.asarray(x) for x in tensors] for tensors in results]
            if gradients is None:
                return results, None
            return results, dict(zip([*differentiated, *self._weights], map(np.asarray, gradients)))

        return on_arrays


def _open_spec(array, axes):
    return tf.TensorSpec([None if axis in axes else n for axis, n in enumerate(array.shape)], array.dtype)


class _TensorFlow(TracingFramework):
    name = "tensorflow"
    imports = _tensorflow_recipes.IMPORTS
    recipes = _tensorflow_recipes.RECIPES
    macros = _tensorflow_recipes.MACROS
    adapters = _tensorflow_recipes.ADAPTERS
    layouts = ("TC", "TC", "TC", "HWC", "HWC", "HWC", "HWC", "CT", "T", "TT", "THWC", "C", "CTC")
    arrays = tf
    # Keras checks that cropping or a convolution leaves something only where it knows the length.
    needless_errors = ("`cropping`", "Computed output size would be zero")

    def use_one_thread(self):
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)

    def routes(self, batch):
        """All but "eager" are a `tf.function`: with None for the axes that vary, with static shapes, or under XLA."""
        return [
            "eager",
            ["open", "static", "open", "static", "open", "static", "xla"][batch.samples[0].seed % 7],
        ]

    def model(self, program):
        return _TensorFlowModel(self, program)

    def tensor(self, array):
        return tf.constant(array)

    def loss(self, y):
        return tf.reduce_sum(tf.sqrt(1 + (tf.where(tf.math.is_finite(y), y, 0.0) - 0.3) ** 2))


FRAMEWORK = _TensorFlow()
