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
from typing import Any

_BATCHES_AHEAD = 4

Companions = Callable[[list[Any], list[Any], int], list[int]]
"""Given a group's samples, other samples and the room that is left, the positions of the others that are to join."""


@dataclass
class Group:
    """Samples that run together, each as the loader's batch of one."""

    samples: list[Any] = field(default_factory=list)
    has_one_shape: bool = True
    results: Any = None
    """Set when the first of them is evaluated."""


@dataclass
class Member:
    """A sample that has been read ahead."""

    sample: Any
    shape: Hashable
    group: Group = field(default_factory=Group)
    position: int = 0


def read_ahead(
    samples: Iterator[Any], shape_of: Callable[[Any], Hashable], batch_size: int, companions: Companions
) -> Iterator[Member]:
    """The samples in their order, each with its group. One whose shape is None is alone in its group."""
    waiting: deque[Member] = deque()
    while True:
        if not waiting:
            waiting.extend(Member(sample, shape_of(sample)) for sample in islice(samples, 1))
        if not waiting:
            return
        first = waiting[0]
        if not first.group.samples:
            _gather(waiting, samples, shape_of, batch_size, companions)
        yield waiting.popleft()


def _gather(
    waiting: deque[Member],
    samples: Iterator[Any],
    shape_of: Callable[[Any], Hashable],
    batch_size: int,
    companions: Companions,
) -> None:
    """Give the first waiting sample its group, reading more if there is room."""
    first = waiting[0]
    members = [first]
    at = 1
    while first.shape is not None and len(members) < batch_size and at < _BATCHES_AHEAD * batch_size:
        if at == len(waiting):
            waiting.extend(Member(sample, shape_of(sample)) for sample in islice(samples, 1))
        if at == len(waiting):
            break
        if waiting[at].shape == first.shape and not waiting[at].group.samples:
            members.append(waiting[at])
        at += 1
    if first.shape is not None and 2 * len(members) <= batch_size:
        others = [
            other for other in waiting if other.shape not in (None, first.shape) and not other.group.samples
        ]
        own, theirs = ([member.sample for member in some] for some in (members, others))
        for chosen in companions(own, theirs, batch_size - len(members)):
            members.append(others[chosen])
            first.group.has_one_shape = False
    for position, member in enumerate(members):
        member.group, member.position = first.group, position
        first.group.samples.append(member.sample)


def by_stored_size(indices: Iterable[int], size_of: Callable[[int], Sequence[float]]) -> list[int]:
    """Images in an order that brings equal shapes together, whether or not a resize keeps their aspect ratio."""

    def key(index: int) -> tuple[float, float]:
        try:
            height, width = size_of(index)
            return height / width, height
        except Exception:
            # The order only decides the speed. If the image is at fault, reading it will say so.
            return 0, 0

    return sorted(indices, key=key)
