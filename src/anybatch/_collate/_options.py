"""Validating the options of layouts. Each function returns its option in one canonical form, or raises."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

from anybatch._core import Shapes, dtype_kind, dtype_name, is_number

Fill: TypeAlias = bool | int | float | complex | tuple[float, ...] | str
"""A number, one number per channel, or "edge"."""

StaticShapes: TypeAlias = "tuple[tuple[int, ...], ...] | dict[Hashable, StaticShapes]"


def integer(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}; got {value!r}.")
    return number


def integers(name: str, value: object, least: int | None = None) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(integer(name, item, least) for item in value)
    return (integer(name, value, least),)


def fill(value: object) -> Fill:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if is_number(value) or value == "edge":
        return value  # type: ignore[return-value]
    if isinstance(value, (list, tuple)) and value and all(map(is_number, value)):
        return tuple(value)
    raise ValueError(f'fill must be a number, one number per channel, or "edge"; got {value!r}.')


def side(value: object) -> str:
    if value not in ("left", "right"):
        raise ValueError(f'side must be "right" or "left"; got {value!r}.')
    return str(value)


def dtype(value: object) -> str:
    try:
        name = dtype_name(value)
    except TypeError:
        name = None
    if name is None or dtype_kind(name) not in "biufc":
        raise TypeError(f'dtype must be a numeric dtype, such as "float32"; got {value!r}.')
    return name


def key(name: str, value: object) -> str:
    """The key under which an option adds an array to the batch."""
    if not isinstance(value, str) or not value:
        raise TypeError(f'{name} is the key to store it under, for example {name}="{name}"; got {value!r}.')
    return value


def mask_keys(value: object) -> str | tuple[str, ...]:
    if isinstance(value, (list, tuple)):
        return tuple(key("mask", name) for name in value)
    return key("mask", value)


def empty(value: object) -> tuple[int, ...]:
    shape = integers("empty", value, 0)
    if 0 not in shape:
        raise ValueError(f"empty must be a shape with no elements, such as (0, 4); got {value!r}.")
    return shape


def lengths(value: object) -> int | tuple[int, ...]:
    """One length, or several in increasing order."""
    distinct = sorted(set(integers("length", value, 1)))
    if not distinct:
        raise ValueError("length must be a number, or list at least one.")
    if len(distinct) == 1:
        return distinct[0]
    return tuple(distinct)


def shapes(value: Iterable[object]) -> StaticShapes:
    """Static shapes as tuples, or a sampler's `{path: shapes}` as a dict of those."""
    if isinstance(value, Mapping):
        return {path: shapes(entry) for path, entry in value.items()}
    result: tuple[tuple[int, ...], ...]
    if isinstance(value, Shapes):
        result = value
    else:
        result = tuple(integers("shapes", shape, 0) for shape in value)
    if len(set(map(len, result))) != 1:
        raise ValueError(f"shapes must list one or more shapes of the same rank; got {result!r}.")
    return result
