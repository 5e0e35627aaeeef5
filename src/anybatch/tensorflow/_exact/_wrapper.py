"""What `exact` returns for anything but a Keras model, and the part that it shares with the Keras wrapper."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from anybatch._core import Tree, signature_of
from anybatch.tensorflow._exact._caller import ExactCaller
from anybatch.tensorflow._exact._internals import entry_point


def caller_of(model: object) -> ExactCaller | None:
    """None unless `exact` has made this model."""
    caller = getattr(model, "__dict__", {}).get("_caller")
    if isinstance(caller, ExactCaller):
        return caller
    return None


def unwrapped(model: Callable[..., Tree]) -> Callable[..., Tree]:
    """The user's own model, whether or not `exact` has wrapped it."""
    caller = caller_of(model)
    if caller is None:
        return model
    return caller.model


def in_inference(model: Callable[..., Tree]) -> Callable[..., Tree]:
    """The model with `training=False`, if it takes that."""
    if isinstance(model, tf.keras.layers.Layer) or "training" in signature_of(model).parameters:
        return partial(model, training=False)
    return model


class ModelProxy:
    """Forwards all but the call to the model: attributes, methods and checkpoints."""

    _caller: ExactCaller

    @property
    def fallbacks(self) -> list[str]:
        """Why samples of the last call did not run as one batch."""
        return self._caller.driver.fallbacks

    def per_sample(self, /, *args: object, **kwargs: object) -> list[Tree]:
        """What each sample would get as a batch of one, with None for a filler row. Not in a `tf.function`."""
        return self._caller.per_sample(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_caller" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._caller.model, name)

    @property
    def _checkpointed(self) -> tf.Module:
        """The model, once the wrapper is complete and if a checkpoint can hold it. Otherwise the wrapper."""
        caller = caller_of(self)
        if caller is not None and hasattr(caller.model, "_trackable_children"):
            return caller.model
        return super()

    def _trackable_children(self, *args: object, **kwargs: object) -> object:
        return self._checkpointed._trackable_children(*args, **kwargs)

    def _lookup_dependency(self, *args: object, **kwargs: object) -> object:
        return self._checkpointed._lookup_dependency(*args, **kwargs)

    @property
    def _deferred_dependencies(self) -> object:
        """A checkpoint that is restored before the model has made its variables waits here for them."""
        return self._checkpointed._deferred_dependencies


class ExactModule(ModelProxy, tf.Module):  # type: ignore[misc]
    """What `exact` returns for a `tf.Module` or a function. Call it with the model's arguments, and then the sizes.

    Reading or setting any other attribute reaches the model. A `tf.train.Checkpoint` of either restores the other.

    Attributes:
        fallbacks: Why samples of the last call did not run as one batch.
    """

    def __init__(self, caller: ExactCaller) -> None:
        super().__init__()
        # A module finds its variables through its attributes, so the model is one of them.
        self.__dict__.update(_caller=caller, _model=caller.model)

    @entry_point
    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        output, _ = self._caller.run(args, kwargs)
        return output

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._caller.model, name, value)
