"""The changes that one call of `anybatch.patch` has made."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from anybatch._patching._imports import Callback, ImportWatcher
from anybatch._patching._notices import tell
from anybatch._patching._options import PatchOptions

if TYPE_CHECKING:
    from anybatch._loader import Fetched


@dataclass(frozen=True)
class Batching:
    """How one of the program's loaders is to make its batches."""

    collate: Callable[[Fetched], Any]
    """Runs where the samples are read, which may be a worker."""
    finish: Callable[[Iterator[Any]], Iterator[Any]] | None = None
    """Runs in the program's own thread, on the batches of tensors."""
    batch_sampler: Iterable[list[int]] | None = None
    """Takes the place of the loader's own."""


class Patches:
    """Makes changes and remembers how to undo them."""

    def __init__(self, options: PatchOptions) -> None:
        self.options = options
        self.toolkits: list[Callable[[Any], Batching | None]] = []
        """Each takes a Paddle loader, and gives None unless that is its toolkit's."""
        self._occasions: set[str] = set()
        self._undo = ExitStack()
        self._watcher = ImportWatcher()
        sys.meta_path.insert(0, self._watcher)
        self._undo.callback(sys.meta_path.remove, self._watcher)

    def undo(self) -> None:
        self._undo.close()

    def is_first(self, occasion: str) -> bool:
        """True the first time that it is asked about this occasion."""
        is_first = occasion not in self._occasions
        self._occasions.add(occasion)
        return is_first

    def tell_once(self, message: str) -> None:
        if self.is_first(message):
            tell(message)

    def when_imported(self, name: str, callback: Callback) -> None:
        """Call back with the module: now if it is loaded, and else when the program imports it."""
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._watcher.callbacks.setdefault(name, []).append(callback)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a class or a module."""
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def replace_function(self, original: Any, replacement: Any) -> None:
        """Replace it in every module that has imported it, such as a notebook's `__main__`."""
        _rebind(original, replacement)
        self._undo.callback(_rebind, replacement, original)


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        # `vars` would make a lazy module load.
        namespace = ModuleType.__getattribute__(module, "__dict__")
        for name, value in list(namespace.items()):
            if value is old:
                namespace[name] = new
