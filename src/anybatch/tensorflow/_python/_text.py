"""Kept fields as string tensors. The collator keeps them as Python lists, which `tf.data` cannot carry."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._collate import Drop, Field, Fields, approximate_column, describe_value, is_nan, masked_fix
from anybatch._core import Array, BatchError, Path, format_path


def holds_lists_of_text(field: Field) -> bool:
    """Whether each sample of a kept field has a list of strings, and not one string. Anything else raises."""
    has_lists = False
    items = []
    for value in map(_as_python, field.values):
        if isinstance(value, list):
            has_lists = True
            items += value
        else:
            items.append(value)
    if all(item is None or isinstance(item, (str, bytes, os.PathLike)) for item in items):
        return has_lists

    if any(isinstance(item, Mapping) for item in items):
        batched = field.fix(Fields())
    else:
        batched = masked_fix(approximate_column(field))
    advice = f"Leave it out:\n{field.fix(Drop())}\nOr, if it holds numbers, batch them:\n{batched}"
    raise field.error(
        "tf.data carries only tensors and strings", list(map(describe_value, field.values)), advice
    )


def batch_text(path: Path, kept: Sequence[object], *, ragged: bool) -> Array | tf.RaggedTensor:
    """A string for each sample, or with `ragged` a list of them. Filler rows and absent values are empty."""
    values = list(map(_as_python, kept))
    if not ragged:
        return _encode(path, values)
    items: list[str | bytes | None] = []
    lengths = []
    for value in values:
        items.extend(value or ())
        lengths.append(len(value or ()))
    return tf.RaggedTensor.from_row_lengths(tf.constant(_encode(path, items), tf.string), lengths)


def _encode(path: Path, items: Sequence[str | bytes | None]) -> Array:
    try:
        encoded = [b"" if item is None else tf.compat.as_bytes(os.fspath(item)) for item in items]
    except TypeError as error:
        raise BatchError(
            f"Cannot batch {format_path(path)!r}: tf.data carries only tensors and strings."
        ) from error
    return np.array(encoded, object)


def _as_python(value: Any) -> Any:
    """Text that a dataset holds in a tensor or an array as Python's own, and pandas' NaN for no text as None."""
    if isinstance(value, tf.Tensor) and (value.dtype == tf.string or value.shape == (0,)):
        value = value.numpy()
    if isinstance(value, np.ndarray) and (value.dtype.kind in "OSU" or value.shape == (0,)):
        return value.tolist()
    if is_nan(value):
        return None
    return value
