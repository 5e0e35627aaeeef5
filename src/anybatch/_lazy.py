"""Public names that are imported on first use, which keeps imports and spawned workers quick."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(
    package: str, names: Mapping[str, str], *, submodules: str = ""
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Build a package's `__getattr__` and `__dir__` from `{module: "its public names"}`."""
    homes = {name: module for module, listed in names.items() for name in listed.split()}
    namespace = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name in submodules.split():
            return import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(f"{package}.{homes[name]}"), name)
        # Names that are loaded by now appear too, for code that is run in `vars(package)`.
        for other, home in homes.items():
            loaded = vars(sys.modules[f"{package}.{home}"]) if f"{package}.{home}" in sys.modules else {}
            if other in loaded:
                namespace.setdefault(other, loaded[other])
        return namespace[name]

    return get, lambda: sorted(namespace["__all__"])
