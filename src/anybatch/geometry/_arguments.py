"""Reading the arguments that several public functions share: sizes, and choices among a few words."""

from collections.abc import Sequence, Sized
from numbers import Integral

import numpy as np

from anybatch._backends import backend_of, get_backend
from anybatch._core import Array

NUMPY = get_backend("numpy")
"""The backend that computes sizes and coordinates, unless they are tensors in a TensorFlow graph."""


def to_host(value: object) -> Array:
    """An array of any library, or nested sequences of numbers, as a NumPy array."""
    backend = backend_of(value)
    if backend is None:
        return np.asarray(value)
    return backend.to_numpy_widened(value)


def is_positive_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def parse_size(name: str, value: object) -> tuple[int, int]:
    """Check an option that is a `(height, width)`. It may be an array, or a framework's shape object."""
    if isinstance(value, Sized) and not isinstance(value, Sequence):
        value = to_host(value).tolist()
    if not isinstance(value, Sequence) or len(value) != 2 or not all(map(is_positive_integer, value)):
        raise ValueError(f"{name} must be two positive integers, (height, width); got {value!r}.")
    return int(value[0]), int(value[1])


def parse_choice(name: str, value: object, allowed: Sequence[str]) -> str:
    """Check an option that is one of a few words, in any letter case or as an enum."""
    word = getattr(value, "name", value)
    if not isinstance(word, str) or word.lower() not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")
    return word.lower()
