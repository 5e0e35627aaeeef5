"""Detecting whether a submodule has any effect beside its output, which would keep it from running again.

The answer only chooses between two routes with the same result: running that submodule again, or its caller. Nothing
is written or undone. Every call compares a module's own attributes before and after its run. `ModuleState` looks
further, and is used only after samples have taken different paths.
"""

import operator
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from anybatch._core import Tree
from anybatch.torch._exact._nested import IMMUTABLE_TYPES, are_identical

_DEPTH = 3
_ARGUMENT_NESTING = 2
"""Each argument lies two containers deep in `(args, kwargs)`."""
_CONTAINERS = (dict, list, tuple, set, deque)


@lru_cache(maxsize=1024)
def is_builtin_layer(kind: type) -> bool:
    """Whether it is one of PyTorch's own layers, which neither change themselves nor make random choices."""
    return kind.__module__.startswith("torch.nn.modules.") and not issubclass(kind, nn.Sequential)


def attributes_of(module: nn.Module) -> list[object]:
    """A module's attributes, and the lengths of those that are lists or dicts."""
    values = list(module.__dict__.values())
    return values + [len(value) for value in values if type(value) is list or type(value) is dict]


def contents_of(arguments: Iterable[object]) -> list[object]:
    """What the lists and dicts among some arguments hold."""
    values: list[object] = []
    for argument in arguments:
        if type(argument) is not Tensor and issubclass(type(argument), _CONTAINERS):
            items = _items(argument)
            values += [len(items), *items, *contents_of(items)]
    return values


def are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two snapshots hold the same objects, or equal immutable values."""
    if len(first) != len(second):
        return False
    return all(map(operator.is_, first, second)) or all(map(_is_same, first, second))


def _is_same(a: object, b: object) -> bool:
    return a is b or (any(type(a) is kind for kind in IMMUTABLE_TYPES) and are_identical(a, b))


def _items(container: Any) -> list[object]:
    """A container's values, read through the built-in type, since a subclass's own methods may do anything."""
    for kind in _CONTAINERS:
        if issubclass(type(container), kind):
            iterate = dict.values if kind is dict else kind.__iter__
            return list(iterate(container))
    return []


class ModuleState:
    """A snapshot of where a run could leave a value: attributes, classes, arguments, closures and globals."""

    def __init__(self, module: nn.Module, callers: Iterable[nn.Module], arguments: Tree = ()) -> None:
        self._values: list[object] = []
        self._seen: set[int] = set()
        self._add(arguments, _DEPTH + _ARGUMENT_NESTING)
        for part in dict.fromkeys([*module.modules(), *callers]):
            for value in list(vars(part).values()):
                self._add(value, _DEPTH, is_attribute=True)
            for kind in type(part).__mro__:
                if id(kind) not in self._seen and not kind.__module__.startswith(("torch.", "builtins")):
                    self._seen.add(id(kind))
                    for value in list(vars(kind).values()):
                        self._add(value, _DEPTH, is_attribute=True)

    def is_same_as(self, other: "ModuleState") -> bool:
        return are_same(self._values, other._values)

    def _add(self, value: object, depth: int, *, is_attribute: bool = False) -> None:
        is_container = issubclass(type(value), _CONTAINERS)
        items = _items(value) if is_container else []
        self._values.append(len(items) if is_container else value)
        if not depth or isinstance(value, (Tensor, nn.Module, ModuleType, *IMMUTABLE_TYPES)):
            return
        if is_container:
            for item in items:
                self._add(item, depth - 1)
        elif isinstance(value, type):
            self._values += [item for item in list(vars(value).values()) if isinstance(item, IMMUTABLE_TYPES)]
        elif not isinstance(value, FunctionType):
            attributes = getattr(value, "__dict__", None)
            self._add(attributes if type(attributes) is dict else None, depth)
        elif is_attribute:
            self._add_closure_and_globals(value, depth)

    def _add_closure_and_globals(self, function: FunctionType, depth: int) -> None:
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                contents = cell.cell_contents
                self._add(contents, depth - 1)
                if isinstance(contents, nn.Module):
                    self._values += attributes_of(contents)
        is_library = str(function.__module__).startswith("torch.")
        if id(function.__globals__) not in self._seen and not is_library:
            self._seen.add(id(function.__globals__))
            self._add(function.__globals__, depth)
