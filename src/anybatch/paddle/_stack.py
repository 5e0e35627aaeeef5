"""Paddle's default collator, called field by field so that an error can name the field and the samples."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from paddle.io.dataloader.collate import default_collate_fn

from anybatch._backends import backend_of
from anybatch._errors import BatchError, some
from anybatch._loader import Fetched, Indices
from anybatch._paths import Path, spell

_SHOWN = 4


def stack(fetched: Fetched) -> Any:
    """What Paddle's default collator gives. A key that only later samples have is an error, and not dropped."""
    return _stack(fetched.samples, (), fetched.indices)


def _stack(values: list[Any], path: Path, indices: Indices | None) -> Any:
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        for key in keys:
            if not all(key in value for value in values):
                seen = [_describe(value[key]) if key in value else "missing" for value in values]
                raise _fault((*path, key), "some samples lack it", seen, indices)
        return {key: _stack([value[key] for value in values], (*path, key), indices) for key in keys}

    if all(map(_is_sequence, values)):
        if len(set(map(len, values))) > 1:
            problem = "its lengths differ, and Padded pads only NumPy arrays"
            raise _fault(path, problem, list(map(_describe, values)), indices)
        return [_stack(list(column), (*path, at), indices) for at, column in enumerate(zip(*values))]

    try:
        stacked = default_collate_fn(values)
    except BatchError:
        raise
    except Exception as error:
        problem = "Paddle's collator cannot stack these values"
        raise _fault(path, problem, list(map(_describe, values)), indices) from error
    if isinstance(stacked, np.ndarray) and stacked.dtype.kind in "OSU":
        raise _fault(path, "it holds values that are not numeric", list(map(_describe, values)), indices)
    return stacked


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _describe(value: Any) -> str:
    if backend := backend_of(value):
        return f"{value.dtype if backend.name == 'numpy' else 'tensor'} {tuple(value.shape)}"
    if _is_sequence(value):
        return f"{type(value).__name__} of {len(value)}"
    return "None" if value is None else type(value).__name__


def _fault(path: Path, problem: str, seen: list[str], indices: Indices | None) -> BatchError:
    """The error for a field. `seen` describes its value in each sample, and the rarest are shown first."""
    holders: dict[str, list[Hashable]] = {}
    for position, text in enumerate(seen):
        holders.setdefault(text, []).append(position if indices is None else indices[position])
    one, many = ("batch item", "batch items") if indices is None else ("dataset index", "dataset indices")

    name = repr(spell(path)) if path else "the samples"
    lines = [f"Cannot batch {name}: {problem}."]
    for text, who in sorted(holders.items(), key=lambda item: len(item[1]))[:_SHOWN]:
        lines.append(f"  {one if len(who) == 1 else many} {some(who)}: {text}")
    lines.append("To find every such sample and its cause: print(anybatch.doctor(dataset))")
    return BatchError("\n".join(lines))
