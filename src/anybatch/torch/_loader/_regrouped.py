"""The dataset of a loader that groups samples after loading them.

PyTorch has no step between reading samples and collating them. So the loader runs with `batch_size=None` over an
iterable dataset, each item of which is the samples of one batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info, graph_settings

from anybatch._core import Tree
from anybatch._loader import (
    AccelerateEpochs,
    Fetched,
    Progress,
    Regroup,
    Share,
    cannot_share_stream,
    find_accelerate_call,
)

_INT64_LIMIT = 2**63
"""A seed is reduced below this, to fit a tensor."""


class RegroupedDataset(IterableDataset[Fetched]):
    """Yields the samples of one batch at a time. Other attributes are the dataset's, as a `worker_init_fn` expects."""

    _dataset: Any
    _regroup: Regroup
    _progress: Progress
    _workers: int
    _share: torch.Tensor
    _accelerate_epochs: AccelerateEpochs

    def __init__(self, dataset: Any, regroup: Regroup, progress: Progress, workers: int) -> None:
        ranks = progress.schedule.ranks.find()
        first_share = Share(0, regroup.options.seed % _INT64_LIMIT, ranks.rank, ranks.world_size)
        # Not by assignment, which goes to the user's dataset.
        vars(self).update(
            _dataset=dataset,
            _regroup=regroup,
            _progress=progress,
            _workers=workers,
            # Shared, because persistent workers keep their copy of this object from one epoch to the next.
            _share=torch.tensor(first_share).share_memory_(),
            _accelerate_epochs=AccelerateEpochs(),
        )

    def set_epoch(self, epoch: int) -> None:
        """Accelerate builds a loader of its own around this object, and announces each pass here."""
        progress = self._progress
        accelerate = find_accelerate_call()
        if accelerate is not None and progress.schedule.ranks.find().processes > 1:
            raise cannot_share_stream()
        if accelerate is None or accelerate.epoch is None:
            progress.schedule.set_epoch(epoch)
        else:
            self._accelerate_epochs.expect_pass()
            self._accelerate_epochs.choose_epoch(progress.schedule, accelerate)
            self._begin_pass(progress.schedule.begin_pass(resumes_by_skipping=True).share)
        if progress.stream is not None:
            progress.set_stream_epoch()
        elif hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(progress.schedule.epoch)

    def _begin_pass(self, share: Share) -> None:
        self._regroup.check_ranks(share.world_size)
        self._share[:] = torch.tensor(share._replace(seed=share.seed % _INT64_LIMIT))

    def _count_batches(self, workers: int) -> int:
        world_size = self._progress.schedule.ranks.find().world_size
        return self._regroup.length(self._dataset, world_size=world_size, workers=workers)

    def __iter__(self) -> Iterator[Fetched]:
        share = Share(*self._share.tolist())
        info = get_worker_info()
        worker = 0 if info is None else info.id
        workers = 1 if info is None else info.num_workers
        if not isinstance(self._dataset, IterableDataset):
            return self._regroup.from_dataset(self._dataset, share, worker=worker, workers=workers)
        if isinstance(self._dataset, IterDataPipe):
            _prepare_pipe(self._dataset, share, worker, workers)
        # A position in one worker's stream is no dataset index, so errors must not name it as one.
        batches = self._regroup.from_stream(self._dataset, share)
        return (Fetched(batch.samples, None) for batch in batches)

    def __len__(self) -> int:
        accelerate = find_accelerate_call()
        if accelerate is not None and accelerate.asks_for_length:
            # Accelerate's loader takes this length for its number of steps.
            return self._count_batches(self._workers)
        return len(self._dataset)

    def __getitem__(self, index: object) -> Tree:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dataset, name, value)


def _prepare_pipe(pipe: IterDataPipe[Tree], share: Share, worker: int, workers: int) -> None:
    """What PyTorch's loader does for a DataPipe that it can see: one shuffle for all, and a shard for each."""
    generator = torch.Generator().manual_seed(hash((share.seed, share.epoch)))
    graph_settings.apply_random_seed(pipe, generator)
    graph_settings.apply_sharding(pipe, workers * share.world_size, worker * share.world_size + share.rank)
