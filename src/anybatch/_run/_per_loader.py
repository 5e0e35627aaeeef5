"""What is remembered about a loader from one pass to the next, without writing to the loader."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class PerLoader(Generic[_Value]):
    """A value for each living loader. Loaders are told apart by identity, since a subclass may have no hash."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Sequence[object], _Value]] = {}

    def get(self, loader: object, depends_on: Sequence[object], make: Callable[[], _Value]) -> _Value:
        """The value, which is made again if the program has replaced anything that it depends on."""
        if id(loader) in self._entries:
            dependencies, value = self._entries[id(loader)]
            if all(old is new for old, new in zip(dependencies, depends_on)):
                return value
        else:
            weakref.finalize(loader, self._entries.pop, id(loader), None)
        value = make()
        self._entries[id(loader)] = depends_on, value
        return value
