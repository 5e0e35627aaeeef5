"""The models behind a function: itself, the owner of a method, bound arguments, and what a closure holds."""

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

Replace = Callable[[list[Any]], list[Any]]


def with_models_replaced(value: Any, is_model: Callable[[Any], bool], replace: Replace) -> Any:
    """A function or its arguments, with `replace(models)` in place of the models. All else is shared with it."""
    found: dict[int, Any] = {}
    _mapped(value, lambda leaf: found.setdefault(id(leaf), leaf) if is_model(leaf) else leaf, ())
    if not found:
        return value
    others = dict(zip(found, replace(list(found.values()))))
    return _mapped(value, lambda leaf: others.get(id(leaf), leaf), ())


def _mapped(value: Any, function: Callable[[Any], Any], within: tuple[int, ...]) -> Any:
    """`value` itself wherever nothing in it changes. A closure may hold itself, so `within` lists those entered."""
    if id(value) in within:
        return value
    inner = partial(_mapped, function=function, within=(*within, id(value)))
    parts, rebuild = _parts(value)
    if rebuild is None:
        return function(value)
    changed = [inner(part) for part in parts]
    return value if all(new is old for new, old in zip(changed, parts)) else rebuild(changed)


def _parts(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any] | None]:
    kind = type(value)
    if kind in (tuple, list):
        return list(value), kind
    if kind is dict:
        return list(value.values()), lambda items: dict(zip(value, items))
    if kind is partial:
        return [value.func, value.args, value.keywords], lambda parts: partial(
            parts[0], *parts[1], **parts[2]
        )
    if kind is MethodType:
        return [value.__self__], lambda parts: MethodType(value.__func__, parts[0])
    if kind is FunctionType and value.__closure__:
        return [_contents(cell) for cell in value.__closure__], partial(_with_contents, value)
    return [], None


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        # The variable has not been assigned yet.
        return None


def _with_contents(function: FunctionType, contents: list[Any]) -> FunctionType:
    cells = []
    for cell, value in zip(function.__closure__ or (), contents):
        cells.append(cell if value is _contents(cell) else CellType(value))
    other = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    other.__kwdefaults__ = function.__kwdefaults__
    return other
