"""Reading the numbers in an annotation. The errors continue a sentence that begins with the annotation's name."""

import reprlib

import numpy as np

from anybatch._core import Array, BatchError

_SHOWN_IN_FULL = 6


def read_numbers(value: object) -> Array | None:
    """Finite numbers in rectangular nested lists, as doubles. None for anything else, such as words or NaN.

    Numerals in a list are read too, since converters from XML leave `["10", "20"]`.
    """
    try:
        given = np.asarray(value)
        if given.dtype.kind not in "iufOU":
            return None
        numbers = given.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if np.isfinite(numbers).all() else None


def read_integer(value: object, name: str) -> int:
    """An id or a flag, which some tools write as `7.0` or `"7"`."""
    try:
        whole: int = int(value)  # type: ignore[call-overload]
        if (isinstance(value, str) or whole == value) and abs(whole) < 2**63:
            return whole
    except (TypeError, ValueError, OverflowError):
        pass
    raise BatchError(f"its {name} must be a whole number, but is {reprlib.repr(value)}")


def describe_numbers(value: object) -> str:
    """A short account of what should have been numbers. In a long list it points at the first entry that is not one."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, (list, tuple)) or len(value) <= _SHOWN_IN_FULL:
        return reprlib.repr(value)
    for position, each in enumerate(value):
        if read_numbers(each) is None:
            return f"{len(value)} values, with {reprlib.repr(each)} at position {position}"
    return f"{len(value)} values: {reprlib.repr(value)}"
