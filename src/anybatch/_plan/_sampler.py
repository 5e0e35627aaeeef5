"""The batch sampler: a plan, seen from one rank and one position."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from anybatch._errors import BatchWarning
from anybatch._plan import _state, _trainers
from anybatch._plan._limits import Cost
from anybatch._plan._options import Options, Oversize, whole
from anybatch._plan._planner import Planner
from anybatch._plan._stats import Stats, measure
from anybatch._plan._steps import Plan
from anybatch._plan._table import Multiples, Sizes
from anybatch._static import Filler, Shapes

T = TypeVar("T")


def find_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size given, completed from `torch.distributed` if a process group is up."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
    else:
        found = 0, 1
    world_size = found[1] if world_size is None else whole("world_size", world_size, 1)
    if rank is None:
        if world_size not in (1, found[1]):
            raise ValueError(f"world_size={world_size} needs this process's rank too: rank=...")
        return found[0] if world_size > 1 else 0, world_size
    if whole("rank", rank, 0) >= world_size:
        raise ValueError(f"rank must be below world_size, which is {world_size}; got {rank}.")
    return int(rank), world_size


class BatchSampler:
    """Yields lists of dataset indices, grouped so that batches need little padding.

    The plan depends only on the sizes, the options and the epoch: call `set_epoch` for a new one.
    Every sample comes once an epoch, and `len` is the same in every epoch and on every rank.

    Args:
        sizes: Each sample's length `[N]`, its shape `[N, D]`, or a mapping from field to either.
        batch_size: The most samples in a batch; with `pack`, the rows in a batch.
        budget: The most that a batch may cost: its count times its padded size, summed over fields.
        cost: `cost(count, size)` in place of that, where `size` is padded and looks like one entry of
            `sizes`: a number, a tuple or a dict. It must not fall as either grows.
        multiple_of: What the collator rounds axes up to: one number, one an axis, or either by field.
        max_shapes: Pad to at most this many static shapes, found in `shapes`.
        pack: Pack sequences into rows of this capacity, or of one capacity a field.
        oversize: For a sample over the budget or the row: "raise", "alone" (a batch of its own),
            "skip", or with `pack` "truncate". `stats` counts them.
        shuffle: False gives the tightest plan, costliest batch first. See `restore_order`.
        mixing: The number of random pools that are planned apart. More gives more random batch mates
            and more padding; 1 is tightest, and 0 batches equal shapes only. The default is 8, or
            fewer for a small dataset.
        weights: Draw each epoch's N samples in proportion to these, with repeats.
        groups: A label for each sample. A step holds samples of one label, on all ranks.
        worst_first: Start each epoch with the batches most likely to run out of memory. No batch of a
            later epoch costs more than the first of epoch 0.
        drop_last: Leave out the few samples that do not make full batches of `batch_size` on all ranks.
        seed: Must be the same on all ranks.
        rank, world_size: By default those of `torch.distributed`, or 0 and 1.

    Examples:
        >>> import anybatch as ab
        >>> sampler = ab.BatchSampler([(480, 640), (640, 480), (470, 640), (640, 460)], batch_size=2)
        >>> sorted(sorted(batch) for batch in sampler)
        [[0, 2], [1, 3]]
        >>> round(sampler.stats().padding, 3)
        0.016
    """

    # Accelerate and Lightning take a `batch_size` or `drop_last` attribute to mean batches of one size,
    # and then drop or regroup ours. This class must have neither.

    __module__ = "anybatch"

    def __init__(
        self,
        sizes: Sizes,
        *,
        batch_size: int | None = None,
        budget: float | None = None,
        cost: Cost | None = None,
        multiple_of: Multiples = 1,
        max_shapes: int | None = None,
        pack: Multiples | None = None,
        oversize: Oversize = "raise",
        shuffle: bool = True,
        mixing: int | None = None,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        worst_first: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        options = Options(
            batch_size=batch_size,
            budget=budget,
            cost=cost,
            multiple_of=multiple_of,
            max_shapes=max_shapes,
            pack=pack,
            oversize=oversize,
            shuffle=shuffle,
            mixing=mixing,
            worst_first=worst_first,
            drop_last=drop_last,
            seed=seed,
        )
        find_ranks(rank, world_size)
        # Looked up at each use: trainers often start the process group after the loader is built.
        self._ranks = rank, world_size
        self._planner = Planner(sizes, options, weights, groups)
        self._planner.require_samples()
        self._cached: tuple[tuple[int, int], Plan] | None = None
        self._epoch = 0
        self._began_at = self._position = 0
        self._resuming = self._loaded = False
        self._named = True  # Whether the epoch was chosen since the last pass began.
        self._pass = object()

    @property
    def rank(self) -> int:
        return find_ranks(*self._ranks)[0]

    @property
    def world_size(self) -> int:
        return find_ranks(*self._ranks)[1]

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def sampler(self) -> BatchSampler:
        """This object. Lightning and Accelerate look for `set_epoch` on `batch_sampler.sampler`."""
        return self

    @property
    def shapes(self) -> Shapes | dict[Any, Shapes] | None:
        """The static shapes for `Pad(shapes=...)`, by field if `sizes` was; None without `max_shapes`."""
        static, schema = self._planner.static, self._planner.schema
        if static is None:
            return None
        rows = self._planner.static_rows(static)
        shapes = {field.name: Shapes(static[field.axes].T, rows) for field in schema.fields}
        return shapes if schema.named else shapes[None]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Naming the epoch of a loaded state keeps its position."""
        epoch, self._named = whole("epoch", epoch, 0), True
        if self.world_size > 1:
            _trainers.refuse_dispatch()
        if self._loaded and epoch < self._epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the state just loaded, which is in epoch {self._epoch}. Accelerate "
                f"counts passes from 0 until told otherwise:\n  loader.set_epoch({self._epoch})\n"
                "Fabric always does, so leave the loader out of setup_dataloaders.",
                BatchWarning,
                stacklevel=2,
            )
        if epoch != self._epoch:
            self._go_to(epoch, 0)

    def __len__(self) -> int:
        copies = self._follow(_trainers.find_dealer(self))
        return self._planner.steps(self.world_size) * copies

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because loaders call iter() more than once and use only the last result.
        dealer = _trainers.find_dealer(self)
        copies = self._follow(dealer)
        if dealer is not None and dealer.epoch is not None:
            self.set_epoch(dealer.epoch)
        if self.world_size > 1:
            _trainers.refuse_gathered_evaluation()
        plan, rank = self._plan(), self.rank
        self._go_to(self._epoch, self._position if self._resuming else 0)
        this_pass, self._resuming, self._named = self._pass, False, False
        for step in range(self._position, len(plan.slots)):
            if self._pass is this_pass:
                self._position = step + 1
            yield from [plan.indices(step, rank)] * copies
        if self._pass is this_pass:
            self._position = 0

    def stats(self) -> Stats:
        """Measure this epoch's plan over all ranks. Print the result, or read its attributes."""
        plan = self._plan()
        following = self._planner.plan(self._epoch + 1, self.world_size) if self._shuffles else plan
        return measure(self._planner, plan, following)

    def worst_batches(self) -> list[list[int]]:
        """This epoch's few batches, on any rank, that are most likely to run out of memory.

        They are the largest by cost (first), by each field's padded size and its square, by each
        axis, by real elements and by count.
        """
        batches = self._plan().batches
        return [batches[batch].tolist() for batch in self._planner.worst(batches)]

    def restore_order(self, *results: Iterable[T]) -> list[T | None]:
        """Put one result a sample, in the order this epoch yields them, back in dataset order.

        With several ranks, give each rank's results in turn. Results of fillers are dropped, and a
        sample that was left out gets None.

        Examples:
            >>> import anybatch as ab
            >>> sampler = ab.BatchSampler([5, 90, 6, 91], batch_size=2, shuffle=False)
            >>> sampler.restore_order(f"result {index}" for batch in sampler for index in batch)
            ['result 0', 'result 1', 'result 2', 'result 3']
        """
        plan = self._plan()
        ranks = plan.slots.shape[1]
        if len(results) != ranks:
            raise ValueError(
                f"restore_order takes the results of each of {ranks} ranks; got {len(results)}. "
                "Gather them, then call restore_order(*gathered)."
            )
        ordered: list[T | None] = [None] * self._planner.count
        for rank, values in enumerate(map(list, results)):
            indices = plan.share(rank)
            if len(values) != len(indices):
                raise ValueError(
                    f"Rank {rank} is given {len(indices):,} indices, but has {len(values):,} results. "
                    "Give one result an index: not one a batch, and none for a static shape's filler rows."
                )
            for index, value in zip(indices, values):
                if not isinstance(index, Filler):
                    ordered[index] = value
        return ordered

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """The position, as JSON values. It is the same on every rank.

        A loader with workers draws batches ahead of training. Give `consumed`, the number that the
        loop has received in this pass, unless the loader keeps the state itself.
        """
        position = self._position if consumed is None else self._began_at + whole("consumed", consumed, 0)
        if position > len(self):
            raise ValueError(f"consumed={consumed}, but this pass has {len(self) - self._began_at} batches.")
        return {
            "version": _state.VERSION,
            "epoch": self._epoch,
            "position": position,
            "options": self._identity(),
            "plan": self._plan().checksum if position else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. No sample is loaded to get there."""
        epoch, position = _state.read_state(state, self._identity(), len(self))
        if position and self._plan(epoch).checksum != state.get("plan"):
            raise _state.other_plan("with a version of anybatch or NumPy that plans differently.", epoch)
        self._go_to(epoch, position)
        self._loaded = True

    def __repr__(self) -> str:
        options, default = self._planner.options, Options(batch_size=1)
        given = {k: v for k, v in vars(options).items() if k == "batch_size" or v is not getattr(default, k)}
        shown = "".join(f", {name}={value!r}" for name, value in given.items() if value is not None)
        return f"BatchSampler({self._planner.count:,} samples{shown})"

    @property
    def _shuffles(self) -> bool:
        return self._planner.options.shuffle

    @cached_property
    def _fixed_identity(self) -> dict[str, Any]:
        return _state.identity(self._planner)

    def _identity(self) -> dict[str, Any]:
        return {**self._fixed_identity, "world_size": self.world_size}

    def _follow(self, dealer: _trainers.Dealer | None) -> int:
        """How often to yield each batch, so that a wrapper that shards again leaves this rank all of its own."""
        if dealer is None:
            return 1
        self._ranks = dealer.rank, dealer.world_size
        return dealer.world_size

    def _go_to(self, epoch: int, position: int) -> None:
        self._epoch, self._began_at, self._position = epoch, position, position
        self._resuming, self._named, self._loaded, self._pass = True, True, False, object()

    def _plan(self, epoch: int | None = None) -> Plan:
        epoch = self._epoch if epoch is None else epoch
        key = epoch if self._shuffles else 0, self.world_size
        if self._cached is None or self._cached[0] != key:
            self._cached = None  # Free the old plan before making the new one.
            self._cached = key, self._planner.plan(*key)
        return self._cached[1]
