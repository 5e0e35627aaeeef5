"""The models behind a function: itself, the owner of a method, bound arguments, and what a closure holds.

`exact` and `predict` must run on copies of stateful models, but are often given only a function. So the function is
rebuilt around the copies, and the original is left as it is:

    >>> bound = partial(max, 2.0)
    >>> with_models_replaced(bound, lambda value: isinstance(value, float), lambda models: [7.0])(3), bound(3)
    (7.0, 3)

A model in a global variable is not found.
"""

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

T = TypeVar("T")


def with_models_replaced(
    value: T, is_model: Callable[[object], bool], replace: Callable[[list[object]], list[object]]
) -> T:
    """A function or its arguments, with `replace(models)` in place of the models. All else is shared with it."""
    models: dict[int, object] = {}

    def collect(leaf: object) -> object:
        if is_model(leaf):
            models[id(leaf)] = leaf
        return leaf

    _map_bound_values(collect, value)
    if not models:
        return value
    replacements = dict(zip(models, replace(list(models.values()))))
    replaced: T = _map_bound_values(lambda leaf: replacements.get(id(leaf), leaf), value)
    return replaced


def _map_bound_values(
    function: Callable[[object], object], value: object, ancestors: tuple[int, ...] = ()
) -> Any:
    """`value` itself wherever nothing in it changes. A closure may hold itself, hence the ids of the `ancestors`."""
    if id(value) in ancestors:
        return value
    parts = _parts_of(value)
    if parts is None:
        return function(value)
    mapped = [_map_bound_values(function, part, (*ancestors, id(value))) for part in parts]
    if all(new is old for new, old in zip(mapped, parts)):
        return value
    return _rebuild(value, mapped)


def _parts_of(value: object) -> list[object] | None:
    """None for a leaf. A subclass is a leaf too, since it could not be rebuilt."""
    if type(value) is tuple or type(value) is list:
        return list(value)
    if type(value) is dict:
        return list(value.values())
    if type(value) is partial:
        return [value.func, value.args, value.keywords]
    if type(value) is MethodType:
        return [value.__self__]
    if type(value) is FunctionType and value.__closure__:
        return [_contents(cell) for cell in value.__closure__]
    return None


def _rebuild(like: object, parts: list[Any]) -> object:
    if isinstance(like, tuple):
        return tuple(parts)
    if isinstance(like, list):
        return parts
    if isinstance(like, dict):
        return dict(zip(like, parts))
    if isinstance(like, partial):
        function, args, keywords = parts
        return partial(function, *args, **keywords)
    if isinstance(like, MethodType):
        return MethodType(like.__func__, parts[0])
    assert isinstance(like, FunctionType)
    return _with_closure(like, parts)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        # The variable has not been assigned yet.
        return None


def _with_closure(function: FunctionType, contents: list[object]) -> FunctionType:
    cells = []
    for cell, value in zip(function.__closure__ or (), contents):
        # An unchanged cell is shared, so that `nonlocal` still reaches the user's variable.
        cells.append(cell if value is _contents(cell) else CellType(value))
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
