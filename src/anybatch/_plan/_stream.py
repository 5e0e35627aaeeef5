"""Batching samples as they arrive, when their sizes cannot be known beforehand.

Samples are read until the buffer is full, and the buffer is planned as if it were a dataset. Its best batches are
yielded, until half of it is free. The other samples stay, since later ones may suit them better. With a buffer of
four and batches of two:

    buffer  5 90 6 40     yield [5, 6], which has the least padding
    buffer  90 40 88 41   the stream has ended, so yield [90, 88] and [40, 41]
"""

from __future__ import annotations

import warnings
from collections import deque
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

SampleSize = Any
"""What a user's `key` returns: a length, a shape, or a mapping from field to either."""

_Buffered = tuple[int, T, SampleSize]
"""A position in the stream, its sample, and that sample's size."""

_LONGEST_WAIT = 2
"""A sample's batch is yielded once this many buffers of later samples have been read."""


def bucket(
    stream: Iterable[T],
    *,
    key: Callable[[T], SampleSize] = len,  # type: ignore[assignment]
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

    Whenever the buffer is full, its best batches are yielded. The other samples wait for better matches, but never
    while more than three buffers of later samples are read. What is left comes at the end.

    Args:
        stream: The samples.
        key: Gives a sample's size: a length, a shape, or a dict of either by field.
        batch_size: The most samples in a batch, or with `pack` the number of rows.
        budget: The most that a batch may cost, which by default is its number of padded elements.
        buffer_size: The most samples that are held at once.
        cost: `cost(count, padded_size)`, to use in place of the number of elements.
        multiple_of: What the collator will round each axis up to.
        pack: The capacity of a row, to pack sequences end to end.
        oversize: What to do with a sample that is too large alone: "raise", "alone", "skip" or "truncate".
        shuffle: Whether batches come in random order. Otherwise, that with the oldest sample comes first.
        mixing: The number of random pools that a buffer is planned in, by default 1. With 0, only samples of
            equal shape share a batch.
        seed: The seed of the shuffle.

    Returns:
        An iterator of lists of samples. Its `oversized` counts the samples that were too large.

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
    """The iterator of batches that `bucket` returns.

    Attributes:
        oversized: How many samples so far were over the budget, or longer than a row.
    """

    def __init__(
        self, stream: Iterable[T], key: Callable[[T], SampleSize], options: PlanOptions, buffer_size: int
    ) -> None:
        self.oversized = 0
        self._batches = self._generate(iter(stream), key, options, buffer_size)

    def __next__(self) -> list[T]:
        return next(self._batches)

    def _generate(
        self, stream: Iterator[T], key: Callable[[T], SampleSize], options: PlanOptions, buffer_size: int
    ) -> Iterator[list[T]]:
        rng = np.random.default_rng(options.seed if options.shuffle else 0)
        if options.mixing is None and options.pack is None:
            # The order of arrival already mixes a stream, so the buffer is one pool unless more are asked for.
            options = replace(options, mixing=1)
        buffer: list[_Buffered[T]] = []
        samples_read = 0
        ended = False
        while not ended:
            left_over = len(buffer)
            # Not a for loop, whose variable would keep the last sample alive after its batch has been yielded.
            arriving = enumerate(islice(stream, buffer_size - left_over), samples_read)
            buffer += ((position, sample, key(sample)) for position, sample in arriving)
            samples_read += len(buffer) - left_over
            ended = len(buffer) < buffer_size
            if not buffer:
                return

            positions = np.array([position for position, _, _ in buffer])
            sizes = stack_sizes([size for _, _, size in buffer])
            planner = Planner(sizes, options, name=partial(_name_stream_positions, positions))
            self._count_oversized(positions[left_over:][planner.too_large[left_over:]], options)
            usable = planner.usable()
            batches = planner.batches_of(rng.permutation(usable) if options.shuffle else usable, rng)
            if not len(batches):
                buffer = []
                continue

            oldest = np.minimum.reduceat(positions[batches.samples], batches.starts)
            if ended:
                ready = np.arange(len(batches))
            else:
                overdue = oldest <= samples_read - _LONGEST_WAIT * buffer_size
                ready = _best_batches(planner, batches, overdue)
            if options.shuffle:
                ready = rng.permutation(ready)
            else:
                ready = ready[np.argsort(oldest[ready])]

            outgoing = deque(_samples_at(buffer, batches[batch]) for batch in ready.tolist())
            staying = np.setdiff1d(usable, batches.take(ready).samples)
            buffer = [buffer[index] for index in staying.tolist()]
            while outgoing:
                yield outgoing.popleft()

    def _count_oversized(self, positions: Array, options: PlanOptions) -> None:
        if len(positions) and not self.oversized and options.oversize != "alone":
            warnings.warn(
                f"The sample at stream position {positions[0]} is too large, and oversize="
                f"{options.oversize!r} loses data. The iterator's `oversized` counts such samples.",
                BatchWarning,
                stacklevel=4,
            )
        self.oversized += len(positions)


def stack_sizes(sizes: Sequence[SampleSize]) -> Sizes:
    """One size a sample, as the table or tables that the planner takes."""
    first = sizes[0]
    if not isinstance(first, Mapping):
        return sizes
    for size in sizes:
        if not isinstance(size, Mapping) or size.keys() != first.keys():
            raise BatchError(f"Every sample's size needs the same fields, but got {first} and {size}.")
    tables = {}
    for name in first:
        tables[name] = [size[name] for size in sizes]
    return tables


def _samples_at(buffer: list[_Buffered[T]], indices: Array) -> list[T]:
    return [buffer[index][1] for index in indices.tolist()]


def _name_stream_positions(positions: Array, rows: Sequence[int]) -> str:
    noun = "positions" if len(rows) > 1 else "position"
    return f"stream {noun} {first_few(positions[list(rows)].tolist())}"


def _best_batches(planner: Planner, batches: IndexBatches, overdue: Array) -> Array:
    """The batches that leave a full buffer: the overdue ones, then the fullest until half of it is free."""
    fullness = batches.sums(planner.limits.cost(1, planner.real))
    if planner.capacity is None:
        shapes = batches.padded_shapes(planner.padded)
        capacity = np.maximum(planner.limits.capacity(shapes), 1)
        cost_if_full = planner.limits.cost(capacity, shapes)
        fullness = np.divide(fullness, cost_if_full, out=np.ones_like(fullness), where=cost_if_full > 0)
        # Any full batch goes before a short one, which can still grow.
        fullness += batches.counts >= capacity
    order = np.lexsort((-fullness, ~overdue))
    frees_half = np.searchsorted(batches.counts[order].cumsum(), len(batches.samples) / 2) + 1
    return order[: max(int(frees_half), int(overdue.sum()))]
