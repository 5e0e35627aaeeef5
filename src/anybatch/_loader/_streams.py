"""Datasets that are iterated: how many batches they make, and reading their first samples without losing them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from anybatch._core import Tree


def is_stream(dataset: object) -> bool:
    """Whether a dataset is iterated, and not indexed."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return True
    return any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)


def has_length(stream: object) -> bool:
    """Whether a stream's class says that it knows its length. Paddle's base class has one that only raises."""
    method = getattr(type(stream), "__len__", None)
    return method is not None and not getattr(method, "__module__", "").startswith("paddle.io")


def chunk_stream(samples: Iterable[Tree], batch_size: int, *, drop_last: bool) -> Iterator[list[Tree]]:
    """Lists of `batch_size` consecutive samples, and a shorter last one unless it is to be dropped."""
    remaining = iter(samples)
    shortest = batch_size if drop_last else 1
    while True:
        chunk = list(islice(remaining, batch_size))
        if len(chunk) < shortest:
            return
        yield chunk


def count_batches(stream: Any, batch_size: int, *, drop_last: bool, workers: int = 0) -> int:
    """The number of batches that a stream makes. Raises TypeError where that is not certain."""
    if not has_length(stream):
        raise TypeError("The dataset is a stream, so the number of batches is not known beforehand.")
    if workers > 1 and batch_size > 1:
        raise TypeError(
            "Each worker ends its part of a stream with a short batch of its own, so the number of batches "
            "is not known beforehand."
        )
    full, rest = divmod(len(stream), batch_size)
    if rest and not drop_last:
        return full + 1
    return full


_peeked_streams: weakref.WeakSet[PeekableStream] = weakref.WeakSet()


class PeekableStream:
    """An iterable, or a function that returns one. It may be one that can be read only once.

    A pass that `peek` has begun is therefore kept for the next `open`. It is given up on any sign that the
    source starts over, since such a source may have one position for all of its readers.
    """

    def __init__(self, source: Any) -> None:
        if isinstance(source, Iterator) or not (hasattr(source, "__iter__") or callable(source)):
            raise TypeError(
                f"The dataset must be readable more than once, and a {type(source).__name__} is not. Give one "
                "with len() and indexing, or the function that makes the stream:\n  batch(generate_samples, ...)"
            )
        self._source = source
        self._peeked_pass: Iterator[Tree] | None = None
        self._state_when_peeked: dict[str, int] = {}

    def peek(self, count: int) -> list[Tree]:
        """The first samples of the next pass, which will yield these very samples and go on from there."""
        samples = self.open()
        head = list(islice(samples, count))
        if len(head) == count:
            self._peeked_pass = self._resume_after(head, samples)
        else:
            self._peeked_pass = iter(head)
        self._state_when_peeked = self._epoch_state()
        _peeked_streams.add(self)
        return head

    def open(self) -> Iterator[Tree]:
        """The samples of one pass."""
        peeked_pass = self._peeked_pass
        self._peeked_pass = None
        if peeked_pass is not None and self._epoch_state() == self._state_when_peeked:
            return peeked_pass
        return self._start()

    def _start(self) -> Iterator[Tree]:
        for other in list(_peeked_streams):
            if other._source is self._source:
                other._peeked_pass = None
        samples: Iterable[Tree] = self._source if hasattr(self._source, "__iter__") else self._source()
        return iter(samples)

    def _resume_after(self, head: list[Tree], rest: Iterator[Tree]) -> Iterator[Tree]:
        yield from head
        following = list(islice(rest, 1))
        if following:
            yield from following
            yield from rest
        else:
            # The program may have read the source to its end in the meantime, to count it.
            yield from islice(self._start(), len(head), None)

    def _epoch_state(self) -> dict[str, int]:
        """The source's integer attributes, in one of which its `set_epoch` may store the epoch."""
        if not hasattr(self._source, "set_epoch"):
            return {}
        attributes = {**getattr(self._source, "__dict__", {}), "epoch": getattr(self._source, "epoch", None)}
        return {name: value for name, value in attributes.items() if isinstance(value, int)}
