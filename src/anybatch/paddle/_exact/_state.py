"""What a model's Python can read, apart from its arguments. A trace serves for as long as this stays the same.

That is every sublayer's attributes, the plain containers and objects in them, and the variables and class attributes
that the model's own functions name. A tensor counts with its identity, shape and type, but not with its values,
which each call reads anew.

Finding all this takes many milliseconds, so it is done once, and leaves a live view of each container. A later call
only compares what the views hold with what they held.
"""

import pickle
import sys
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from random import Random
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from anybatch.paddle._exact import _pir

Kept = dict[int, frozenset[str]]
"""By a layer's identity, its attributes that each call sets to a new tensor. No trace may read their old ones."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_LONGEST = 4096
"""A longer list or dict, such as a vocabulary, counts with its length alone."""
_DEEPEST = 3
"""How many plain objects deep the search goes from a layer or a function."""
_ABSENT = object()

_describe_tensor = attrgetter("shape", "dtype", "stop_gradient")


class State:
    """Equal to another if the model's Python would do the same in both."""

    def __init__(self, model: Any, kept: Kept) -> None:
        self._kept = kept
        self.layers: dict[int, Layer] = {}
        """By identity."""
        self._containers: list[Any] = []
        self._views: list[Any] = []
        self._long: list[Collection[Any]] = []
        self._variables: list[tuple[dict[str, Any], str]] = []
        self._cells: list[CellType] = []
        self._tensors: list[Any] = []
        self._summed: list[Any] = []
        """Arrays and random generators, which count with a checksum."""
        self._seen: dict[int, Any] = {}
        self._key = tuple(self._search(model))
        self._copies = [container.copy() for container in self._containers]
        self._contents = self._read_contents()
        self._measures = self._measure()
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._key == other._key and self._measures == other._measures

    def is_current(self) -> bool:
        return self._measure() == self._measures and all(map(is_, self._read_contents(), self._contents))

    def remove_stand_ins(self) -> None:
        """Put back each container and variable in which a trace has left a value of its program."""
        for container, copy in zip(self._containers, self._copies):
            if not _holds_stand_in(list(_items(container)), self._seen):
                continue
            container.clear()
            if isinstance(container, (dict, set)):
                container.update(copy)
            else:
                container.extend(copy)
        values = iter(self._contents)
        for (namespace, name), value in zip(self._variables, values):
            if _holds_stand_in(namespace.get(name), self._seen):
                namespace[name] = value
        for cell, value in zip(self._cells, values):
            if _holds_stand_in(_in_cell(cell), self._seen):
                cell.cell_contents = None if value is _ABSENT else value

    def what_has_changed(self) -> str:
        """For a message."""
        owners = {id(vars(layer)): layer for layer in self.layers.values()}
        for container, copy in zip(self._containers, self._copies):
            for name, value in container.items() if id(container) in owners else ():
                is_same = copy.get(name) is value and not self._has_grown(value)
                if not is_same:
                    return f"the attribute {name!r} of {type(owners[id(container)]).__name__}"
        for (namespace, name), value in zip(self._variables, self._contents):
            if namespace.get(name) is not value or self._has_grown(value):
                return f"the variable {name!r}"
        return "something that the model can read"

    def _has_grown(self, item: Any) -> bool:
        return any(own is item and len(own) != len(copy) for own, copy in zip(self._containers, self._copies))

    def _read_contents(self) -> list[Any]:
        contents = [namespace.get(name, _ABSENT) for namespace, name in self._variables]
        contents.extend(map(_in_cell, self._cells))
        contents.extend(chain.from_iterable(self._views))
        return contents

    def _measure(self) -> tuple[list[Any], ...]:
        lengths = list(map(len, chain(self._views, self._long)))
        return lengths, list(map(_describe_tensor, self._tensors)), list(map(_checksum, self._summed))

    def _search(self, model: Any) -> Iterator[object]:
        """A token for everything that can be reached: its value if it is plain, and else its identity."""
        waiting = deque([(model, 0)])
        while waiting:
            item, depth = waiting.popleft()
            if isinstance(item, _PLAIN):
                yield type(item), item
                continue
            if id(item) in self._seen:
                yield id(item)
                continue
            self._seen[id(item)] = item
            is_container = isinstance(item, (dict, list, tuple, set, deque))
            yield (type(item), len(item)) if is_container else id(item)
            if isinstance(item, (Layer, FunctionType)):
                depth = 0
            elif not is_container:
                depth += 1
            waiting.extend((part, depth) for part in self._parts(item, depth))

    def _parts(self, item: Any, depth: int) -> list[Any]:
        if isinstance(item, Layer):
            self.layers[id(item)] = item
            return self._parts_of_layer(item)
        if isinstance(item, (dict, list, tuple, set, deque)):
            return self._parts_of_container(item)
        if isinstance(item, paddle.Tensor):
            self._tensors.append(item)
        elif isinstance(item, (np.ndarray, np.random.Generator, np.random.RandomState, Random)):
            self._summed.append(item)
        elif isinstance(item, FunctionType):
            return self._parts_of_function(item)
        elif isinstance(item, MethodType):
            return [item.__self__, item.__func__]
        elif isinstance(item, partial):
            return [item.func, item.args, item.keywords]
        elif isinstance(item, type):
            if _is_the_users(item.__module__):
                self._views.append(vars(item).values())
                return [value for name, value in vars(item).items() if _is_model_code(name)]
        elif depth <= _DEEPEST and not isinstance(item, ModuleType) and _has_settings(item):
            return [vars(item), type(item)] if callable(item) else [vars(item)]
        return []

    def _parts_of_layer(self, layer: Layer) -> list[Any]:
        self._containers.append(vars(layer))
        self._views.append(vars(layer).values())
        buffers, names = _pir.buffers_of(layer)
        others = _Others(buffers, self._kept.get(id(layer), ()))
        self._views.append(others if others.left_out else buffers.values())
        attributes = [value for value in vars(layer).values() if value is not buffers and value is not names]
        return [*type(layer).__mro__, *attributes, *others]

    def _parts_of_container(self, container: Any) -> list[Any]:
        if len(container) > _LONGEST:
            self._long.append(container)
            return []
        if isinstance(container, dict):
            self._containers.append(container)
            self._views.append(container.values())
            if container:
                self._views.append(container.keys())
        elif not isinstance(container, tuple):
            self._containers.append(container)
            self._views.append(container)
        return list(_items(container))

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        cells = function.__closure__ or ()
        # A decorator of Paddle's, such as `no_grad`, holds the user's function.
        parts = [_in_cell(cell) for cell in cells]
        if not _is_the_users(function.__globals__.get("__name__")):
            return [part for part in parts if isinstance(part, FunctionType)]
        self._cells.extend(cells)
        names = list(dict.fromkeys(_names_in(function.__code__)))
        namespaces = [function.__globals__]
        for name in names:
            module = function.__globals__.get(name)
            if isinstance(module, ModuleType) and _is_the_users(module.__name__):
                namespaces.append(vars(module))
        for namespace in namespaces:
            for name in names:
                if name in namespace:
                    self._variables.append((namespace, name))
                    parts.append(namespace[name])
        return [*parts, function.__defaults__]


class _Others:
    """A live view of a layer's buffers without some of them."""

    def __init__(self, buffers: dict[str, Any], left_out: Collection[str]) -> None:
        self._buffers = buffers
        self.left_out = left_out

    def __iter__(self) -> Iterator[Any]:
        return (tensor for name, tensor in self._buffers.items() if name not in self.left_out)

    def __len__(self) -> int:
        return len(list(iter(self)))


def _items(container: Any) -> Iterator[Any]:
    return chain(container, container.values()) if isinstance(container, dict) else iter(container)


def _holds_stand_in(item: Any, known: Collection[int], depth: int = 0) -> bool:
    """Objects that were known before are looked at in their own turn."""
    if isinstance(item, _pir.Value):
        return True
    if id(item) in known or depth > _DEEPEST:
        return False
    parts = _items(item) if isinstance(item, (dict, list, tuple, set, deque)) else ()
    return any(_holds_stand_in(part, known, depth + 1) for part in parts)


def _in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_the_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("paddle", "numpy", "anybatch")


def _is_model_code(name: str) -> bool:
    """Whether a call of the model may use this attribute of a class."""
    return name == "__call__" or not name.startswith("__")


def _has_settings(item: Any) -> bool:
    """Objects of the standard library, such as loggers, change by themselves and decide no result."""
    if isinstance(item, (SimpleNamespace, Namespace)):
        return True
    return _is_the_users(type(item).__module__) and type(item).__dictoffset__ != 0


def _checksum(item: Any) -> Hashable:
    """Of an array or a random generator."""
    if isinstance(item, np.ndarray):
        return item.shape, item.dtype, zlib.crc32(item.tobytes())
    return zlib.crc32(pickle.dumps(item))
