"""Padding under a loader that a toolkit builds, to which no `collate_fn` can be given.

Such a loader calls `np.stack` on each field. NumPy lets a subclass of `ndarray` answer that call, so `Padded` returns
arrays that remember their sample, and that run our collator when they are stacked:

    >>> dataset = Padded([np.ones(1, np.float32), np.ones(2, np.float32)])
    >>> np.stack([dataset[0], dataset[1]]).tolist()
    [[1.0, 0.0], [1.0, 1.0]]
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from anybatch._collate import Batch, CollateContext, Layout, Pad, Stack, collator_options
from anybatch._core import (
    WILDCARD,
    Array,
    Path,
    Tree,
    format_path,
    leaves,
    map_leaves,
    parse_path,
    path_matches,
    replace_field,
)
from anybatch._loader import Collate, Fetched, collate_under_stock_loader, guard_stock_loader, probe_dataset
from anybatch._sizes import DatasetCopy, MapDataset
from anybatch._transport import add_note
from anybatch.paddle._loader._stack import stack

_EmptyShapes = dict[Path, tuple[int, ...]]
"""The shapes of `Pad(empty=...)`, for the fields that may be None or absent."""


class Padded(paddle.io.Dataset):  # type: ignore[misc]
    """A dataset whose arrays pad themselves when a batch of them is stacked.

    PaddleSeg's `train` and PaddleDetection's readers build their own loaders, which call `np.stack`.
    Given this dataset, each batch is padded to its own largest sample. Other attributes are the dataset's.
    An array that a batch transform replaces is stacked as usual.

    An error in reading or stacking a sample is raised by the loop over that loader, which would otherwise hang.
    The sampler's errors are not. Nor is one in a worker's very first read, if a dataset such as `Subset` wraps
    this one: Paddle prints it and raises SystemError.

    Args:
        dataset: Anything with `len` and indexing.
        layouts: `Pad` or `Stack` for some fields, by path, as in `Collate`. Stacking gives one array for each
            field, so `Pad` can have no mask. With `Pad(empty=...)`, a field may be None or absent.
        fill: The fill for every field whose layout gives none.

    Examples:
        >>> import numpy as np, paddle, anybatch as ab
        >>> samples = [{"label": np.zeros((size, size), "uint8")} for size in (1, 2)]
        >>> dataset = ab.paddle.Padded(samples, {"label": ab.Pad(fill=255)})
        >>> next(iter(paddle.io.DataLoader(dataset, batch_size=2)))["label"][0].tolist()
        [[0, 255], [255, 255]]
    """

    _dataset: MapDataset
    _collate: Collate
    _empty_shapes: _EmptyShapes

    def __init__(
        self,
        dataset: MapDataset,
        layouts: Mapping[Any, Layout] | None = None,
        *,
        fill: float | Sequence[float] | str | None = None,
    ) -> None:
        collate = Collate(layouts, fill=fill, framework="numpy", _loader="padded")
        empty_shapes = {}
        for path, layout in (layouts or {}).items():
            if not isinstance(layout, (Pad, Stack)) or layout._siblings:
                raise ValueError(
                    f"Stacking gives one array a field, so {format_path(parse_path(path))!r} cannot be {layout!r}. "
                    "Use Pad without a mask, or build the loader:\n  anybatch.paddle.DataLoader(dataset, layouts=...)"
                )
            if isinstance(layout, Pad) and layout.empty is not None:
                empty_shapes[parse_path(path)] = layout.empty
        # Raises now for a mistyped path or a missing fill.
        with DatasetCopy(dataset) as copy:
            collate = probe_dataset(copy, collate, mixed=True)
        # Not by assignment, which goes to the user's dataset.
        self.__dict__.update(_dataset=dataset, _collate=collate, _empty_shapes=empty_shapes)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Tree:
        handle_error = guard_stock_loader(self, stack)
        try:
            return _with_paddable_arrays(self._dataset[index], index, self._collate, self._empty_shapes)
        except BaseException as error:
            add_note(error, f"Raised while reading dataset index {index}.")
            return handle_error(error)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dataset, name, value)


def _with_paddable_arrays(sample: Tree, index: int, collate: Collate, empty_shapes: _EmptyShapes) -> Tree:
    def make_paddable(path: Path, value: object) -> object:
        if value is None:
            value = _empty_array(path, empty_shapes)
        if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
            return value
        paddable = value.view(_PaddableArray)
        paddable.origin = _ArrayOrigin(collate, path, index, sample)
        return paddable

    # An absent field is added as None, so that the loader finds the same keys in every sample.
    complete = sample
    for pattern in empty_shapes:
        if WILDCARD not in pattern and not any(path_matches(pattern, path) for path, _ in leaves(sample)):
            complete = replace_field(complete, pattern, None)
    return map_leaves(make_paddable, complete)


def _empty_array(path: Path, empty_shapes: _EmptyShapes) -> Array | None:
    for pattern, shape in empty_shapes.items():
        if path_matches(pattern, path):
            # The collator reads the sample itself, so the dtype of this array never reaches a batch.
            return np.zeros(shape, np.float32)
    return None


class _ArrayOrigin(NamedTuple):
    """Where an array came from. Its sample's other fields decide its default fill, and whether it is malformed."""

    collate: Collate
    path: Path
    dataset_index: int
    sample: Tree


@dataclass(frozen=True, repr=False, eq=False)
class _OneFieldCollate(Collate):
    """Gives the array of one field, in place of the whole batch."""

    _path: Path = field(default=(), kw_only=True)

    def _read(self, samples: list[Tree], context: CollateContext) -> Batch | None:
        batch = super()._read(samples, context)
        if batch is not None:
            batch.only = self._path
        return batch


class _PaddableArray(np.ndarray[Any, Any]):
    """An array as the dataset gave it. Whatever is computed from it is stacked as usual."""

    origin: _ArrayOrigin | None = None

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.stack and len(args) == 1 and kwargs in ({}, {"axis": 0}):
            origins = _origins_of_one_field(args[0])
            if origins:
                return _pad(origins)
        return super().__array_function__(function, types, args, kwargs)


def _origins_of_one_field(arrays: Iterable[object]) -> list[_ArrayOrigin] | None:
    """None unless all the arrays are as the dataset gave them, and belong to the same field."""
    origins: list[_ArrayOrigin] = []
    for array in arrays:
        origin = getattr(array, "origin", None)
        if origin is None or (origins and origin.path != origins[0].path):
            return None
        origins.append(origin)
    return origins


def _pad(origins: list[_ArrayOrigin]) -> Tree:
    collate = _OneFieldCollate(**collator_options(origins[0].collate), _path=origins[0].path)
    fetched = Fetched([origin.sample for origin in origins], [origin.dataset_index for origin in origins])
    return collate_under_stock_loader(collate, fetched)
