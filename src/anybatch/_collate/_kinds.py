"""What kind of thing a value is, judged by its type."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate._field import MISSING
from anybatch._core import is_dataclass, is_namedtuple

STRUCTURES = frozenset({"mapping", "record", "tuple"})

_by_type: dict[type, str] = {type(None): "absent", type(MISSING): "absent"}


def kind_of(value: Any) -> str:
    """One of: absent, number, array, picture, list, mapping, record, tuple, other."""
    kind = _by_type.get(type(value))
    if kind is None:
        kind = _by_type[type(value)] = _classify(value)
    return kind


def kinds_of(values: list[Any]) -> set[str]:
    types = set(map(type, values))
    if not types <= _by_type.keys():
        return set(map(kind_of, values))
    return {_by_type[kind] for kind in types}


def describe(value: Any) -> str:
    """A value's type and size, for an error message."""
    kind = kind_of(value)
    if kind == "absent":
        return repr(value)
    if backend := backend_of(value):
        return f"{backend.dtype_name(value)} {'ragged' if backend.unnest(value) else tuple(value.shape)}"
    if kind == "picture":
        return f"PIL image in mode {value.mode}, {value.height} x {value.width}"
    return f"{type(value).__name__} of {len(value)}" if kind in ("list", "tuple") else type(value).__name__


def _classify(value: Any) -> str:
    if isinstance(value, (int, float, complex, np.number, np.bool_)):
        return "other" if isinstance(value, np.timedelta64) else "number"
    if backend_of(value):
        return "array"
    if type(value).__name__ in ("NAType", "NaTType") and type(value).__module__.startswith("pandas"):
        return "absent"
    if any(base.__module__ == "PIL.Image" and base.__name__ == "Image" for base in type(value).__mro__):
        return "picture"
    # SciPy's `dok_array` is a dict only in its implementation.
    if isinstance(value, Mapping) and not type(value).__module__.startswith("scipy.sparse"):
        return "mapping"
    if is_namedtuple(value) or is_dataclass(value):
        return "record"
    return "tuple" if isinstance(value, tuple) else "list" if isinstance(value, list) else "other"
