"""A model's variables, and trial calls that leave them as they were."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import tensorflow as tf


def variables_of(model: object) -> list[tf.Variable]:
    # Keras 2 raises when it is asked for the variables of a model that is not built.
    if not getattr(model, "built", True):
        return []
    return list(getattr(model, "variables", ()))


def metric_variables_of(model: object) -> list[tf.Variable]:
    variables = []
    if isinstance(model, tf.keras.layers.Layer):
        for metric in model.metrics:
            variables += metric.variables
    return variables


@contextmanager
def preserving_state(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Restore the variables that a call may change: running statistics, seeds, counters and metrics."""
    saved = [(variable, tf.identity(variable)) for variable in variables if not variable.trainable]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)


@contextmanager
def running_functions_eagerly() -> Iterator[None]:
    """Have each `tf.function` run its Python, rather than a cached trace."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
