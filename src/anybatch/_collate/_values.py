"""Single values of a sample: what kind of thing each is, and how Python's numbers become an array.

The rest of the package branches on a value's kind, which depends on its type alone:

    >>> [kind_of(value) for value in (None, 7, np.ones(2), [1, 2], {"a": 1}, "text")]
    ['absent', 'number', 'array', 'list', 'mapping', 'other']

`np.array` cannot read nested lists of uneven length, and silently rounds a large integer among floats.
`flatten_lists` gives all the numbers in order and the lengths at each level, and raises if a value would change:

    >>> flat, levels, _ = flatten_lists([[[4, 2], [7]], [[1]]])
    >>> flat.tolist(), levels
    ([4, 2, 7, 1], [[2, 1], [2, 1, 1]])
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from anybatch._backends import Backend, backend_of
from anybatch._core import (
    MAX_DEPTH,
    Array,
    Tree,
    cast_exactly,
    decode_raw,
    dtype_kind,
    dtype_name,
    is_dataclass,
    is_namedtuple,
    is_raw_dtype,
)

NUMERIC_KINDS = "biufc"
"""NumPy's letters for the dtypes that can be batched."""
MAX_EXACT_INTEGER = 2**53
"""float64 holds every integer up to this one."""
COLOUR_MODES = frozenset({"RGB", "RGBA", "RGBX", "RGBa", "CMYK", "YCbCr", "LAB", "HSV"})
"""The PIL modes that are certainly photographs. An image in any other mode may be a label map."""


class _Missing:
    def __repr__(self) -> str:
        return "missing"


MISSING: object = _Missing()
"""Stands for a key that a sample lacks."""


class NotNumbers(Exception):
    """The values are not all numbers, or not all at one depth."""


_kind_by_type: dict[type, str] = {type(None): "absent", _Missing: "absent"}


def kind_of(value: object) -> str:
    """One of: absent, number, array, picture (a PIL image), list, mapping, record, tuple, other.

    A record is a named tuple or a dataclass.
    """
    kind = _kind_by_type.get(type(value))
    if kind is None:
        kind = _classify(value)
        _kind_by_type[type(value)] = kind
    return kind


def kinds_of(values: Sequence[object]) -> set[str]:
    types = set(map(type, values))
    if not types <= _kind_by_type.keys():
        return set(map(kind_of, values))
    return {_kind_by_type[value_type] for value_type in types}


def _classify(value: object) -> str:
    value_type = type(value)
    if isinstance(value, np.timedelta64):  # It is a subclass of NumPy's integers.
        return "other"
    if isinstance(value, (int, float, complex, np.number, np.bool_)):
        return "number"
    if backend_of(value):
        return "array"
    if value_type.__name__ in ("NAType", "NaTType") and value_type.__module__.startswith("pandas"):
        return "absent"
    if any(base.__module__ == "PIL.Image" and base.__name__ == "Image" for base in value_type.__mro__):
        return "picture"
    # SciPy's `dok_array` is a dict only in its implementation.
    if isinstance(value, Mapping) and not value_type.__module__.startswith("scipy.sparse"):
        return "mapping"
    if is_namedtuple(value) or is_dataclass(value):
        return "record"
    if isinstance(value, tuple):
        return "tuple"
    if isinstance(value, list):
        return "list"
    return "other"


def is_object_array(value: object) -> bool:
    """Whether this is a NumPy array of Python objects, which is how Arrow gives nested lists."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim > 0


def holds_only_numbers(values: Sequence[object]) -> bool:
    if not values:
        return True
    return kind_of(values[0]) == "number" and kinds_of(values) == {"number"}


def is_nan(value: object) -> bool:
    """Whether this is the NaN that pandas writes for a missing string or list."""
    return isinstance(value, (float, np.floating)) and value != value


def describe_value(value: Tree) -> str:
    """A value's type and size, for an error message."""
    kind = kind_of(value)
    if kind == "absent":
        return repr(value)
    if backend := backend_of(value):
        shape = "ragged" if backend.unnest(value) else tuple(value.shape)
        return f"{backend.dtype_name(value)} {shape}"
    if kind == "picture":
        return f"PIL image in mode {value.mode}, {value.height} x {value.width}"
    if kind in ("list", "tuple"):
        return f"{type(value).__name__} of {len(value)}"
    return type(value).__name__


def numbers_to_array(numbers: list[Any]) -> Array:
    """Python numbers as bool, int64, float64 or complex128, and NumPy scalars in their own dtype.

    Raises ValueError if a value would change, and NotNumbers if one is no number.
    """
    types = set(map(type, numbers))
    if types == {int}:
        integers = _pack_integers([numbers])
        if integers is not None:
            return integers
    if types == {float}:
        return np.array(numbers, np.float64)
    if kinds_of(numbers) - {"number"}:
        raise NotNumbers
    dtypes = {np.dtype(number_type) for number_type in types if issubclass(number_type, np.generic)}
    if len(dtypes) > 1:
        raise ValueError(f"it mixes {' and '.join(sorted(dtype.name for dtype in dtypes))}")
    if dtypes:
        return _from_numpy_scalars(numbers, dtypes.pop())
    if any(issubclass(number_type, (float, complex)) for number_type in types):
        for number in numbers:
            if isinstance(number, int) and abs(number) > MAX_EXACT_INTEGER:
                raise ValueError(f"{number} is among floats, and float64 would round it")
        return np.array(numbers, np.complex128 if complex in types else np.float64)
    try:
        return np.array(numbers, np.bool_ if types == {bool} else np.int64)
    except OverflowError:
        raise ValueError(f"{max(numbers, key=abs)} does not fit int64") from None


def _from_numpy_scalars(numbers: list[object], dtype: np.dtype[np.generic]) -> Array:
    """NumPy scalars of one dtype. Python numbers among them must fit that dtype."""
    python_numbers = [number for number in numbers if not isinstance(number, np.generic)]
    if python_numbers:
        flat = numbers_to_array(python_numbers)
        refuse_rounding([python_numbers], flat, dtype.name)
        cast_exactly(flat, dtype.name)
    return np.array(numbers, dtype)


def refuse_rounding(lists: Sequence[object], flat: Array, dtype: str) -> None:
    """Raise ValueError if `dtype` would round an integer of `lists`. `flat` holds their numbers, maybe as floats."""
    if flat.dtype.kind not in "fc" or dtype_kind(dtype) not in "fc":
        return
    rounded = flat[decode_raw(cast_exactly(flat, dtype), dtype) != flat]
    if not (np.trunc(rounded.real) == rounded.real).any():
        return
    # Some whole number would round. That is allowed if it was a float, so look at the original values.
    nodes = list(lists)
    while nodes:
        node = nodes.pop()
        if isinstance(node, (list, tuple)):
            nodes += node
        elif isinstance(node, (int, np.integer)):
            cast_exactly(np.array([node]), dtype)


def flatten_lists(lists: Sequence[Tree]) -> tuple[Array, list[list[int]], Backend | None]:
    """Nested lists as their numbers in order, the lengths at each level, and the backend of any arrays in them."""
    levels: list[list[int]] = []
    nodes = list(lists)
    backend = None
    outer_lists: set[int] = set()
    while len(levels) < MAX_DEPTH:
        levels.append(list(map(len, nodes)))
        for first in nodes:
            if len(first):
                break
        else:
            return np.zeros(0, np.float32), levels, backend
        if isinstance(first, np.ndarray) and first.ndim == 1 and not is_object_array(first):
            return _join_vectors(nodes), levels, backend
        if type(first[0]) is int:
            integers = _pack_integers(nodes)
            if integers is not None:
                return integers, levels, backend

        outer_lists.update(id(node) for node in nodes if type(node) is list)
        nodes = list(chain.from_iterable(nodes))
        if kind_of(nodes[0]) == "number":
            return numbers_to_array(nodes), levels, backend
        kinds = kinds_of(nodes)
        if "array" in kinds and not isinstance(first, np.ndarray):
            backend = backend_of(next(node for node in nodes if kind_of(node) == "array"))
            nodes = list(map(_array_to_numpy, nodes))
            if any(getattr(node, "ndim", 1) == 0 for node in nodes):
                scalars = [node[()] if isinstance(node, np.ndarray) else node for node in nodes]
                return numbers_to_array(scalars), levels, backend
        if not kinds <= {"list", "tuple", "array"}:
            raise NotNumbers
        # A list that contains itself could otherwise multiply at every level.
        if not outer_lists.isdisjoint(id(node) for node in nodes if type(node) is list and node):
            break
    raise ValueError(f"a list contains itself, or is nested more than {MAX_DEPTH} levels deep")


def _pack_integers(lists: list[list[int]]) -> Array | None:
    """The fast path for token ids. `struct` is about three times as quick as NumPy, and rejects floats."""
    try:
        data = bytearray().join([_integer_packer(len(numbers))(*numbers) for numbers in lists])
    except (struct.error, TypeError):
        return None
    return np.frombuffer(data, np.int64)


@lru_cache(maxsize=4096)
def _integer_packer(count: int) -> Callable[..., bytes]:
    # struct's own cache holds 100 formats, fewer than the lengths in one batch.
    return struct.Struct(f"{count}q").pack


def _join_vectors(nodes: list[Tree]) -> Array:
    vectors = [node for node in nodes if len(node)]
    if not all(isinstance(vector, np.ndarray) and vector.ndim == 1 for vector in vectors):
        raise NotNumbers
    dtypes = {vector.dtype for vector in vectors}
    if any(dtype.kind not in NUMERIC_KINDS and not is_raw_dtype(dtype.name) for dtype in dtypes):
        raise NotNumbers
    names = set(map(dtype_name, dtypes))
    if len(names) > 1:
        raise ValueError(f"it mixes {' and '.join(sorted(names))}")
    return np.concatenate(vectors)


def _array_to_numpy(node: object) -> object:
    backend = backend_of(node)
    if backend is None:
        return node
    if backend.is_native([node]) or backend.check([node]) or backend.dtype_name(node) == "bfloat16":
        raise ValueError("the arrays inside a list must be plain host arrays; stack them in the dataset")
    return backend.to_numpy(node)
