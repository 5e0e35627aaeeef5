"""The samplers of a planned loader.

Training scripts and Lightning call `loader.sampler.set_epoch`, so `loader.sampler` is one of the first two classes
here. PyTorch's iterator reads the third.
"""

from collections.abc import Callable, Iterator
from itertools import repeat

from torch.utils.data import DistributedSampler, Sampler

from anybatch._loader import BatchSampler, Progress


class PlannedIndices(DistributedSampler[int]):
    """This rank's indices, in the order of the plan.

    From its base class, Lightning concludes that the loader is sharded already.
    """

    def __init__(self, batch_sampler: BatchSampler) -> None:
        self._batch_sampler = batch_sampler

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._batch_sampler.rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._batch_sampler.world_size

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self._batch_sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        self._batch_sampler._schedule.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        self._batch_sampler._schedule.choose_order()
        return iter(self._batch_sampler._plan().share(self.rank))

    def __len__(self) -> int:
        return len(self._batch_sampler._plan().share(self.rank))


class NoIndices(Sampler[None]):
    """The endless sampler that PyTorch gives an iterable dataset, for samples grouped after loading."""

    def __init__(self, progress: Progress) -> None:
        self.set_epoch = progress.set_epoch

    def __iter__(self) -> Iterator[None]:
        return repeat(None)


class CurrentBatches:
    """The batches of the current pass. A persistent iterator keeps this one object through all epochs."""

    def __init__(self) -> None:
        self.draw: Callable[[], Iterator[list[int]]] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        assert self.draw is not None
        return self.draw()
