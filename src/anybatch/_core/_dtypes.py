"""Dtypes by name, for every framework.

NumPy does all of the collator's copying, but it has no bfloat16 or float8. So a dtype is passed around as its name,
and one that NumPy lacks is "raw": its bits are stored in an unsigned integer of the same width.

    >>> storage_dtype("bfloat16")
    dtype('uint16')
    >>> bits = cast_exactly(np.array([1.5]), "bfloat16")
    >>> bits.tolist(), decode_raw(bits, "bfloat16").tolist()
    ([16320], [1.5])
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_RAW_STORAGE = {"bfloat16": np.uint16, "float8": np.uint8, "complex32": np.uint32}
_BFLOAT16_NAN = 0x7FC0


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of any framework, or of a string or Python type."""
    name = getattr(dtype, "name", None)
    if not isinstance(name, str):
        if isinstance(dtype, type) or hasattr(dtype, "dtype"):
            name = np.dtype(dtype).name
        else:
            name = str(dtype)
    if type(dtype).__name__ == "VarType":
        # Paddle 2.6 names float32 "FP32", and prints it as "paddle.float32".
        name = str(dtype)
    name = name.rpartition(".")[2].lower()
    if is_raw_dtype(name):
        return name
    return np.dtype(name).name


@cache
def is_raw_dtype(name: str) -> bool:
    return name.partition("_")[0] in _RAW_STORAGE


@cache
def storage_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype that holds the bits of `name`."""
    return np.dtype(_RAW_STORAGE.get(name.partition("_")[0], name))


@cache
def dtype_kind(name: str) -> str:
    """NumPy's letter for the family: b, i, u, f or c for the dtypes that can be batched."""
    return "f" if is_raw_dtype(name) else np.dtype(name).kind


def decode_raw(array: Array, name: str) -> Array:
    """Raw bits as numbers that NumPy can compute with."""
    if name == "bfloat16":
        return np.asarray(array.astype(np.uint32) << 16, np.uint32).view(np.float32)
    if is_raw_dtype(name):
        raise ValueError(f"{name} cannot be converted")
    return array


def cast_exactly(array: Array, name: str) -> Array:
    """Numbers as the storage of `name`. Floats may round; any other change raises ValueError."""
    if is_raw_dtype(name) and name != "bfloat16":
        if array.any():
            raise ValueError(f"only 0 can be written as {name}")
        return np.zeros(array.shape, storage_dtype(name))
    if array.dtype.kind == "c" and dtype_kind(name) != "c":
        raise ValueError(f"complex numbers do not fit {name}")
    with np.errstate(all="ignore"):
        if name == "bfloat16":
            result = _to_bfloat16(array)
        else:
            result = array.astype(name)
        changed = _changed_by_cast(array, result, name)
    if changed.any():
        raise ValueError(f"{array[changed].flat[0]} does not fit {name}")
    return result


def _changed_by_cast(array: Array, result: Array, name: str) -> Array:
    """True where casting `array` to `result` did more than round a float."""
    if dtype_kind(name) not in "fc":
        return np.asarray((result != array) | (result.astype(array.dtype) != array))
    floats = decode_raw(result, name)
    changed: Array = np.isinf(floats) & ~np.isinf(array)
    if array.dtype.kind in "iu" and not holds_every(name, array.dtype.name):
        # Compared as floats, an integer equals what it was rounded to. So they are compared as integers.
        changed |= floats.real.astype(array.dtype) != array
        past_largest = float(np.iinfo(array.dtype).max + 1)
        changed |= floats.real.astype(np.float64) >= past_largest
    return changed


def holds_every(floats: str, integers: str) -> bool:
    """Whether a float dtype has enough digits for every value of an integer dtype."""
    digits = 8 if floats == "bfloat16" else np.finfo(floats).nmant + 1
    return bool(np.iinfo(integers).bits <= digits)


def _to_bfloat16(array: Array) -> Array:
    """The upper 16 bits of each float32, rounded to the nearest, with ties to even."""
    bits = array.astype(np.float32).view(np.uint32)
    is_odd = (bits >> 16) & 1
    rounded = (bits + (is_odd + np.uint32(0x7FFF))) >> 16
    return np.where(np.isnan(array), _BFLOAT16_NAN, rounded).astype(np.uint16)
