"""Evaluating several images at once, inside a toolkit's own loop at batch size 1.

Padding changes a model's predictions, and the toolkits' loops score one image at a time. So the loop stays
as it is, and we read ahead of it. When it comes to an image, the model runs on that one and on the next few
of the very same shape, and their results wait for their turn:

    images   a1  b1  a2  a3  b2      (a and b are shapes)
    model    [a1 a2 a3]  [b1 b2]

Nothing is left out, and the loop's own code restores each prediction to its image's coordinates. A group that stays
small may take in images of other shapes: see `_similar_shapes`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeAlias

import paddle

from anybatch._core import Tree

_BATCHES_AHEAD = 4

ChooseCompanions: TypeAlias = Callable[[list[Tree], list[Tree], int], list[int]]
"""Given a group's samples, other samples and the room that is left, the positions of the others that are to join."""


@dataclass
class EvalGroup:
    """Samples that run together, each as the loader's batch of one."""

    samples: list[Tree] = field(default_factory=list)
    has_one_shape: bool = True
    results: list[Tree] | None = None
    """Set when the first of them is evaluated."""


@dataclass
class QueuedSample:
    """A sample that has been read ahead. Its group is empty until it has been put into one."""

    sample: Tree
    shape: Hashable
    group: EvalGroup = field(default_factory=EvalGroup)
    position: int = 0


class ReadAhead:
    """Yields the samples in their order, each with its group. One whose shape is None is alone in its group."""

    def __init__(
        self,
        samples: Iterator[Tree],
        shape_of: Callable[[Tree], Hashable],
        batch_size: int,
        choose_companions: ChooseCompanions,
    ) -> None:
        self._samples = samples
        self._shape_of = shape_of
        self._batch_size = batch_size
        self._choose_companions = choose_companions
        self._queue: deque[QueuedSample] = deque()

    def __iter__(self) -> Iterator[QueuedSample]:
        while self._read_up_to(0):
            if not self._queue[0].group.samples:
                self._group_first()
            yield self._queue.popleft()

    def _read_up_to(self, position: int) -> bool:
        """Read another sample if the queue ends just before this position. False if none is left."""
        if position == len(self._queue):
            for sample in islice(self._samples, 1):
                self._queue.append(QueuedSample(sample, self._shape_of(sample)))
        return position < len(self._queue)

    def _group_first(self) -> None:
        first = self._queue[0]
        group = first.group
        members = [first]
        if first.shape is not None:
            members += self._with_equal_shape(first)
            if 2 * len(members) <= self._batch_size:
                companions = self._with_other_shapes(members)
                members += companions
                group.has_one_shape = not companions
        for position, member in enumerate(members):
            member.group = group
            member.position = position
            group.samples.append(member.sample)

    def _with_equal_shape(self, first: QueuedSample) -> list[QueuedSample]:
        found: list[QueuedSample] = []
        for position in range(1, _BATCHES_AHEAD * self._batch_size):
            if len(found) + 1 == self._batch_size or not self._read_up_to(position):
                break
            other = self._queue[position]
            if other.shape == first.shape and not other.group.samples:
                found.append(other)
        return found

    def _with_other_shapes(self, members: list[QueuedSample]) -> list[QueuedSample]:
        others = []
        for other in self._queue:
            if other.shape not in (None, members[0].shape) and not other.group.samples:
                others.append(other)
        room = self._batch_size - len(members)
        chosen = self._choose_companions(
            [m.sample for m in members], [other.sample for other in others], room
        )
        return [others[position] for position in chosen]


def rounding_tolerance() -> float:
    """How far, as a share of their range, a batch's results may be from those of one image through rounding alone.

    An accelerator may compute in TF32 or half precision.
    """
    return 1e-4 if paddle.get_device() == "cpu" else 1e-2


def sort_by_stored_size(indices: Iterable[int], size_of: Callable[[int], Sequence[float]]) -> list[int]:
    """Images in an order that brings equal shapes together, whether or not a resize keeps their aspect ratio."""

    def key(index: int) -> tuple[float, float]:
        try:
            height, width = size_of(index)
            return height / width, height
        except Exception:
            # The order only decides the speed. If the image is broken, reading it will say so.
            return 0, 0

    return sorted(indices, key=key)
