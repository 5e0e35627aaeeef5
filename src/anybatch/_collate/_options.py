"""Checking the options of a layout and bringing each to one form."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from anybatch._core import Shapes, dtype_kind, dtype_name, is_number

Fill = bool | int | float | complex | tuple[float, ...] | str


def integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}; got {value!r}.")
    return operator.index(value)


def integers(name: str, value: Any, least: int | None = None) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    many = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(integer(name, item, least) for item in (value if many else (value,)))


def fill(value: Any) -> Fill:
    value = value.tolist() if hasattr(value, "tolist") else value
    if is_number(value) or value == "edge":
        return value  # type: ignore[no-any-return]
    if isinstance(value, (list, tuple)) and value and all(map(is_number, value)):
        return tuple(value)
    raise ValueError(f'fill must be a number, one number per channel, or "edge"; got {value!r}.')


def side(value: Any) -> str:
    if value not in ("left", "right"):
        raise ValueError(f'side must be "right" or "left"; got {value!r}.')
    return str(value)


def dtype(value: Any) -> str:
    try:
        name = dtype_name(value)
    except TypeError:
        name = None
    if name is None or dtype_kind(name) not in "biufc":
        raise TypeError(f'dtype must be a numeric dtype, such as "float32"; got {value!r}.')
    return name


def sibling(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f'{name} is the key to store it under, for example {name}="{name}"; got {value!r}.')
    return value


def empty(value: Any) -> tuple[int, ...]:
    shape = integers("empty", value, 0)
    if 0 not in shape:
        raise ValueError(f"empty must be a shape with no elements, such as (0, 4); got {value!r}.")
    return shape


def shapes(value: Any) -> Any:
    """Static shapes as tuples; a sampler's `{path: shapes}` as a dict of those."""
    if isinstance(value, Mapping):
        return {path: shapes(entry) for path, entry in value.items()}
    if not isinstance(value, Shapes):
        value = tuple(integers("shapes", shape, 0) for shape in value)
    if len({len(shape) for shape in value}) != 1:
        raise ValueError(f"shapes must list one or more shapes of the same rank; got {value!r}.")
    return value
