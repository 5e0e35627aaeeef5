"""What `exact` returns for a Keras model: a model whose steps take `(batch, sizes)`.

It has no state of its own. `compile` compiles the user's model, so the optimizer and the metrics are that model's,
and saving either saves the same file.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._core import BatchError
from anybatch._exact import traced
from anybatch.tensorflow._exact._calls import Calls
from anybatch.tensorflow._exact._internals import build_symbolically, compilation_of, entry_point
from anybatch.tensorflow._exact._module import StandIn
from anybatch.tensorflow._exact._replay import names
from anybatch.tensorflow._exact._training import Steps, batch_and_sizes, flattened, unflattened

keras = tf.keras

_OF_A_RUN = names("""
    compiled compiled_loss compiled_metrics history jit_compile loss optimizer run_eagerly steps_per_execution
    stop_evaluating stop_predicting stop_training train_tf_function
""")
"""What Keras sets on the model that is being compiled or run."""
_SETTINGS = ("jit_compile", "optimizer", "run_eagerly")
"""Those of them that a user may also assign after `compile`."""


class _AddedLoss(keras.layers.Layer):  # type: ignore[misc,name-defined]
    """Keras clears and collects added losses around the call of a layer, so this one passes them on."""

    def call(self, losses: list[traced.Tensor]) -> list[traced.Tensor]:
        for loss in losses[1:]:
            self.add_loss(loss)
        return losses


def _models_own(name: str) -> Any:
    return property(lambda self: getattr(self._calls.model, name), doc=f"The model's own `{name}`.")


class ExactModel(StandIn, keras.Model):  # type: ignore[misc,name-defined]
    """A Keras model that takes padded batches, and then their sizes."""

    def __init__(self, calls: Calls) -> None:
        super().__init__(name=f"exact_{calls.model.name}")
        self._model = calls.model
        self._added_loss = _AddedLoss(name="added_loss", autocast=False)
        self._added_loss.built = self.built = True
        self._steps = Steps(calls.model, strict=calls.strict)
        self.__dict__.update(_calls=calls, _compilation=(), _is_compiling=False, _predicted=None)

    export = _models_own("export")
    get_layer = _models_own("get_layer")
    get_weights = _models_own("get_weights")
    load_weights = _models_own("load_weights")
    metrics = _models_own("metrics")
    save = _models_own("save")
    save_weights = _models_own("save_weights")
    set_weights = _models_own("set_weights")
    summary = _models_own("summary")
    to_json = _models_own("to_json")
    layers = _models_own("layers")

    def __setattr__(self, name: str, value: Any) -> None:
        """An attribute that only the model has is set on the model."""
        if name in _SETTINGS and not vars(self).get("_is_compiling", True):
            setattr(self._model, name, value)
            self._follow_compilation()
            return
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not is_own and "_calls" in vars(self) and name not in _OF_A_RUN and hasattr(self._model, name):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError(
            "Save the model itself, as exact(model).save(path) does, and wrap it after loading."
        )

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        output, added_loss = self._calls.run(args, kwargs)
        self._added_loss([tf.zeros(())] if added_loss is None else [tf.zeros(()), added_loss])
        return output

    def compile(self, *args: Any, **kwargs: Any) -> None:
        self._model.compile(*args, **kwargs)
        self._follow_compilation()

    def _follow_compilation(self) -> None:
        model = self._model
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"Only a keras.Model can be trained or evaluated, and this is a {type(model).__name__}."
            )
        if compilation_of(model) is None:
            return
        compilation = (compilation_of(model), *[getattr(model, name) for name in _SETTINGS])
        if compilation == self._compilation:
            return
        steps = int(
            tf.convert_to_tensor(1 if model.steps_per_execution is None else model.steps_per_execution)
        )
        self.__dict__.pop("_predict_on_batch", None)
        self.__dict__["_is_compiling"] = True
        try:
            # `Steps` hands XLA the part of a step that it can compile.
            super().compile(
                model.optimizer, run_eagerly=model.run_eagerly, steps_per_execution=steps, jit_compile=False
            )
        finally:
            self.__dict__["_is_compiling"] = False
        self.__dict__["_compilation"] = compilation

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Under a strategy, Keras 3 makes the variables of the loss, the metrics and the optimizer before any step."""
        build_symbolically(self._model, batch_and_sizes(data_batch)[0])

    def _prepare(self, step: str, options: dict[str, Any]) -> None:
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

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare("train_step", kwargs)
        return super().fit(*args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare("train_step", kwargs)
        return super().train_on_batch(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare("test_step", kwargs)
        return super().evaluate(*args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare("test_step", kwargs)
        return super().test_on_batch(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """A row for each real sample. An output whose shape differs between samples is a `tf.RaggedTensor`."""
        self._prepare("predict_step", kwargs)
        return self._joined(super().predict(*args, **kwargs))

    def predict_on_batch(self, batch: Any, sizes: Any = None) -> Any:
        """`predict` for one element of a dataset, given whole or as its two parts."""
        self._prepare("predict_step", {})
        element = batch if sizes is None else (batch, sizes)
        if self._model.run_eagerly:
            return self._joined(self.predict_step(element))
        if "_predict_on_batch" not in vars(self):
            self.__dict__["_predict_on_batch"] = tf.function(self.predict_step, reduce_retracing=True)
        return self._joined(self._predict_on_batch(element))

    def _joined(self, lines: list[Any]) -> Any:
        arrays = [unflattened(np.asarray(values), np.asarray(shapes)) for values, shapes in lines]
        return self._predicted.rebuild([None, *arrays])[1]

    @entry_point
    def train_step(self, data: Any) -> Any:
        return self._steps.train(data)

    @entry_point
    def test_step(self, data: Any) -> Any:
        return self._steps.test(data)

    @entry_point
    def predict_step(self, data: Any) -> Any:
        real, outputs = self._steps.predict(data)
        self.__dict__["_predicted"] = outputs.structure
        return [flattened(real, leaf) for leaf in outputs.leaves[1:]]
