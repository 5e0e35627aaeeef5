"""Batching samples as they arrive, when their sizes cannot be known beforehand."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from anybatch._core import Array, BatchError, BatchWarning, first_few
from anybatch._plan._batches import IndexBatches
from anybatch._plan._limits import CostFunction
from anybatch._plan._options import Oversize, PlanOptions, check_integer
from anybatch._plan._planner import Planner
from anybatch._plan._table import Multiples, Sizes

T = TypeVar("T")

_PATIENCE = 2
"""A sample's batch is sent once this many buffers of later samples have been read."""


def bucket(
    stream: Iterable[T],
    *,
    key: Callable[[T], Any] = len,  # type: ignore[assignment]
    batch_size: int | None = None,
    budget: float | None = None,
    buffer_size: int = 1024,
    cost: CostFunction | None = None,
    multiple_of: Multiples = 1,
    pack: Multiples | None = None,
    oversize: Oversize = "raise",
    shuffle: bool = True,
    mixing: int | None = None,
    seed: int = 0,
) -> StreamBuckets[T]:
    """Group the samples of any iterable into lists of similar size, holding at most `buffer_size`.

    `key(sample)` gives a length, a shape, or a dict of either by field. Whenever the buffer is full its
    best batches leave, and the rest wait for better mates, but never while more than three buffers of
    later samples are read. Leftovers come at the end. The other options are those of `BatchSampler`.

    Examples:
        >>> import anybatch as ab
        >>> list(ab.bucket(["a", "long word", "b", "long text"], batch_size=2, shuffle=False))
        [['a', 'b'], ['long word', 'long text']]
    """
    options = PlanOptions(
        batch_size=batch_size,
        budget=budget,
        cost=cost,
        multiple_of=multiple_of,
        pack=pack,
        oversize=oversize,
        shuffle=shuffle,
        mixing=mixing,
        seed=seed,
    )
    if not callable(key):
        raise TypeError(f"key must be a function from a sample to its size, such as len; got {key!r}.")
    if check_integer("buffer_size", buffer_size, 1) < (options.batch_size or 1):
        raise ValueError(f"buffer_size={buffer_size} cannot hold a batch of {batch_size}. Raise it.")
    return StreamBuckets(stream, key, options, buffer_size)


class StreamBuckets(Iterator[list[T]]):
    """The batches of `bucket`. `oversized` counts the samples so far that were over the limit."""

    def __init__(
        self, stream: Iterable[T], key: Callable[[T], Any], options: PlanOptions, buffer_size: int
    ) -> None:
        self.oversized = 0
        self._batches = self._run(iter(stream), key, options, buffer_size)

    def __next__(self) -> list[T]:
        return next(self._batches)

    def _run(
        self, stream: Iterator[T], key: Callable[[T], Any], options: PlanOptions, room: int
    ) -> Iterator[list[T]]:
        rng = np.random.default_rng(options.seed if options.shuffle else 0)
        # Arrival already mixes a stream, so the buffer is one pool unless more are asked for.
        options = replace(options, mixing=1) if options.mixing is None and options.pack is None else options
        held: list[tuple[int, T, Any]] = []
        read, ended = 0, False
        while not ended:
            waiting = len(held)
            held += (
                (at, sample, key(sample)) for at, sample in enumerate(islice(stream, room - waiting), read)
            )
            read, ended = read + len(held) - waiting, len(held) < room
            if not held:
                return
            arrivals = np.array([at for at, _, _ in held])
            planner = Planner(
                stack_sizes([size for _, _, size in held]), options, name=partial(_positions, arrivals)
            )
            self._count(planner, arrivals, waiting)
            usable = planner.usable()
            batches = planner.batches_of(rng.permutation(usable) if options.shuffle else usable, rng)
            if not len(batches):
                held = []
                continue
            oldest = np.minimum.reduceat(arrivals[batches.samples], batches.starts)
            going = (
                np.arange(len(batches))
                if ended
                else _ready(planner, batches, oldest <= read - _PATIENCE * room)
            )
            going = rng.permutation(going) if options.shuffle else going[np.argsort(oldest[going])]
            leaving = [[held[at][1] for at in batches[batch].tolist()] for batch in going[::-1].tolist()]
            held = [held[at] for at in np.setdiff1d(usable, batches.take(going).samples).tolist()]
            while leaving:
                yield leaving.pop()

    def _count(self, planner: Planner, arrivals: Array, seen: int) -> None:
        new = arrivals[seen:][planner.too_large[seen:]]
        if len(new) and not self.oversized and planner.options.oversize != "alone":
            warnings.warn(
                f"The sample at stream position {new[0]} is too large, and oversize="
                f"{planner.options.oversize!r} loses data. The iterator's `oversized` counts such samples.",
                BatchWarning,
                stacklevel=4,
            )
        self.oversized += len(new)


def _positions(arrivals: Array, rows: Sequence[int]) -> str:
    return f"stream position{'s' if len(rows) > 1 else ''} {first_few(arrivals[list(rows)].tolist())}"


def stack_sizes(sizes: Sequence[Any]) -> Sizes:
    """One size a sample, as the table or tables that the planner takes."""
    if not isinstance(sizes[0], Mapping):
        return sizes
    for size in sizes:
        if not isinstance(size, Mapping) or size.keys() != sizes[0].keys():
            raise BatchError(f"Every sample's size needs the same fields, but got {sizes[0]} and {size}.")
    return {name: [size[name] for size in sizes] for name in sizes[0]}


def _ready(planner: Planner, batches: IndexBatches, overdue: Array) -> Array:
    """The batches that leave a full buffer: the overdue, and the best until half of it is free."""
    real = batches.sums(planner.limits.cost(1, planner.real))
    if planner.capacity is None:
        tops = batches.tops(planner.padded)
        room = np.maximum(planner.limits.capacity(tops), 1)
        whole_batch = planner.limits.cost(room, tops)
        real = np.divide(real, whole_batch, out=np.ones_like(real), where=whole_batch > 0)
        # Any full batch goes before a short one, which can still grow.
        real += batches.counts >= room
    order = np.lexsort((-real, ~overdue))
    enough = np.searchsorted(batches.counts[order].cumsum(), len(batches.samples) / 2) + 1
    return order[: max(int(enough), int(overdue.sum()))]
