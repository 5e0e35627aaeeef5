"""Live views of the places, other than lists and dicts, in which a model's Python can keep a value.

Iterating over a view gives what the place holds at that moment, as `dict.values()` does for a dict. So `ModelState`
can compare all places in the same way.
"""

import gc
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from types import CellType, MemberDescriptorType
from typing import Any, TypeAlias

import paddle

from anybatch.paddle._exact._pir import Value

CONTAINERS = (dict, list, tuple, set, deque)
MutableContainer: TypeAlias = dict[Any, object] | list[object] | set[object] | deque[object]

ABSENT = object()
"""Stands for the value of a variable, slot or attribute that does not exist."""

MustRestore: TypeAlias = Callable[[object, object], bool]
"""Given a place's value now and its value before a trace, whether to put the old one back."""

_NESTING_SEARCHED = 4


class Holder(ABC):
    """A live view of one place."""

    @abstractmethod
    def __iter__(self) -> Iterator[object]: ...

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def restore(self, must_restore: MustRestore) -> None:  # noqa: B027
        """Put back what the place held when this view was made, wherever `must_restore` says so."""


class ClassAttributes(Holder):
    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._before = dict(vars(kind))

    def __iter__(self) -> Iterator[object]:
        return iter(vars(self._kind).values())

    def __len__(self) -> int:
        return len(vars(self._kind))

    def restore(self, must_restore: MustRestore) -> None:
        for name, value in list(vars(self._kind).items()):
            before = self._before.get(name, ABSENT)
            if must_restore(value, before):
                set_or_delete(self._kind, name, before)


class Slots(Holder):
    def __init__(self, item: object) -> None:
        self._item = item
        self._names = slot_names(type(item))
        self._before = list(self)

    def __iter__(self) -> Iterator[object]:
        for name in self._names:
            try:
                yield object.__getattribute__(self._item, name)
            except AttributeError:
                yield ABSENT

    def restore(self, must_restore: MustRestore) -> None:
        for name, value, before in zip(self._names, list(self), self._before):
            if must_restore(value, before):
                set_or_delete(self._item, name, before)


class CachedTensors(Holder):
    """The tensors among the results of a function under `functools.lru_cache`. Other results may come and go."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __iter__(self) -> Iterator[object]:
        tensors = _tensors_in(gc.get_referents(self._function), _NESTING_SEARCHED)
        by_identity = {id(tensor): tensor for tensor in tensors}
        # Sorted, because a hit changes the cache's order.
        return (by_identity[identity] for identity in sorted(by_identity))

    def restore(self, must_restore: MustRestore) -> None:
        if any(isinstance(item, Value) for item in self):
            self._function.cache_clear()


class OtherBuffers(Holder):
    """A layer's buffers, without some of them."""

    def __init__(self, buffers: dict[str, paddle.Tensor], left_out: Collection[str]) -> None:
        self._buffers = buffers
        self._left_out = left_out

    def __iter__(self) -> Iterator[object]:
        return (tensor for name, tensor in self._buffers.items() if name not in self._left_out)


class CurrentValues(Holder):
    """What a function returns, for places such as a `ContextVar` whose values depend on the thread."""

    def __init__(self, read: Callable[[], Iterable[object]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[object]:
        return iter(self._read())


def slot_names(kind: type) -> list[str]:
    names = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            names += [name for name, value in vars(base).items() if isinstance(value, MemberDescriptorType)]
    return names


def items_of(container: Iterable[object]) -> Iterator[object]:
    """The items of a container. For a dict, its keys and then its values."""
    if isinstance(container, dict):
        return chain(container, container.values())
    return iter(container)


def cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def set_or_delete(owner: object, name: str, value: object) -> None:
    if value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def holds_program_value(item: object, skipped: Collection[int], depth: int = _NESTING_SEARCHED) -> bool:
    """Whether an item is or contains a value of a PIR program. It does not enter the objects with `skipped` ids."""
    if isinstance(item, Value):
        return True
    if id(item) in skipped or depth == 0:
        return False
    if isinstance(item, CONTAINERS):
        parts = list(items_of(item))
    else:
        parts = list(Slots(item))
        if type(item).__dictoffset__:
            parts.extend(vars(item).values())
    return any(holds_program_value(part, skipped, depth - 1) for part in parts)


def _tensors_in(item: object, depth: int) -> Iterator[object]:
    if isinstance(item, (paddle.Tensor, Value)):
        yield item
    elif depth and isinstance(item, CONTAINERS):
        for part in list(items_of(item)):
            yield from _tensors_in(part, depth - 1)
