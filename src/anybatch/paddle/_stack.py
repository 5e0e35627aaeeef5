"""Paddle's default collator, called field by field so that an error can name the field and the samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle.io.dataloader.collate import default_collate_fn

from anybatch._collate import Field, SampleOrigin, describe
from anybatch._core import BatchError, Path, is_sequence
from anybatch._loader import Fetched, Indices


def stack(fetched: Fetched) -> Any:
    """What Paddle's default collator gives. A key that only later samples have is an error, and not dropped."""
    return _stack(fetched.samples, (), fetched.indices)


def _stack(values: list[Any], path: Path, indices: Indices | None) -> Any:
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        for key in keys:
            if not all(key in value for value in values):
                seen = [describe(value[key]) if key in value else "missing" for value in values]
                raise _fault((*path, key), "some samples lack it", seen, indices)
        return {key: _stack([value[key] for value in values], (*path, key), indices) for key in keys}

    if all(map(is_sequence, values)):
        if len(set(map(len, values))) > 1:
            problem = "its lengths differ, and Padded pads only NumPy arrays"
            raise _fault(path, problem, list(map(describe, values)), indices)
        return [_stack(list(column), (*path, at), indices) for at, column in enumerate(zip(*values))]

    try:
        stacked = default_collate_fn(values)
    except BatchError:
        raise
    except Exception as error:
        problem = "Paddle's collator cannot stack these values"
        raise _fault(path, problem, list(map(describe, values)), indices) from error
    if isinstance(stacked, np.ndarray) and stacked.dtype.kind in "OSU":
        raise _fault(path, "it holds values that are not numeric", list(map(describe, values)), indices)
    return stacked


def _fault(path: Path, problem: str, seen: list[str], indices: Indices | None) -> BatchError:
    field = Field(path, [], None, SampleOrigin(range(len(seen)), indices))
    return field.fault(problem, seen, odd=True)
