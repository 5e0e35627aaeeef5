"""Keeping a Grain dataset's split in every epoch.

A `MapDataset` gives later epochs at the indices past its length, which is how `random_map` draws anew. But
`shuffle` has a new order there too, so a slice of it holds other samples:

    shuffled = source.shuffle(seed=0)
    train, validation = shuffled[:80], shuffled[80:]     # train[80:160] overlaps validation

So the pipeline is copied, with each shuffle below a slice held to its first order. This uses private parts
of Grain 0.2.19: test_a_split_of_a_shuffled_source_holds_in_every_epoch.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

import grain

_SUBSETS = frozenset({"SliceMapDataset", "ReindexMapDataset"})
# These take element i of each epoch from the same place in their parents.
_SAME_IN_EACH_EPOCH = _SUBSETS | {
    "ConcatenateMapDataset",
    "FilterMapDataset",
    "MapMapDataset",
    "MapWithIndexMapDataset",
    "RandomMapMapDataset",
    "RangeMapDataset",
    "SourceMapDataset",
    "WithOptionsMapDataset",
    "ZipMapDataset",
    "_WithSeedMapDataset",
}


def with_fixed_splits(dataset: Any, *, sliced: bool = False) -> Any:
    """A dataset like `dataset`, whose slices hold the samples of their first epoch in every later one."""
    kind = type(dataset).__name__
    before = tuple(getattr(dataset, "_parents", ()))
    parents = tuple(with_fixed_splits(parent, sliced=sliced or kind in _SUBSETS) for parent in before)
    unchanged = all(new is old for new, old in zip(parents, before))
    if sliced and kind == "ShuffleMapDataset":
        return _FirstOrder(parents[0], dataset)
    if sliced and kind == "MixedMapDataset" and sys.maxsize not in map(len, before):
        return _FirstMix(parents, dataset)
    repeats_alike = kind == "RepeatMapDataset" and unchanged and len(dataset) < sys.maxsize
    if sliced and kind not in _SAME_IN_EACH_EPOCH and not repeats_alike:
        return _FirstEpoch(dataset)
    if unchanged:
        return dataset
    rebuilt = copy.copy(dataset)
    rebuilt._parents = parents
    return rebuilt


class _FirstEpoch(grain.MapDataset):  # type: ignore[misc]
    """Repeats the first epoch of a step whose later ones may hold other samples."""

    def __len__(self) -> int:
        return len(self.parents[0])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        return self.parents[0][self._parents_index(index)]

    def _parents_index(self, index: int) -> int:
        return index % len(self)


class _FirstOrder(_FirstEpoch):
    """Stands in for a shuffle: each epoch of its parent, always in the order of the first."""

    def __init__(self, parent: Any, shuffle: Any) -> None:
        super().__init__(parent)
        self._shuffle = shuffle

    def _parents_index(self, index: int) -> int:
        epoch, position = divmod(index, len(self))
        return int(self._shuffle._shuffled_index(position)) + epoch * len(self)


class _FirstMix(grain.MapDataset):  # type: ignore[misc]
    """Stands in for a mix: each epoch of its parents, always at the places that the first one took."""

    def __init__(self, parents: tuple[Any, ...], mix: Any) -> None:
        super().__init__(parents)
        self._mix = mix

    def __len__(self) -> int:
        return len(self._mix)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        epoch, position = divmod(index, len(self))
        which, place = self._mix._selection_map[position]
        parent = self.parents[which]
        if place >= len(parent):
            return self._mix[position]
        return parent[place + epoch * len(parent)]
