"""Python numbers and lists of them, as one flat array with no value changed."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from anybatch._backends import Backend, backend_of
from anybatch._collate._containers import holds_objects
from anybatch._collate._kinds import kind_of, kinds_of
from anybatch._core import MAX_DEPTH, Array, cast_exactly, decode_raw, dtype_kind, dtype_name, is_raw_dtype

_EXACT_IN_FLOAT64 = 2**53


class NotNumbers(Exception):
    """The values are not all numbers, or not all at one depth."""


def to_array(numbers: list[Any]) -> Array:
    """bool, int64, float64 or complex128 for Python numbers, and their own dtype for NumPy scalars.

    Raises ValueError where a value would change.
    """
    types = set(map(type, numbers))
    if types == {int} and (integers := pack_integers([numbers])) is not None:
        return integers
    if types != {float} and kinds_of(numbers) - {"number"}:
        raise NotNumbers
    dtypes = {np.dtype(sort) for sort in types if issubclass(sort, np.generic)}
    if len(dtypes) > 1:
        raise ValueError(f"it mixes {' and '.join(sorted(dtype.name for dtype in dtypes))}")
    if dtypes:
        dtype = dtypes.pop()
        if python := [number for number in numbers if not isinstance(number, np.generic)]:
            flat = to_array(python)
            refuse_rounding([python], flat, dtype.name)
            cast_exactly(flat, dtype.name)
        return np.array(numbers, dtype)
    if any(issubclass(sort, (float, complex)) for sort in types):
        if types != {float}:
            for number in numbers:
                if isinstance(number, int) and abs(number) > _EXACT_IN_FLOAT64:
                    raise ValueError(f"{number} is among floats, and float64 would round it")
        return np.array(numbers, np.complex128 if complex in types else np.float64)
    try:
        return np.array(numbers, np.bool_ if types == {bool} else np.int64)
    except OverflowError:
        raise ValueError(f"{max(numbers, key=abs)} does not fit int64") from None


def refuse_rounding(lists: Sequence[Any], flat: Array, dtype: str) -> None:
    """Raise ValueError if `dtype` would round an integer that `flat`, the lists' numbers, holds as a float."""
    if flat.dtype.kind not in "fc" or dtype_kind(dtype) not in "fc":
        return
    rounded = flat[decode_raw(cast_exactly(flat, dtype), dtype) != flat]
    if not (np.trunc(rounded.real) == rounded.real).any():
        return
    nodes = list(lists)
    while nodes:
        node = nodes.pop()
        if isinstance(node, (list, tuple)):
            nodes += node
        elif isinstance(node, (int, np.integer)):
            cast_exactly(np.array([node]), dtype)


def flatten(lists: Sequence[Any]) -> tuple[Array, list[list[int]], Backend | None]:
    """Nested lists as their numbers in order, the lengths met at each level, and the backend of any arrays."""
    levels: list[list[int]] = []
    nodes, backend = list(lists), None
    above: set[int] = set()
    while len(levels) < MAX_DEPTH:
        levels.append(list(map(len, nodes)))
        head = next((node for node in nodes if len(node)), None)
        if head is None:
            return np.zeros(0, np.float32), levels, backend
        if isinstance(head, np.ndarray) and head.ndim == 1 and not holds_objects(head):
            return _join_arrays(nodes), levels, backend
        if type(head[0]) is int and (integers := pack_integers(nodes)) is not None:
            return integers, levels, backend
        above.update(id(node) for node in nodes if type(node) is list)
        nodes = list(chain.from_iterable(nodes))
        if kind_of(nodes[0]) == "number":
            return to_array(nodes), levels, backend
        kinds = kinds_of(nodes)
        if "array" in kinds and not isinstance(head, np.ndarray):
            backend = backend_of(next(node for node in nodes if kind_of(node) == "array"))
            nodes = list(map(_on_host, nodes))
            if any(getattr(node, "ndim", 1) == 0 for node in nodes):
                return to_array([n[()] if isinstance(n, np.ndarray) else n for n in nodes]), levels, backend
        if not kinds <= {"list", "tuple", "array"}:
            raise NotNumbers
        # A list that contains itself could otherwise multiply at every level.
        if not above.isdisjoint(id(node) for node in nodes if type(node) is list and node):
            break
    raise ValueError(f"a list contains itself, or is nested more than {MAX_DEPTH} levels deep")


def pack_integers(lists: list[Any]) -> Array | None:
    """The fast path for token ids. `struct` is about three times as quick as NumPy, and rejects floats."""
    try:
        data = bytearray().join([_packer(len(numbers))(*numbers) for numbers in lists])
    except (struct.error, TypeError):
        return None
    return np.frombuffer(data, np.int64)


@lru_cache(maxsize=4096)
def _packer(count: int) -> Callable[..., bytes]:
    # struct's own cache holds 100 formats, fewer than the lengths in one batch.
    return struct.Struct(f"{count}q").pack


def _join_arrays(nodes: list[Any]) -> Array:
    nodes = [node for node in nodes if len(node)]
    if not all(isinstance(node, np.ndarray) and node.ndim == 1 for node in nodes):
        raise NotNumbers
    if any(node.dtype.kind not in "biufc" and not is_raw_dtype(node.dtype.name) for node in nodes):
        raise NotNumbers
    if len(dtypes := {dtype_name(dtype) for dtype in {node.dtype for node in nodes}}) > 1:
        raise ValueError(f"it mixes {' and '.join(sorted(dtypes))}")
    return np.concatenate(nodes)


def _on_host(node: Any) -> Any:
    backend = backend_of(node)
    if backend is None:
        return node
    if backend.is_native([node]) or backend.check([node]) or backend.dtype_name(node) == "bfloat16":
        raise ValueError("the arrays inside a list must be plain host arrays; stack them in the dataset")
    return backend.to_numpy(node)
