"""A dataset of ready-grouped samples, for a loader that cannot know sizes before it loads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info, graph_settings

from anybatch._loader import (
    EpochCounter,
    Fetched,
    Progress,
    Regroup,
    Share,
    cannot_share_stream,
    find_prepared,
)


class Regrouped(IterableDataset[Fetched]):
    """Yields the samples of one batch at a time. Other attributes are the dataset's, as a `worker_init_fn` expects."""

    _dataset: Any
    _regroup: Regroup
    _progress: Progress
    _workers: int
    _share: torch.Tensor
    _prepared_epochs: EpochCounter

    def __init__(self, dataset: Any, regroup: Regroup, progress: Progress, workers: int) -> None:
        ranks = progress.schedule.ranks.find()
        first = Share(0, regroup.options.seed % 2**63, ranks.rank, ranks.world_size)
        vars(self).update(
            _dataset=dataset,
            _regroup=regroup,
            _progress=progress,
            _workers=workers,
            # Shared, because persistent workers keep their copy of this object from one epoch to the next.
            _share=torch.tensor(first).share_memory_(),
            _prepared_epochs=EpochCounter(),
        )

    def set_epoch(self, epoch: int) -> None:
        """Accelerate builds a loader of its own around this object, and announces each pass here."""
        progress, prepared = self._progress, find_prepared()
        if prepared is not None and progress.schedule.ranks.find().processes > 1:
            raise cannot_share_stream()
        if prepared is None or prepared.epoch is None:
            progress.schedule.name_epoch(epoch)
        else:
            self._prepared_epochs.expect_pass()
            self._prepared_epochs.choose_epoch(progress.schedule, prepared)
            self._begin(progress.schedule.begin_pass(repeatable=True).share)
        if progress.stream is not None:
            progress.tell_stream()
        elif hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(progress.schedule.epoch)

    def _begin(self, share: Share) -> None:
        self._regroup.check_ranks(share.world_size)
        self._share[:] = torch.tensor(share._replace(seed=share.seed % 2**63))

    def _steps(self, workers: int) -> int:
        world_size = self._progress.schedule.ranks.find().world_size
        return self._regroup.length(self._dataset, world_size=world_size, workers=workers)

    def __iter__(self) -> Iterator[Fetched]:
        share = Share(*self._share.tolist())
        info = get_worker_info()
        worker = (0, 1) if info is None else (info.id, info.num_workers)
        if not isinstance(self._dataset, IterableDataset):
            return self._regroup.from_dataset(self._dataset, share, worker=worker)
        if isinstance(self._dataset, IterDataPipe):
            _prepare_pipe(self._dataset, share, *worker)
        groups = self._regroup.from_stream(self._dataset, share)
        return (Fetched(group.samples, None) for group in groups)

    def __len__(self) -> int:
        prepared = find_prepared()
        if prepared is not None and prepared.measuring:
            # Accelerate's loader takes this length for its number of steps.
            return self._steps(self._workers)
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _prepare_pipe(pipe: IterDataPipe[Any], share: Share, worker: int, workers: int) -> None:
    """What the stock loader does for a DataPipe that it can see: one shuffle for all, and a shard for each."""
    graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(hash((share.seed, share.epoch))))
    graph_settings.apply_sharding(pipe, workers * share.world_size, worker * share.world_size + share.rank)
