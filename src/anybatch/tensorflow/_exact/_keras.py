"""What `exact` returns for a Keras model: a model whose steps take `(batch, sizes)`.

It has no state of its own. `compile` compiles the user's model, so the optimizer and the metrics are that model's,
and saving either saves the same file.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from anybatch._core import Array, BatchError, Tree
from anybatch.tensorflow._exact._caller import ExactCaller
from anybatch.tensorflow._exact._internals import build_symbolically, compilation_of, entry_point
from anybatch.tensorflow._exact._raw_ops import name_set
from anybatch.tensorflow._exact._training import (
    KerasSteps,
    batch_and_sizes,
    flatten_prediction,
    unflatten_predictions,
)
from anybatch.tensorflow._exact._wrapper import ModelProxy
from anybatch.tensorflow._tf_data import has_no_fillers

keras = tf.keras

_SET_BY_KERAS = name_set("""
    compiled compiled_loss compiled_metrics history jit_compile loss optimizer run_eagerly steps_per_execution
    stop_evaluating stop_predicting stop_training train_tf_function
""")
"""What Keras sets on the model that is being compiled or run."""
_COMPILE_SETTINGS = ("jit_compile", "optimizer", "run_eagerly")
"""Those of them that a user may also assign after `compile`."""


class _AddedLoss(keras.layers.Layer):  # type: ignore[misc,name-defined]
    """Keras clears and collects added losses around the call of a layer, so this one passes them on."""

    def call(self, losses: list[tf.Tensor]) -> list[tf.Tensor]:
        for loss in losses[1:]:
            self.add_loss(loss)
        return losses


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self._caller.model, name), doc=f"The model's own `{name}`.")


class ExactModel(ModelProxy, keras.Model):  # type: ignore[misc,name-defined]
    """What `exact` returns for a Keras model or layer. Call it with the model's arguments, and then the sizes.

    Its `fit`, `evaluate` and `predict` take a dataset of `(batch, sizes)`, from `batch(..., with_sizes=True)`. It has
    no state of its own: `compile`, `save`, `save_weights`, `summary` and all other attributes are the model's. A
    saved file holds the plain model, so wrap that again after loading.

    Attributes:
        fallbacks: Why samples of the last call did not run as one batch.
    """

    def __init__(self, caller: ExactCaller) -> None:
        model: tf.keras.Model = caller.model
        super().__init__(name=f"exact_{model.name}")
        self._model = model
        self._added_loss = _AddedLoss(name="added_loss", autocast=False)
        self._added_loss.built = self.built = True
        self._steps = KerasSteps(caller.model, strict=caller.strict)
        # Writing to `__dict__` keeps Keras from tracking these as state.
        self.__dict__.update(
            _caller=caller,
            _compilation=(),
            _is_compiling=False,
            _prediction_structure=None,
            _traced_without_fillers={},
        )

    export = _forwarded("export")
    get_layer = _forwarded("get_layer")
    get_weights = _forwarded("get_weights")
    load_weights = _forwarded("load_weights")
    metrics = _forwarded("metrics")
    save = _forwarded("save")
    save_weights = _forwarded("save_weights")
    set_weights = _forwarded("set_weights")
    summary = _forwarded("summary")
    to_json = _forwarded("to_json")
    layers = _forwarded("layers")

    def __setattr__(self, name: str, value: object) -> None:
        """An attribute that only the model has is set on the model."""
        if name in _COMPILE_SETTINGS and not vars(self).get("_is_compiling", True):
            setattr(self._model, name, value)
            self._follow_compilation()
            return
        is_wrappers = (
            name.startswith("_") or name in vars(self) or hasattr(type(self), name) or name in _SET_BY_KERAS
        )
        if not is_wrappers and "_caller" in vars(self) and hasattr(self._model, name):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def get_config(self) -> dict[str, object]:
        raise NotImplementedError(
            "Save the model itself, as exact(model).save(path) does, and wrap it after loading."
        )

    @entry_point
    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        output, added_loss = self._caller.run(args, kwargs)
        # A layer needs an input, so a zero comes first.
        losses = [tf.zeros(())]
        if added_loss is not None:
            losses.append(added_loss)
        self._added_loss(losses)
        return output

    def compile(self, *args: object, **kwargs: object) -> None:
        self._model.compile(*args, **kwargs)
        self._follow_compilation()

    def _follow_compilation(self) -> None:
        """Compile the wrapper with the model's settings, if those have changed."""
        model = self._model
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"Only a keras.Model can be trained or evaluated, and this is a {type(model).__name__}."
            )
        if compilation_of(model) is None:
            return
        compilation = (compilation_of(model), *[getattr(model, name) for name in _COMPILE_SETTINGS])
        if compilation == self._compilation:
            return
        steps = 1
        if model.steps_per_execution is not None:
            steps = int(tf.convert_to_tensor(model.steps_per_execution))
        self.__dict__.pop("_predict_on_batch", None)
        self.__dict__["_is_compiling"] = True
        try:
            # `KerasSteps` hands XLA the part of a step that it can compile.
            super().compile(
                model.optimizer, run_eagerly=model.run_eagerly, steps_per_execution=steps, jit_compile=False
            )
        finally:
            self.__dict__["_is_compiling"] = False
        self.__dict__["_compilation"] = compilation

    def _symbolic_build(self, iterator: object = None, data_batch: Tree = None) -> None:
        """Under a strategy, Keras 3 makes the variables of the loss, the metrics and the optimizer before any step."""
        build_symbolically(self._model, batch_and_sizes(data_batch)[0])

    def _prepare_step(self, step: str, options: dict[str, object]) -> None:
        self._follow_compilation()
        if getattr(type(self._model), step) is not getattr(keras.Model, step):
            raise BatchError(
                f"{type(self._model).__name__} has its own {step}, which exact cannot run for it. Override "
                "compute_loss instead, or call exact(model)(x, sizes) inside that step."
            )
        if options.get("class_weight"):
            raise BatchError(
                "class_weight would take the sizes for labels. Make each sample (x, y, weight) instead."
            )

    @contextmanager
    def _running(self, step: str, args: tuple[object, ...], options: dict[str, object]) -> Iterator[None]:
        """Around a call of Keras that runs `step`. Its graph depends on whether the data can have filler rows."""
        self._prepare_step(f"{step}_step", options)
        is_without_fillers = has_no_fillers(args[0] if args else options.get("x"))
        if self._traced_without_fillers.get(step, False) != is_without_fillers:
            self._traced_without_fillers[step] = is_without_fillers
            self.__dict__[f"{step}_function"] = None
        if is_without_fillers:
            self._steps.without_fillers.add(step)
        try:
            yield
        finally:
            self._steps.without_fillers.discard(step)

    def fit(self, *args: object, **kwargs: object) -> Tree:
        with self._running("train", args, kwargs):
            return super().fit(*args, **kwargs)

    def train_on_batch(self, *args: object, **kwargs: object) -> Tree:
        with self._running("train", args, kwargs):
            return super().train_on_batch(*args, **kwargs)

    def evaluate(self, *args: object, **kwargs: object) -> Tree:
        with self._running("test", args, kwargs):
            return super().evaluate(*args, **kwargs)

    def test_on_batch(self, *args: object, **kwargs: object) -> Tree:
        with self._running("test", args, kwargs):
            return super().test_on_batch(*args, **kwargs)

    def predict(self, *args: object, **kwargs: object) -> Tree:
        """A row for each real sample. An output whose shape differs between samples is a `tf.RaggedTensor`."""
        with self._running("predict", args, kwargs):
            return self._join_predictions(super().predict(*args, **kwargs))

    def predict_on_batch(self, batch: Tree, sizes: Tree = None) -> Tree:
        """`predict` for one element of a dataset, given whole or as its two parts."""
        self._prepare_step("predict_step", {})
        element = batch if sizes is None else (batch, sizes)
        if self._model.run_eagerly:
            return self._join_predictions(self.predict_step(element))
        if "_predict_on_batch" not in vars(self):
            self.__dict__["_predict_on_batch"] = tf.function(self.predict_step, reduce_retracing=True)
        return self._join_predictions(self._predict_on_batch(element))

    def _join_predictions(self, flat_outputs: list[tuple[Array, Array]]) -> Tree:
        arrays = [
            unflatten_predictions(np.asarray(values), np.asarray(shapes)) for values, shapes in flat_outputs
        ]
        _, predictions = self._prediction_structure.rebuild([None, *arrays])
        return predictions

    @entry_point
    def train_step(self, data: Tree) -> Tree:
        return self._steps.train(data)

    @entry_point
    def test_step(self, data: Tree) -> Tree:
        return self._steps.test(data)

    @entry_point
    def predict_step(self, data: Tree) -> Tree:
        real, outputs = self._steps.predict(data)
        self.__dict__["_prediction_structure"] = outputs.structure
        return [flatten_prediction(real, leaf) for leaf in outputs.leaves[1:]]
