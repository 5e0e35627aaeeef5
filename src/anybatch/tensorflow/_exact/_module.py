"""`exact`, and what it returns for anything but a Keras model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from anybatch._core import signature_of
from anybatch.tensorflow._exact._calls import Calls
from anybatch.tensorflow._exact._internals import entry_point


def exact(model: Callable[..., Any], *, strict: bool = False, with_sizes: bool = False) -> Any:
    """Make a model give each sample of a padded batch the result that it would give that sample alone.

    Call the result with the model's arguments, and then `[B, ndim]` tables of the samples' shapes. It works eagerly,
    under a `GradientTape`, and in a `tf.function`, which is much faster: an eager call traces the model each time.
    Outputs have zeros in their padding, and in filler rows, whose sizes are 0.

    For a Keras model the result is one too. Its `fit`, `evaluate` and `predict` take the datasets that
    `anybatch.tensorflow.batch(..., with_sizes=True)` makes. It shares the model's weights, optimizer and metrics.

    In training, BatchNorm takes its statistics over the real elements of the whole batch, and dropout draws other
    random numbers than a loop would.

    Args:
        model: A Keras model or layer, a `tf.Module`, or any function of a batch.
        strict: Raise rather than run samples one at a time. In a `tf.function` it always does.
        with_sizes: Return `(output, sizes)`, with a table of shapes for each tensor by its path.

    Examples:
        >>> import tensorflow as tf
        >>> from anybatch.tensorflow import exact
        >>> batch = tf.constant([[1.0, 2.0, 6.0], [4.0, 0.0, 0.0]])
        >>> exact(lambda x: tf.reduce_mean(x, axis=1))(batch, [[3], [1]]).numpy().tolist()
        [3.0, 4.0]
    """
    model = unwrapped(model)
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"exact takes a Keras model, a tf.Module or a function; got {model!r:.80}.")
    calls = Calls(model, strict=strict, with_sizes=with_sizes)
    if not isinstance(model, tf.keras.layers.Layer):
        return ExactModule(calls)
    backend = tf.keras.backend.backend()
    if backend != "tensorflow":
        raise TypeError(
            f"Keras runs on {backend} here. Set KERAS_BACKEND=tensorflow, or use anybatch.jax.exact."
        )
    from anybatch.tensorflow._exact._keras import ExactModel

    return ExactModel(calls)


def calls_of(model: Any) -> Calls | None:
    """None unless `exact` has made this model."""
    calls = getattr(model, "__dict__", {}).get("_calls")
    return calls if isinstance(calls, Calls) else None


def unwrapped(model: Any) -> Any:
    calls = calls_of(model)
    return model if calls is None else calls.model


def in_inference(model: Any) -> Any:
    """The model with `training=False`, if it takes that."""
    if isinstance(model, tf.keras.layers.Layer) or "training" in signature_of(model).parameters:
        return partial(model, training=False)
    return model


class StandIn:
    """Apart from the call, a wrapper is its model: attributes, methods and checkpoints."""

    _calls: Calls

    @property
    def fallbacks(self) -> list[str]:
        """Why samples of the last call did not run as one batch."""
        return self._calls.exact.fallbacks

    def per_sample(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """What each sample would get as a batch of one, with None for a filler row. Not in a `tf.function`."""
        return self._calls.per_sample(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_calls" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._calls.model, name)

    @property
    def _checkpointed(self) -> Any:
        """The model, once the wrapper is complete and if a checkpoint can hold it."""
        model = unwrapped(self)
        return model if model is not self and hasattr(model, "_trackable_children") else super()

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        return self._checkpointed._trackable_children(*args, **kwargs)

    def _lookup_dependency(self, *args: Any, **kwargs: Any) -> Any:
        return self._checkpointed._lookup_dependency(*args, **kwargs)

    @property
    def _deferred_dependencies(self) -> Any:
        """A checkpoint that is restored before the model has made its variables waits here for them."""
        return self._checkpointed._deferred_dependencies


class ExactModule(StandIn, tf.Module):  # type: ignore[misc]
    """A `tf.Module` or a function that takes padded batches, and then their sizes."""

    def __init__(self, calls: Calls) -> None:
        super().__init__()
        # A module finds its variables through its attributes.
        self.__dict__.update(_calls=calls, _model=calls.model)

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._calls.run(args, kwargs)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._calls.model, name, value)
