"""One backend for each array library, so that no other package has to ask which library a value is from.

A library is imported only when one of its values or its name turns up:

    >>> import numpy as np
    >>> backend_of(np.zeros(3)).name
    'numpy'
    >>> backend_of([0.0, 0.0]) is None
    True

Modules:
    _base: The interfaces. `ImageBackend` resizes and pads images. `Backend` adds what batching needs.
    _numpy, _torch, _paddle, _tensorflow, _jax: A `Backend` each.
    _pillow: Only an `ImageBackend`, since a Pillow image is not an array and a batch cannot be one.
    _host_images: Resizing and padding in NumPy, for every backend that has no kernel of its own.
    _paddle_versions: What differs between the supported releases of Paddle.

To add an array library:
    1. Write `_NAME.py`, where NAME is the library's import name. Subclass `Backend`, and assign an instance to
       `backend`. Only `owns`, `to_numpy` and `from_numpy` are required.
    2. Add NAME to `FRAMEWORKS`. If its array type is defined in another package, add that to `_BACKEND_NAMES`.
    3. Run the suite in tests/conformance.py on it, as tests/jax does.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from anybatch._backends._base import Backend, ImageBackend, NativeArray, NativeImage, Shape
from anybatch._backends._host_images import CHANNELS_FIRST, CHANNELS_LAST, CanvasFill, HeightWidth, Length
from anybatch._core import import_optional, lazy_exports

# The modules that define these names import a framework, so each name is loaded on its first use.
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
else:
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

__all__ = [
    "CHANNELS_FIRST",
    "CHANNELS_LAST",
    "FRAMEWORKS",
    "PADDLE_HAS_PIR",
    "PADDLE_HAS_SHAPE_CLASS",
    "PADDLE_SCALES_IN_FLOAT64",
    "Backend",
    "CanvasFill",
    "DenseTensor",
    "DenseTensorArray",
    "HeightWidth",
    "ImageBackend",
    "Length",
    "NativeArray",
    "NativeImage",
    "Shape",
    "backend_of",
    "check_paddle_dtype",
    "create_paddle_tensor",
    "get_backend",
    "image_backend_of",
    "in_auto_data_parallel_mode",
    "max_shares_gradient",
    "narrow_for_jax",
    "ragged_batch",
]

FRAMEWORKS = ("numpy", "torch", "paddle", "tensorflow", "jax")

# The name of each backend, by the top-level package that defines the library's types.
_BACKEND_NAMES = {name: name for name in FRAMEWORKS} | {"jaxlib": "jax", "PIL": "pillow"}

# What has been found for each type so far. The collator asks once for every value.
_array_backends: dict[type, Backend | None] = {}
_image_backends: dict[type, ImageBackend | None] = {}


@cache
def get_backend(name: str) -> Backend:
    """The backend of a framework, by name."""
    if name not in FRAMEWORKS:
        raise ValueError(f"framework must be one of {', '.join(map(repr, FRAMEWORKS))}; got {name!r}.")
    import_optional(name)
    backend = _load(name)
    assert isinstance(backend, Backend)
    return backend


def backend_of(value: object) -> Backend | None:
    """The backend whose array `value` is, or None for anything that is not an array."""
    kind = type(value)
    if kind not in _array_backends:
        backend = _find_owner(value)
        _array_backends[kind] = backend if isinstance(backend, Backend) else None
    return _array_backends[kind]


def image_backend_of(value: object) -> ImageBackend | None:
    """As `backend_of`, for callers that also take Pillow images."""
    kind = type(value)
    if kind not in _image_backends:
        _image_backends[kind] = _find_owner(value)
    return _image_backends[kind]


def _find_owner(value: object) -> ImageBackend | None:
    # Only a library that defines one of the value's classes is asked, so no other is imported.
    for base in type(value).__mro__:
        package = str(base.__module__).partition(".")[0]
        if package in _BACKEND_NAMES:
            backend = _load(_BACKEND_NAMES[package])
            if backend.owns(value):
                return backend
    return None


def _load(name: str) -> ImageBackend:
    backend: ImageBackend = import_module(f"{__name__}._{name}").backend
    return backend
