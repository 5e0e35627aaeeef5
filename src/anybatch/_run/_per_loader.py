"""What is remembered about a loader from one pass to the next, without writing to the loader."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class PerLoader(Generic[Value]):
    """A value for each living loader. Loaders are told apart by identity, since a subclass may have no hash."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Sequence[object], Value]] = {}

    def get(self, loader: Any, depends_on: Sequence[object], make: Callable[[], Value]) -> Value:
        """The value, which is made again if the program has replaced anything that it depends on."""
        entry = self._entries.get(id(loader))
        if entry is None:
            weakref.finalize(loader, self._entries.pop, id(loader), None)
        if entry is None or any(old is not new for old, new in zip(entry[0], depends_on)):
            entry = self._entries[id(loader)] = depends_on, make()
        return entry[1]
