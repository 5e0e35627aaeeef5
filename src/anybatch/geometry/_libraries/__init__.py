"""Resampling, one small module per library, loaded only once its images turn up."""

from functools import cache
from importlib import import_module

from anybatch.geometry._libraries._base import Library
from anybatch.geometry._libraries._numpy import library as HOST

__all__ = ["HOST", "Library", "library_of"]

_MODULES = {
    "PIL": "pillow",
    "numpy": "numpy",
    "torch": "torch",
    "tensorflow": "tensorflow",
    "paddle": "converted",
    "jax": "converted",
    "jaxlib": "converted",
}


@cache
def _by_type(kind: type) -> Library | None:
    for base in kind.__mro__:
        if name := _MODULES.get(str(base.__module__).partition(".")[0]):
            library: Library = import_module(f"{__name__}._{name}").library
            return library
    return None


def library_of(value: object) -> Library | None:
    """The library whose array or image `value` is, or None for anything else."""
    kind: type = type(value)
    return _by_type(kind)
