"""The changes that one call of `anybatch.patch` has made."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from anybatch._patching._imports import ImportCallback, ImportWatcher
from anybatch._patching._notices import notify
from anybatch._patching._options import PatchOptions

if TYPE_CHECKING:
    from anybatch._core import Tree
    from anybatch._loader import Fetched


@dataclass(frozen=True)
class Batching:
    """How one of the program's loaders is to make its batches."""

    collate: Callable[[Fetched], Tree]
    """Runs where the samples are read, which may be a worker."""
    finish: Callable[[Iterator[Tree]], Iterator[Tree]] | None = None
    """Runs in the program's own thread, on the batches of tensors."""
    batch_sampler: Iterable[list[int]] | None = None
    """Takes the place of the loader's own."""


class Patcher:
    """Makes changes and remembers how to undo them."""

    def __init__(self, options: PatchOptions) -> None:
        self.options = options
        self.toolkit_batchings: list[Callable[[Any], Batching | None]] = []
        """Each takes a Paddle loader, and returns None unless the loader belongs to its toolkit."""
        self._events: set[str] = set()
        self._undo = ExitStack()
        self._watcher = ImportWatcher()
        sys.meta_path.insert(0, self._watcher)
        self._undo.callback(sys.meta_path.remove, self._watcher)

    def undo(self) -> None:
        self._undo.close()

    def is_first(self, event: str) -> bool:
        """True the first time that it is asked about this event."""
        is_first = event not in self._events
        self._events.add(event)
        return is_first

    def notify_once(self, message: str) -> None:
        if self.is_first(message):
            notify(message)

    def when_imported(self, name: str, callback: ImportCallback) -> None:
        """Call back with the module: now if it is loaded, and else when the program imports it."""
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._watcher.callbacks.setdefault(name, []).append(callback)

    def set(self, owner: type | ModuleType, name: str, value: object) -> None:
        """Set an attribute of a class or a module."""
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def replace_function(self, original: object, replacement: object) -> None:
        """Replace it in every module that has imported it, such as a notebook's `__main__`."""
        _rebind(original, replacement)
        self._undo.callback(_rebind, replacement, original)


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        # `vars` would make a lazy module load.
        namespace = ModuleType.__getattribute__(module, "__dict__")
        for name, value in list(namespace.items()):
            if value is old:
                namespace[name] = new
