"""The places other than lists and dicts in which a model's Python can keep something.

Each is a live view of what it holds. A trace may leave a value of its program there, as when the model fills a cache,
and a plain call would fail on that value. So each can also be rid of those.
"""

import gc
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from types import CellType, MemberDescriptorType
from typing import Any

import paddle

from anybatch.paddle._exact import _pir

CONTAINERS = (dict, list, tuple, set, deque)
ABSENT = object()

IsSpoilt = Callable[[Any], bool]
"""Whether an item is or holds a value of a program."""


class Holder(ABC):
    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @abstractmethod
    def clean(self, is_spoilt: IsSpoilt) -> None:
        """Put back what was there when this was made, wherever there is now something spoilt."""


class ClassAttributes(Holder):
    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._before = dict(vars(kind))

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self._kind).values())

    def __len__(self) -> int:
        return len(vars(self._kind))

    def clean(self, is_spoilt: IsSpoilt) -> None:
        for name, value in list(vars(self._kind).items()):
            if is_spoilt(value):
                _put_back(self._kind, name, self._before.get(name, ABSENT))


class Slots(Holder):
    def __init__(self, item: Any) -> None:
        self._item = item
        self._names = slots_of(type(item))
        self._before = list(self)

    def __iter__(self) -> Iterator[Any]:
        for name in self._names:
            try:
                yield object.__getattribute__(self._item, name)
            except AttributeError:
                yield ABSENT

    def clean(self, is_spoilt: IsSpoilt) -> None:
        for name, value, before in zip(self._names, list(self), self._before):
            if is_spoilt(value):
                _put_back(self._item, name, before)


class CachedTensors(Holder):
    """The tensors among the results of a function under `functools.lru_cache`. Other results may come and go."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        found = {id(x): x for x in _tensors_in(gc.get_referents(self._function), depth=4)}
        # A hit changes the cache's order.
        return (found[identity] for identity in sorted(found))

    def clean(self, is_spoilt: IsSpoilt) -> None:
        if any(map(is_spoilt, self)):
            self._function.cache_clear()


def slots_of(kind: type) -> list[str]:
    names = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            names += [name for name, value in vars(base).items() if isinstance(value, MemberDescriptorType)]
    return names


def items_of(container: Any) -> Iterator[Any]:
    return chain(container, container.values()) if isinstance(container, dict) else iter(container)


def in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def holds_stand_in(item: Any, known: Collection[int], depth: int = 4) -> bool:
    """Objects that were known before are looked at in their own turn."""
    if isinstance(item, _pir.Value):
        return True
    if id(item) in known or depth == 0:
        return False
    if isinstance(item, CONTAINERS):
        parts = list(items_of(item))
    else:
        parts = list(Slots(item))
        if type(item).__dictoffset__:
            parts.extend(vars(item).values())
    return any(holds_stand_in(part, known, depth - 1) for part in parts)


def _tensors_in(item: Any, depth: int) -> Iterator[Any]:
    if isinstance(item, (paddle.Tensor, _pir.Value)):
        yield item
    elif depth and isinstance(item, CONTAINERS):
        for part in list(items_of(item)):
            yield from _tensors_in(part, depth - 1)


def _put_back(owner: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
