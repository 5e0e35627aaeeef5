"""One small module per array library, loaded only once its arrays or its name turn up."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from anybatch._backends._base import Backend, Shape
from anybatch._core import import_optional, lazy_exports

if TYPE_CHECKING:
    from anybatch._backends._jax import narrow_for_jax
    from anybatch._backends._paddle import check_paddle_dtype
    from anybatch._backends._paddle_versions import (
        PADDLE_HAS_PIR,
        PADDLE_HAS_SHAPE_CLASS,
        PADDLE_SCALES_IN_FLOAT64,
        DenseTensor,
        DenseTensorArray,
        create_paddle_tensor,
        in_auto_data_parallel_mode,
        max_shares_gradient,
    )
    from anybatch._backends._tensorflow import ragged_batch

__all__ = [
    "FRAMEWORKS",
    "PADDLE_HAS_PIR",
    "PADDLE_HAS_SHAPE_CLASS",
    "PADDLE_SCALES_IN_FLOAT64",
    "Backend",
    "DenseTensor",
    "DenseTensorArray",
    "Shape",
    "backend_of",
    "check_paddle_dtype",
    "create_paddle_tensor",
    "get_backend",
    "in_auto_data_parallel_mode",
    "max_shares_gradient",
    "narrow_for_jax",
    "ragged_batch",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_jax": "narrow_for_jax",
            "_paddle": "check_paddle_dtype",
            "_paddle_versions": "PADDLE_HAS_PIR PADDLE_HAS_SHAPE_CLASS PADDLE_SCALES_IN_FLOAT64 "
            "DenseTensor DenseTensorArray create_paddle_tensor in_auto_data_parallel_mode max_shares_gradient",
            "_tensorflow": "ragged_batch",
        },
    )

FRAMEWORKS = ("numpy", "torch", "paddle", "tensorflow", "jax")

_BY_PACKAGE = {name: name for name in FRAMEWORKS} | {"jaxlib": "jax"}
_by_type: dict[type, Backend | None] = {}


@cache
def get_backend(name: str) -> Backend:
    """The backend of a framework, by name."""
    if name not in FRAMEWORKS:
        raise ValueError(f"framework must be one of {', '.join(map(repr, FRAMEWORKS))}; got {name!r}.")
    import_optional(name)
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
