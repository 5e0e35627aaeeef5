"""Padding for a loader that somebody else builds, and gives no `collate_fn`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from anybatch._collate import Batch, Context, Layout, Pad, Stack, options_of
from anybatch._core import (
    WILDCARD,
    Path,
    format_path,
    leaves,
    map_leaves,
    parse_path,
    path_matches,
    replace_field,
)
from anybatch._loader import Collate, Fetched, collate_under_stock_loader, guard_stock_loader
from anybatch._sizes import DatasetCopy, probe
from anybatch._transport import add_note
from anybatch.paddle._stack import stack

Shape = tuple[int, ...]


class Padded(paddle.io.Dataset):  # type: ignore[misc]
    """A dataset whose arrays pad themselves when a batch of them is stacked.

    PaddleSeg's `train` and PaddleDetection's readers build their own loaders, which call `np.stack`.
    Given this dataset, each batch is padded to its own largest sample. Other attributes are the dataset's.
    An error in reading or stacking a sample is raised by the loop over that loader, which would otherwise hang.

    Args:
        dataset: Anything with `len` and indexing.
        layouts: `Pad` or `Stack` for some fields, by path. As in `Collate`, and so is `fill`.

    Examples:
        >>> import numpy as np, paddle, anybatch as ab
        >>> samples = [{"label": np.zeros((size, size), "uint8")} for size in (1, 2)]
        >>> dataset = ab.paddle.Padded(samples, {"label": ab.Pad(fill=255)})
        >>> next(iter(paddle.io.DataLoader(dataset, batch_size=2)))["label"][0].tolist()
        [[0, 255], [255, 255]]
    """

    _dataset: Any
    _collate: Collate
    _empty: dict[Path, Shape]

    def __init__(
        self,
        dataset: Any,
        layouts: Mapping[Any, Layout] | None = None,
        *,
        fill: float | Sequence[float] | str | None = None,
    ) -> None:
        collate = Collate(layouts, fill=fill, framework="numpy", _loader="padded")
        empty = {}
        for path, layout in (layouts or {}).items():
            if not isinstance(layout, (Pad, Stack)) or layout._siblings:
                raise ValueError(
                    f"Stacking gives one array a field, so {format_path(parse_path(path))!r} cannot be {layout!r}. "
                    "Use Pad without a mask, or build the loader:\n  anybatch.paddle.DataLoader(dataset, layouts=...)"
                )
            if isinstance(layout, Pad) and layout.empty is not None:
                empty[parse_path(path)] = layout.empty
        # Raises now for a mistyped path or a missing fill.
        with DatasetCopy(dataset) as copy:
            collate = probe(copy, collate, mixed=True)
        self.__dict__.update(_dataset=dataset, _collate=collate, _empty=empty)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        fail = guard_stock_loader(self, stack)
        try:
            return _marked(self._dataset[index], index, self._collate, self._empty)
        except BaseException as error:
            add_note(error, f"Raised while reading dataset index {index}.")
            return fail(error)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _marked(sample: Any, index: Any, collate: Collate, empty: dict[Path, Shape]) -> Any:
    """The sample with `_Paddable` arrays. `empty` gives the shapes of the fields that may be None or absent."""

    def mark(path: Path, value: Any) -> Any:
        if value is None:
            shape = next((shape for pattern, shape in empty.items() if path_matches(pattern, path)), None)
            # The collator reads the sample itself, so the dtype of this array never reaches a batch.
            value = None if shape is None else np.zeros(shape, np.float32)
        if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
            return value
        marked = value.view(_Paddable)
        marked.origin = _Origin(collate, path, index, sample)
        return marked

    complete = sample
    for pattern in empty:
        if WILDCARD not in pattern and not any(path_matches(pattern, path) for path, _ in leaves(sample)):
            complete = replace_field(complete, pattern, None)
    return map_leaves(mark, complete)


class _Origin(NamedTuple):
    """Where an array came from. Its sample's other fields decide its default fill, and whether it is faulty."""

    collate: Collate
    path: Path
    position: Any
    sample: Any


@dataclass(frozen=True, repr=False, eq=False)
class _OneField(Collate):
    """Gives the array of one field, in place of the whole batch."""

    _path: Path = field(default=(), kw_only=True)

    def _read(self, samples: list[Any], context: Context) -> Batch | None:
        batch = super()._read(samples, context)
        if batch is not None:
            batch.only = self._path
        return batch


class _Paddable(np.ndarray[Any, Any]):
    """An array as the dataset gave it. Whatever is computed from it is stacked as usual."""

    origin: _Origin | None = None

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.stack and len(args) == 1 and kwargs in ({}, {"axis": 0}):
            origins = [getattr(array, "origin", None) for array in args[0]]
            if all(origins) and len({origin.path for origin in origins if origin}) == 1:
                return _pad(origins)
        return super().__array_function__(function, types, args, kwargs)


def _pad(origins: list[Any]) -> Any:
    first = origins[0]
    fetched = Fetched([origin.sample for origin in origins], [origin.position for origin in origins])
    return collate_under_stock_loader(_OneField(**options_of(first.collate), _path=first.path), fetched)
