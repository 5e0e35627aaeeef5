"""Calling a function as soon as the program has imported a module.

The script decides when a framework loads, and from where: it may first set `CUDA_VISIBLE_DEVICES`, or put
its own checkout of a toolkit on `sys.path`. So we never import one ourselves, and wait for the script.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

ImportCallback: TypeAlias = Callable[[ModuleType], None]


class ImportWatcher:
    """A finder for `sys.meta_path`. It leaves finding and loading to the others."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[ImportCallback]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec = finder.find_spec(name, path, target)
            if spec is None:
                continue
            if spec.loader is not None:
                loader: Any = _NotifyingLoader(spec.loader, self.callbacks[name])
                spec.loader = loader
            return spec
        return None


class _NotifyingLoader:
    """Runs a module with its real loader, and then the callbacks."""

    def __init__(self, loader: Any, callbacks: list[ImportCallback]) -> None:
        self._loader = loader
        self._callbacks = callbacks

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        # The module keeps its real loader, which `importlib.resources` and `inspect` ask for files.
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._callbacks:
            callback(module)
