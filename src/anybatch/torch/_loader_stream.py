"""A dataset of ready-grouped samples, for a loader that cannot know sizes before it loads."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from anybatch._hosts import Fetched
from anybatch._loading._regroup import Regroup
from anybatch._plan._sampler import find_ranks
from anybatch._plan._trainers import refuse_prepared_stream


class Regrouped(IterableDataset[Any]):
    """Yields lists of samples. Other attributes are the dataset's, as a `worker_init_fn` expects."""

    _dataset: Any
    _regroup: Regroup
    _pass: torch.Tensor

    def __init__(self, dataset: Any, regroup: Regroup) -> None:
        # Shared, because persistent workers keep their copy of this object from one epoch to the next.
        epoch_and_ranks = torch.tensor([0, *regroup.ranks()]).share_memory_()
        vars(self).update(_dataset=dataset, _regroup=regroup, _pass=epoch_and_ranks)

    def set_epoch(self, epoch: int) -> None:
        """Accelerate builds a loader of its own around this object, and names each epoch here."""
        if find_ranks(None, None)[1] > 1:
            refuse_prepared_stream()
        self._begin(epoch)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def _begin(self, epoch: int) -> None:
        self._pass[:] = torch.tensor([epoch, *self._regroup.ranks()])

    def __iter__(self) -> Iterator[Any]:
        epoch, rank, world_size = self._pass.tolist()
        if isinstance(self._dataset, IterableDataset):
            return (samples for _, samples in self._regroup.from_stream(self._dataset, epoch))
        info = get_worker_info()
        worker = (0, 1) if info is None else (info.id, info.num_workers)
        batches = self._regroup.from_dataset(self._dataset, epoch, ranks=(rank, world_size), worker=worker)
        return (Fetched(samples, indices) for indices, samples in batches)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)
