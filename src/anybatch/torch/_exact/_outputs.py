"""The results of the groups that a batch ran in, joined into one output or split into one for each sample."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._dtypes import Array
from anybatch._errors import BatchError
from anybatch._paths import Path, spell
from anybatch.torch._exact._nested import refill, walk
from anybatch.torch._exact._padding import crop, pad_to


class Stacked(NamedTuple):
    """One output of several samples: the tensors they would get alone, padded and stacked on a new axis."""

    tensor: Tensor
    shapes: Array
    axis: int | None
    """The axis that the model took for its batch, where that is known."""


class Part(NamedTuple):
    """The output of some samples. Each leaf is `Stacked`, or a list with a value for each sample."""

    rows: list[int]
    structure: Any
    leaves: dict[Path, Any]


def single(row: int, output: Any) -> Part:
    leaves = {
        path: Stacked(x[None], np.array([x.shape], np.int64), None) if _is_dense(x) else [x]
        for path, x in walk(output)
    }
    return Part([row], output, leaves)


def split(parts: Sequence[Part]) -> dict[int, Any]:
    """Each sample's output, by its position in the batch."""
    outputs = {}
    for part in parts:
        columns = [_samples(leaf) for leaf in part.leaves.values()]
        for index, row in enumerate(part.rows):
            outputs[row] = refill(part.structure, (column[index] for column in columns))
    return dict(sorted(outputs.items()))


def join(parts: Sequence[Part]) -> tuple[Any, dict[Any, Tensor]]:
    """The model's usual output, and each tensor's sizes by path."""
    first = parts[0]
    for part in parts:
        if part.leaves.keys() != first.leaves.keys():
            raise _unlike(first, part, "have different structures")
    order = np.argsort([row for part in parts for row in part.rows])
    leaves: list[Any] = []
    sizes = {}
    for path, leaf in first.leaves.items():
        for part in parts:
            if _kind(part.leaves[path]) != _kind(leaf):
                raise _unlike(first, part, f"differ in type or rank at {spell(path)!r}")
        column = [part.leaves[path] for part in parts]
        if isinstance(leaf, Stacked):
            tensor, sizes[spell(path)] = _tensor(column, order)
            leaves.append(tensor)
        else:
            values = [value for values in column for value in values]
            same = all(v is leaf[0] or (isinstance(v, (int, float, str)) and v == leaf[0]) for v in values)
            leaves.append(leaf[0] if same else [values[index] for index in order])
    return refill(first.structure, leaves), sizes


def _tensor(column: list[Stacked], order: Array) -> tuple[Tensor, Tensor]:
    shapes, tensor = np.concatenate([leaf.shapes for leaf in column])[order], column[0].tensor
    if len(column) > 1:
        shape = np.max([leaf.tensor.shape for leaf in column], axis=0).tolist()
        tensor = torch.cat([pad_to(leaf.tensor, [len(leaf.tensor), *shape[1:]]) for leaf in column])
        if (order != np.arange(len(order))).any():
            tensor = tensor[order.tolist()]
    singles = [
        axis for axis in range(shapes.shape[1]) if tensor.shape[axis + 1] == 1 and shapes[:, axis].all()
    ]
    axis = next((leaf.axis for leaf in column if leaf.axis in singles), None)
    if axis is None and not singles:
        return tensor, torch.from_numpy(shapes)
    axis = singles[0] if axis is None else axis
    return tensor.squeeze(axis + 1).movedim(0, axis), torch.from_numpy(np.delete(shapes, axis, axis=1))


def _samples(leaf: Any) -> list[Any]:
    return list(map(crop, leaf.tensor.unbind(), leaf.shapes.tolist())) if isinstance(leaf, Stacked) else leaf


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _kind(leaf: Any) -> Any:
    return (leaf.tensor.ndim, leaf.tensor.dtype) if isinstance(leaf, Stacked) else None


def _unlike(a: Part, b: Part, how: str) -> BatchError:
    return BatchError(
        f"The outputs for batch items {a.rows[0]} and {b.rows[0]} {how}, so they make no batch.\n"
        "Ask for a list with one output for each sample:\n"
        "  exact(model).per_sample(batch, sizes)"
    )
