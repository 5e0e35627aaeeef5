"""Datasets that are iterated: how many batches they make, and looking at their head without losing it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any


def is_stream(dataset: object) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return not indexed or any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)


def has_length(stream: object) -> bool:
    """Whether a stream's class says that it knows its length. Paddle's base class has one that only raises."""
    method = getattr(type(stream), "__len__", None)
    return method is not None and not getattr(method, "__module__", "").startswith("paddle.io")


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
    return full + 1 if rest and not drop_last else full


_peeked: weakref.WeakSet[Stream] = weakref.WeakSet()


class Stream:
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
        self._begun: Iterator[Any] | None = None
        self._settings_when_begun: dict[str, int] = {}

    def peek(self, count: int) -> list[Any]:
        """The first samples of the next pass, which will yield these very samples and go on from there."""
        samples = self.open()
        head = list(islice(samples, count))
        self._begun = self._go_on(head, samples) if len(head) == count else iter(head)
        self._settings_when_begun = self._settings()
        _peeked.add(self)
        return head

    def open(self) -> Iterator[Any]:
        """The samples of one pass."""
        begun, self._begun = self._begun, None
        if begun is not None and self._settings() == self._settings_when_begun:
            return begun
        return self._start()

    def _start(self) -> Iterator[Any]:
        for other in list(_peeked):
            if other._source is self._source:
                other._begun = None
        samples: Iterable[Any] = self._source if hasattr(self._source, "__iter__") else self._source()
        return iter(samples)

    def _go_on(self, head: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
        yield from head
        following = list(islice(rest, 1))
        if following:
            yield from following
            yield from rest
        else:
            # The program may have read the source to its end in the meantime, to count it.
            yield from islice(self._start(), len(head), None)

    def _settings(self) -> dict[str, int]:
        """The numbers in which a source's `set_epoch` may have noted an epoch."""
        if not hasattr(self._source, "set_epoch"):
            return {}
        attributes = {**getattr(self._source, "__dict__", {}), "epoch": getattr(self._source, "epoch", None)}
        return {name: value for name, value in attributes.items() if isinstance(value, int)}
