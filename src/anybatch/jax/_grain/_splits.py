"""Keeping a Grain dataset's split in every epoch.

A `MapDataset` gives later epochs at the indices past its length, which is how `random_map` draws anew. But
`shuffle` has a new order there too, so a slice of it holds other samples:

    shuffled = source.shuffle(seed=0)
    train, validation = shuffled[:80], shuffled[80:]     # train[80:160] overlaps validation

So the pipeline is copied, with each shuffle below a slice held to its first order. A step that is not known here
repeats its whole first epoch, so below a slice of `shuffle().repeat()`, `random_map` keeps its first draws.
This uses private parts of Grain 0.2.19: test_a_split_of_a_shuffled_source_holds_in_every_epoch.
"""

from __future__ import annotations

import copy
import sys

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


def with_fixed_splits(dataset: grain.MapDataset, *, below_slice: bool = False) -> grain.MapDataset:
    """A dataset like `dataset`, whose slices hold the samples of their first epoch in every later one."""
    kind = type(dataset).__name__
    old_parents = tuple(getattr(dataset, "_parents", ()))
    parents_are_sliced = below_slice or kind in _SUBSETS
    parents = tuple(with_fixed_splits(parent, below_slice=parents_are_sliced) for parent in old_parents)
    is_unchanged = all(new is old for new, old in zip(parents, old_parents))

    if below_slice:
        if kind == "ShuffleMapDataset":
            return _FirstOrder(parents[0], dataset)
        # Grain gives an endless dataset the length `sys.maxsize`.
        if kind == "MixedMapDataset" and sys.maxsize not in map(len, old_parents):
            return _FirstMix(parents, dataset)
        repeats_alike = kind == "RepeatMapDataset" and is_unchanged and len(dataset) < sys.maxsize
        if kind not in _SAME_IN_EACH_EPOCH and not repeats_alike:
            return _RepeatFirstEpoch(dataset)
    if is_unchanged:
        return dataset
    rebuilt = copy.copy(dataset)
    rebuilt._parents = parents
    return rebuilt


class _RepeatFirstEpoch(grain.MapDataset):  # type: ignore[misc]
    """Repeats the first epoch of a step whose later ones may hold other samples."""

    def __len__(self) -> int:
        return len(self.parents[0])

    def __getitem__(self, index: int | slice) -> object:
        if isinstance(index, slice):
            return self.slice(index)
        return self.parents[0][self._parents_index(index)]

    def _parents_index(self, index: int) -> int:
        return index % len(self)


class _FirstOrder(_RepeatFirstEpoch):
    """Stands in for a shuffle: each epoch of its parent, always in the order of the first."""

    def __init__(self, parent: grain.MapDataset, shuffle: grain.MapDataset) -> None:
        super().__init__(parent)
        self._shuffle = shuffle

    def _parents_index(self, index: int) -> int:
        epoch, position = divmod(index, len(self))
        return int(self._shuffle._shuffled_index(position)) + epoch * len(self)


class _FirstMix(grain.MapDataset):  # type: ignore[misc]
    """Stands in for a mix: each epoch of its parents, always at the places that the first one took."""

    def __init__(self, parents: tuple[grain.MapDataset, ...], mix: grain.MapDataset) -> None:
        super().__init__(parents)
        self._mix = mix

    def __len__(self) -> int:
        return len(self._mix)

    def __getitem__(self, index: int | slice) -> object:
        if isinstance(index, slice):
            return self.slice(index)
        epoch, position = divmod(index, len(self))
        parent_index, index_in_parent = self._mix._selection_map[position]
        parent = self.parents[parent_index]
        if index_in_parent >= len(parent):
            return self._mix[position]
        return parent[index_in_parent + epoch * len(parent)]
