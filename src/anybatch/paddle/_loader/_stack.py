"""Paddle's default collator, called field by field so that an error can name the field and the samples."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain

import numpy as np
from paddle.io.dataloader.collate import default_collate_fn

from anybatch._collate import Field, SampleOrigin, describe_value
from anybatch._core import BatchError, Children, Path, Tree, is_sequence
from anybatch._loader import Fetched, Indices


def stack(fetched: Fetched) -> Tree:
    """What Paddle's default collator gives. A key that only later samples have is an error, and is not dropped."""
    return _stack(fetched.samples, (), fetched.indices)


def _stack(values: list[Tree], path: Path, indices: Indices | None) -> Tree:
    """`values` are those at `path` in each sample."""
    if all(isinstance(value, Mapping) for value in values):
        return _stack_mappings(values, path, indices)
    if all(map(is_sequence, values)):
        return _stack_sequences(values, path, indices)
    try:
        stacked = default_collate_fn(values)
    except BatchError:
        raise
    except Exception as error:
        problem = "Paddle's collator cannot stack these values"
        raise _field_error(path, problem, list(map(describe_value, values)), indices) from error
    if isinstance(stacked, np.ndarray) and stacked.dtype.kind in "OSU":
        raise _field_error(
            path, "it holds values that are not numeric", list(map(describe_value, values)), indices
        )
    return stacked


def _stack_mappings(values: list[Children], path: Path, indices: Indices | None) -> dict[Hashable, Tree]:
    keys = dict.fromkeys(chain.from_iterable(values))
    for key in keys:
        if not all(key in value for value in values):
            descriptions = [describe_value(value[key]) if key in value else "missing" for value in values]
            raise _field_error((*path, key), "some samples lack it", descriptions, indices)
    batch = {}
    for key in keys:
        column = [value[key] for value in values]
        batch[key] = _stack(column, (*path, key), indices)
    return batch


def _stack_sequences(values: list[Sequence[Tree]], path: Path, indices: Indices | None) -> list[Tree]:
    if len(set(map(len, values))) > 1:
        problem = "its lengths differ, and Padded pads only NumPy arrays"
        raise _field_error(path, problem, list(map(describe_value, values)), indices)
    batch = []
    for position, column in enumerate(zip(*values)):
        batch.append(_stack(list(column), (*path, position), indices))
    return batch


def _field_error(path: Path, problem: str, descriptions: list[str], indices: Indices | None) -> BatchError:
    field = Field(path, [], None, SampleOrigin(range(len(descriptions)), indices))
    return field.error(problem, descriptions, bad_data=True)
