"""What `loader.sampler` is when batches are planned. Lightning and training scripts call its `set_epoch`."""

from collections.abc import Callable, Iterator
from itertools import repeat

from torch.utils.data import DistributedSampler, Sampler

from anybatch._loader import BatchSampler, Progress


class PlannedIndices(DistributedSampler[int]):
    """This rank's indices, in the order of the plan.

    Its type tells Lightning that the loader is sharded already.
    """

    def __init__(self, batches: BatchSampler) -> None:
        self._batches = batches

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._batches.rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._batches.world_size

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self._batches.epoch

    def set_epoch(self, epoch: int) -> None:
        self._batches._schedule.name_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        self._batches._schedule.choose_order()
        return iter(self._batches._plan().share(self.rank))

    def __len__(self) -> int:
        return len(self._batches._plan().share(self.rank))


class CurrentBatches:
    """The batch sampler that our own iterator reads: whatever the loader has put here for this pass."""

    def __init__(self) -> None:
        self.draw: Callable[[], Iterator[list[int]]] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        assert self.draw is not None
        return self.draw()


class NoIndices(Sampler[None]):
    """The endless sampler that PyTorch gives an iterable dataset, for samples grouped after loading."""

    def __init__(self, progress: Progress) -> None:
        self.set_epoch = progress.set_epoch

    def __iter__(self) -> Iterator[None]:
        return repeat(None)
