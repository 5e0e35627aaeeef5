"""Dtypes by name, so that NumPy can copy the ones it does not have (bfloat16, float8) as raw bits."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_RAW = {"bfloat16": np.uint16, "float8": np.uint8, "complex32": np.uint32}


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of any framework, or of a string or Python type."""
    name = getattr(dtype, "name", None)
    if not isinstance(name, str):
        name = np.dtype(dtype).name if isinstance(dtype, type) or hasattr(dtype, "dtype") else str(dtype)
    if type(dtype).__name__ == "VarType":
        # Paddle 2.6 names float32 "FP32", and prints it as "paddle.float32".
        name = str(dtype)
    name = name.rpartition(".")[2].lower()
    return name if is_raw_dtype(name) else np.dtype(name).name


@cache
def is_raw_dtype(name: str) -> bool:
    return name.partition("_")[0] in _RAW


@cache
def storage_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype that holds the bits of `name`."""
    return np.dtype(_RAW.get(name.partition("_")[0], name))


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
        result = _to_bfloat16(array) if name == "bfloat16" else array.astype(name)
        if dtype_kind(name) in "fc":
            lost = np.isinf(decode_raw(result, name)) & ~np.isinf(array)
            if array.dtype.kind in "iu" and not holds_every(name, array.dtype.name):
                # Compared as floats, an integer equals what it was rounded to.
                floats = decode_raw(result, name).real
                lost |= (floats.astype(array.dtype) != array) | (
                    floats.astype(np.float64) >= _end(array.dtype)
                )
        else:
            lost = (result != array) | (result.astype(array.dtype) != array)
    if lost.any():
        raise ValueError(f"{array[lost].flat[0]} does not fit {name}")
    return result


def holds_every(floats: str, integers: str) -> bool:
    """Whether a float dtype has enough digits for every value of an integer dtype."""
    digits = 8 if floats == "bfloat16" else np.finfo(floats).nmant + 1
    return bool(np.iinfo(integers).bits <= digits)


def _end(integers: np.dtype[Any]) -> float:
    """The first number past an integer dtype."""
    return float(np.iinfo(integers).max + 1)


def _to_bfloat16(array: Array) -> Array:
    bits = array.astype(np.float32).view(np.uint32)
    nearest_even = (bits + (((bits >> 16) & 1) + np.uint32(0x7FFF))) >> 16
    return np.where(np.isnan(array), 0x7FC0, nearest_even).astype(np.uint16)
