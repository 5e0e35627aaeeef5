"""Public names that are imported on first use, which keeps imports and spawned workers quick.

A first use can come from any thread. Python locks each module while it loads, and `import package.part` locks
the part before the package, whose `__init__` asks for the part. So a thread that imports the package and one that
imports the part wait for each other, and Python ends the wait by giving one of them half a module. PyTorch and
SymPy have such packages too. For that reason, only one thread at a time loads a public name.

Private packages do not take that lock. They are asked for names in the middle of an import, and a thread that
waited there would hold a module that the lock's owner may need.
"""

import logging  # noqa: F401  Its fork handler must be registered before ours: see `_before_fork`.
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from typing import Any

_LONGEST_IMPORT_SECONDS = 30

_loading = threading.RLock()


def lazy_exports(
    package: str, names: Mapping[str, str], *, submodules: str = ""
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Build a package's `__getattr__` and `__dir__` from `{module: "its exported names"}`.

    The package lists each name twice more: under `TYPE_CHECKING` for editors and mypy, and in `__all__`.
    test_lazy_packages_list_the_same_names_everywhere keeps the three lists equal.
    """
    module_of = {}
    for module_name, listed in names.items():
        for name in listed.split():
            module_of[name] = f"{package}.{module_name}"
    namespace = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name in submodules.split():
            with _lock_for(package):
                return import_module(f"{package}.{name}")
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with _lock_for(package):
            namespace[name] = getattr(import_module(module_of[name]), name)
        # Names that are loaded by now appear too, for code that is run in `vars(package)`.
        for other, module_name in module_of.items():
            # One look-up, since a module leaves the table for a moment as another thread finishes loading it.
            module = sys.modules.get(module_name)
            if module is not None and other in vars(module):
                namespace.setdefault(other, vars(module)[other])
        return namespace[name]

    return get, lambda: sorted(namespace["__all__"])


def _lock_for(package: str) -> AbstractContextManager[object]:
    if "._" in package:
        return nullcontext()
    return _loading


def _before_fork() -> None:
    """Let another thread finish loading, or the child would wait for ever for the modules that it holds.

    Handlers run in reverse order of registration. This one runs before `logging` takes its own lock, which
    many modules need as they load. The time limit is for any other handler that holds up the import.
    """
    _loading.acquire(timeout=_LONGEST_IMPORT_SECONDS)


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # The wait ran out, so another thread still owns the lock.
        _loading.release()


def _after_fork_in_child() -> None:
    global _loading
    _loading = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
