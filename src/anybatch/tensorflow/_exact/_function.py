"""`exact` for TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import tensorflow as tf

from anybatch._core import Tree
from anybatch.tensorflow._exact._caller import ExactCaller
from anybatch.tensorflow._exact._wrapper import ExactModule, unwrapped

if TYPE_CHECKING:
    from anybatch.tensorflow._exact._keras import ExactModel


def exact(
    model: Callable[..., Tree], *, strict: bool = False, with_sizes: bool = False
) -> ExactModel | ExactModule:
    """Make a model give each sample of a padded batch the result that it would give that sample alone.

    Call the result with the model's arguments, and then `[B, ndim]` tables of the samples' shapes. It works eagerly,
    under a `GradientTape`, and in a `tf.function`, which is much faster: an eager call traces the model each time.
    Outputs have zeros in their padding, and in filler rows. Those are the rows whose sizes are all 0. If samples can be
    empty, pass `real_rows` too: the batch's `real` flags, or True if no row is a filler.

    For a Keras model the result is one too. Its `fit`, `evaluate` and `predict` take the datasets that
    `anybatch.tensorflow.batch(..., with_sizes=True)` makes. It shares the model's weights, optimizer and metrics.

    In training, BatchNorm takes its statistics over the real elements of the whole batch, and dropout draws other
    random numbers than a loop would.

    Args:
        model: A Keras model or layer, a `tf.Module`, or any function of a batch.
        strict: Raise rather than run samples one at a time. In a `tf.function` it always does.
        with_sizes: Return `(output, sizes)`, with a table of shapes for each tensor by its path.

    Returns:
        An `ExactModel` for a Keras model or layer, and otherwise an `ExactModule`.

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
    caller = ExactCaller(model, strict=strict, with_sizes=with_sizes)
    if not isinstance(model, tf.keras.layers.Layer):
        return ExactModule(caller)
    backend = tf.keras.backend.backend()
    if backend != "tensorflow":
        raise TypeError(
            f"Keras runs on {backend} here. Set KERAS_BACKEND=tensorflow, or use anybatch.jax.exact."
        )
    # Importing this loads Keras, which importing the package must not.
    from anybatch.tensorflow._exact._keras import ExactModel

    return ExactModel(caller)
