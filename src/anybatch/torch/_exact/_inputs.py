"""A call's arguments with their sizes, checked against each other."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybatch._dtypes import Array
from anybatch._errors import BatchError, some
from anybatch._paths import Path, matches, nearest, parse, spell
from anybatch.torch._exact._nested import PLAIN, inside, refill, walk
from anybatch.torch._exact._padding import crop

_USAGE = """Pass each sample's shape before padding as the last argument, for example:
  batch, sizes = Collate(with_sizes=True)(samples)
  exact(model)(batch["image"], sizes["image"])"""


class Inputs:
    """Every tensor with an axis holds a row for each sample. `shapes` has one `[B, ndim]` table for each."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if "sizes" in kwargs:
            kwargs = dict(kwargs)
            sizes = kwargs.pop("sizes")
        elif len(args) > 1:
            args, sizes = args[:-1], args[-1]
        else:
            sizes = None
        if sizes is None:
            raise BatchError(f"exact needs the sizes of the samples.\n{_USAGE}")
        self.arguments = (args, kwargs)
        found = list(walk(self.arguments))
        self.paths = [path[1:] for path, _ in found]
        self.leaves = [leaf for _, leaf in found]
        self.places = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor) and leaf.ndim]
        self._scalar_places = [
            i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor) and not leaf.ndim
        ]
        self.scalars: list[Tensor] = [self.leaves[place] for place in self._scalar_places]
        self.tensors: list[Tensor] = [self.leaves[place] for place in self.places]
        if not self.tensors:
            raise BatchError(f"exact needs a padded tensor before the sizes.\n{_USAGE}")
        tables = dict(self._tables(sizes))
        first = self.tensors[next(iter(tables), 0)]
        self.rows, self.device = len(first), first.device
        self.shapes = [self._checked(index, tables.get(index)) for index in range(len(self.tensors))]

    def kind(self) -> Any:
        """All that a recording depends on, other than the lengths of axes."""
        return _outline(self.arguments)

    def objects(self) -> list[Any]:
        return [leaf for leaf in self.leaves if not isinstance(leaf, (Tensor, *PLAIN))]

    def alone(self, row: int) -> list[Tensor]:
        """Copies of one sample's tensors, as a batch of one."""
        pairs = zip(self.tensors, self.shapes)
        return [crop(x[row : row + 1], [1, *shapes[row].tolist()]).clone() for x, shapes in pairs]

    def holding(self, tensors: Sequence[Any]) -> Any:
        """The arguments, with others in place of `self.tensors` and then, if there are more, `self.scalars`."""
        leaves = list(self.leaves)
        for place, tensor in zip([*self.places, *self._scalar_places], tensors):
            leaves[place] = tensor
        return refill(self.arguments, leaves)

    def describe(self, row: int) -> str:
        shapes = (str(tuple(shapes[row].tolist())) for shapes in self.shapes)
        return f"batch item {row}, of shape {' and '.join(shapes)}"

    def _name(self, index: int) -> str:
        path = self.paths[self.places[index]]
        if path[0] == 0 and len(self.arguments[0]) == 1:
            return repr(spell(path[1:])) if path[1:] else "the input"
        return f"argument {spell(path)!r}"

    def _tables(self, sizes: Any) -> Iterator[tuple[int, Any]]:
        args = self.arguments[0]
        if len(args) == 1 and not isinstance(sizes, Mapping):
            boxed = isinstance(sizes, (tuple, list)) and len(sizes) == 1 and _rank(sizes[0]) == 2
            sizes = sizes if boxed and isinstance(args[0], Tensor) else (sizes,)
        if not isinstance(sizes, (Mapping, tuple, list)) or isinstance(sizes, torch.Size):
            raise BatchError(
                f"The model gets {len(args) or len(self.tensors)} inputs, so say whose sizes these are. Give one "
                "entry for each, with None for one that is not padded, for example:\n"
                "  exact(model)(images, labels, (image_sizes, None))"
            )
        yield from self._descend(sizes, (), relative=len(args) == 1 and isinstance(sizes, Mapping))

    def _descend(self, sizes: Any, path: Path, relative: bool) -> Iterator[tuple[int, Any]]:
        known = [self.paths[place] for place in self.places]
        for spelling in [(0, *path), path] if relative and path else [path]:
            for index, candidate in enumerate(known):
                if matches(spelling, candidate) and sizes is not None:
                    yield index, sizes
                    return
        leads_on = any(matches(start, p[: len(start)]) for p in known for start in (path, (0, *path)))
        entries = inside(sizes) if leads_on else None
        if entries is None and sizes is not None:
            near = nearest(path, known) or ()
            near = near[1:] if near[:1] == (0,) and len(self.arguments[0]) == 1 else near
            raise BatchError(
                f"sizes has an entry for {spell(path)!r}, but no input is there. "
                + (f"Did you mean {spell(near)!r}?" if near else "The input is a single tensor.")
                + f"\nGive only the sizes of what the model gets.\n{_USAGE}"
            )
        for key, entry in (entries or {}).items():
            steps = parse(key) if isinstance(key, (str, tuple)) else (key,)
            yield from self._descend(entry, (*path, *steps) or (0,), relative)

    def _checked(self, index: int, sizes: Any) -> Array:
        tensor, name = self.tensors[index], self._name(index)
        if tensor.is_nested or tensor.layout != torch.strided:
            raise BatchError(f"exact takes padded tensors, but {name} is nested or sparse.\n{_USAGE}")
        shape = tuple(tensor.shape)
        if shape[0] != self.rows or not self.rows:
            raise BatchError(
                f"Every tensor needs a row for each sample, but {name} has shape {shape} in a batch of {self.rows}.\n"
                "Repeat a tensor that all samples share, for example:\n"
                "  shared.expand(len(batch), *shared.shape)"
            )
        if sizes is None:
            return np.tile(np.array(shape[1:], np.int64), (self.rows, 1))
        if not _rank(sizes):
            raise BatchError(f"The sizes of {name} must be a table of integers, not {sizes!r:.80}.\n{_USAGE}")
        table = _array(sizes).astype(np.int64)
        table = table[:, None] if table.ndim == 1 and len(shape) == 2 else table
        if table.shape != (self.rows, len(shape) - 1):
            raise BatchError(
                f"As {name} has shape {shape}, its sizes need shape {(self.rows, len(shape) - 1)}: the "
                f"whole shape of each sample. They have shape {_array(sizes).shape}.\n{_USAGE}"
            )
        wrong = np.flatnonzero(((table < 0) | (table > shape[1:])).any(axis=1))
        if len(wrong):
            items = some([f"\n  batch item {row}: {tuple(table[row].tolist())}" for row in wrong])
            raise BatchError(
                f"These sizes do not fit {name}, whose samples are padded to {shape[1:]}:{items}\n{_USAGE}"
            )
        return table


def _array(sizes: Any) -> Array:
    if isinstance(sizes, (list, tuple)):
        return np.array([_array(item) for item in sizes])
    return np.asarray(sizes.tolist() if isinstance(sizes, Tensor) else sizes)


def _rank(sizes: Any) -> int:
    """The number of axes of a table of integers, or 0 for anything else."""
    try:
        table = _array(sizes)
    except ValueError:
        return 0
    return table.ndim if table.dtype.kind in "iu" or not table.size else 0


def _outline(leaf: Any) -> Any:
    if (entries := inside(leaf)) is not None:
        return type(leaf), *((key, _outline(entry)) for key, entry in entries.items())
    if isinstance(leaf, Tensor):
        return leaf.ndim, leaf.dtype, leaf.device, leaf.requires_grad, type(leaf)
    return (type(leaf), repr(leaf)) if isinstance(leaf, PLAIN) else id(leaf)
