"""One small module per array library, loaded only once its arrays or its name turn up."""

from functools import cache
from importlib import import_module

from anybatch._backends._base import Backend
from anybatch._errors import require

__all__ = ["FRAMEWORKS", "Backend", "backend_of", "get_backend"]

FRAMEWORKS = ("numpy", "torch", "paddle", "tensorflow", "jax")

_BY_PACKAGE = {name: name for name in FRAMEWORKS} | {"jaxlib": "jax"}
_by_type: dict[type, Backend | None] = {}


@cache
def get_backend(name: str) -> Backend:
    """The backend of a framework, by name."""
    if name not in FRAMEWORKS:
        raise ValueError(f"framework must be one of {', '.join(map(repr, FRAMEWORKS))}; got {name!r}.")
    require(name, extra=name)
    backend: Backend = import_module(f"{__name__}._{name}").backend
    return backend


def backend_of(value: object) -> Backend | None:
    """The backend whose array `value` is, or None for anything that is not an array."""
    kind = type(value)
    if kind not in _by_type:
        packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
        backends = (get_backend(_BY_PACKAGE[package]) for package in packages if package in _BY_PACKAGE)
        _by_type[kind] = next((backend for backend in backends if backend.owns(value)), None)
    return _by_type[kind]
