"""What a model's Python can read, apart from its arguments. A trace serves for as long as this stays the same.

That is every sublayer's attributes, the plain containers and objects in them, and the variables, methods and class
attributes that the model's own functions name, beginning with `forward`.
A tensor counts with its identity, shape and type, but not with its values, which each call reads anew.

Finding all this takes many milliseconds, so it is done once, and leaves a live view of each container. A later call
only compares what the views hold with what they held.
"""

import os
import pickle
import zlib
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import cached_property, lru_cache, partial
from io import IOBase
from itertools import chain
from operator import attrgetter, is_
from queue import Queue
from random import Random, SystemRandom
from threading import Event
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.optimizer.lr import LRScheduler

from anybatch.paddle._exact import _code, _holders, _pir
from anybatch.paddle._exact._code import is_the_users
from anybatch.paddle._exact._draws import is_draw
from anybatch.paddle._exact._holders import ABSENT, CONTAINERS, in_cell, items_of

Kept = dict[int, frozenset[str]]
"""By a layer's identity, its attributes that each call sets to a new tensor. No trace may read their old ones."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_LONGEST = 4096
"""A longer list or dict, such as a vocabulary, counts with its length alone."""
_DEEPEST = 3
"""How many plain objects deep the search takes every attribute. Further on, it takes those that some code names."""
_WITH_SETTINGS = (SimpleNamespace, Namespace, UserDict, UserList, ChainMap, Queue, Event, LRScheduler)
_CALLED_BY_PYTHON = (
    "__call__",
    "__getattr__",
    "__getitem__",
    "__iter__",
    "__next__",
    "__enter__",
    "__exit__",
)
_CACHED_FUNCTION = type(lru_cache(print))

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
        self.variables: list[tuple[Any, str]] = []
        """The namespace and the name of each global that the model's functions name."""
        self._holders: list[_holders.Holder] = []
        self._cells: list[CellType] = []
        self._tensors: list[Any] = []
        self._summed: list[Any] = []
        """Arrays, random generators and the environment, which count with a checksum."""
        self._seen: dict[int, Any] = {}
        self._waiting = deque([(model, 0)])
        self._names = {"forward", *_CALLED_BY_PYTHON}
        self._unnamed: dict[str, list[Any]] = {}
        """Attributes that join the search once a function names them."""
        self._has_iterator = False
        self.obstacle: str | None = None
        """Why no trace could stand for a call."""
        self._key = tuple(self._search())
        if not self._names.isdisjoint(("environ", "getenv")):
            self._summed.append(os.environ)
        if self._has_iterator and "next" in self._names:
            self.obstacle = "the model holds an iterator and calls next()"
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
        is_spoilt = partial(_holders.holds_stand_in, known=self._seen)
        for container, copy in zip(self._containers, self._copies):
            if not any(map(is_spoilt, list(items_of(container)))):
                continue
            container.clear()
            if isinstance(container, (dict, set)):
                container.update(copy)
            else:
                container.extend(copy)
        for holder in self._holders:
            holder.clean(is_spoilt)
        values = iter(self._contents)
        for (namespace, name), value in zip(self.variables, values):
            if is_spoilt(namespace.get(name)):
                namespace[name] = value
                if value is ABSENT:
                    del namespace[name]
        for cell, value in zip(self._cells, values):
            if is_spoilt(in_cell(cell)):
                cell.cell_contents = None if value is ABSENT else value

    def what_has_changed(self) -> str:
        """For a message."""
        owners = {id(vars(layer)): layer for layer in self.layers.values()}
        for container, copy in zip(self._containers, self._copies):
            for name, value in container.items() if id(container) in owners else ():
                is_same = copy.get(name) is value and not self._has_grown(value)
                if not is_same:
                    return f"the attribute {name!r} of {type(owners[id(container)]).__name__}"
        for (namespace, name), value in zip(self.variables, self._contents):
            if namespace.get(name, ABSENT) is not value or self._has_grown(value):
                return f"the variable {name!r}"
        return "something that the model can read"

    def _has_grown(self, item: Any) -> bool:
        return any(own is item and len(own) != len(copy) for own, copy in zip(self._containers, self._copies))

    def _read_contents(self) -> list[Any]:
        contents = [namespace.get(name, ABSENT) for namespace, name in self.variables]
        contents.extend(map(in_cell, self._cells))
        contents.extend(chain.from_iterable(self._views))
        return contents

    def _measure(self) -> tuple[list[Any], ...]:
        lengths = list(map(len, chain(self._views, self._long)))
        return lengths, list(map(_describe_tensor, self._tensors)), list(map(_checksum, self._summed))

    def _search(self) -> Iterator[object]:
        """A token for everything that can be reached: its value if it is plain, and else its identity."""
        while self._waiting:
            item, depth = self._waiting.popleft()
            if isinstance(item, _PLAIN):
                yield type(item), item
                continue
            if id(item) in self._seen:
                yield id(item)
                continue
            self._seen[id(item)] = item
            is_container = isinstance(item, CONTAINERS)
            yield (type(item), len(item)) if is_container else id(item)
            if isinstance(item, (Layer, FunctionType)):
                depth = 0
            elif not is_container:
                depth += 1
            self._waiting.extend((part, depth) for part in self._parts(item, depth))

    def _parts(self, item: Any, depth: int) -> list[Any]:
        if isinstance(item, Layer):
            self.layers[id(item)] = item
            return self._parts_of_layer(item)
        if isinstance(item, CONTAINERS):
            parts = self._parts_of_container(item)
            return parts + self._parts_of_object(item, depth) if _has_settings(item) else parts
        if isinstance(item, paddle.Tensor):
            self._tensors.append(item)
        elif isinstance(item, SystemRandom):
            self.obstacle = "the model draws from SystemRandom"
        elif isinstance(item, (np.ndarray, np.random.Generator, np.random.RandomState, Random)):
            self._summed.append(item)
        elif isinstance(item, FunctionType):
            return self._parts_of_function(item)
        elif isinstance(item, type):
            return self._parts_of_class(item)
        elif isinstance(item, _CACHED_FUNCTION):
            return [item.__wrapped__, *self._watch(_holders.CachedTensors(item))]
        elif _has_settings(item):
            return self._parts_of_object(item, depth)
        elif isinstance(item, Iterator):
            self._has_iterator |= depth == 1 and not isinstance(item, IOBase)
        else:
            return _wrapped_by(item)
        return []

    def _watch(self, holder: _holders.Holder) -> list[Any]:
        self._holders.append(holder)
        self._views.append(holder)
        return list(holder)

    def _named(self, attributes: Iterable[tuple[str, Any]]) -> list[Any]:
        """Those that the code so far may use. Following every method of every object would lead through libraries."""
        parts = []
        for name, value in attributes:
            if name in self._names or isinstance(value, (*_PLAIN, *CONTAINERS)):
                parts.append(value)
            else:
                self._unnamed.setdefault(name, []).append(value)
        return parts

    def _parts_of_class(self, kind: type) -> list[Any]:
        if not is_the_users(kind.__module__):
            if "forward" not in vars(kind):
                return []
            self.variables.append((vars(kind), "forward"))
            return [kind.forward]  # type: ignore[attr-defined]
        self._watch(_holders.ClassAttributes(kind))
        attributes = [(name, value) for name, value in vars(kind).items() if _is_model_code(name)]
        return [*kind.__bases__, *self._named(attributes)]

    def _parts_of_object(self, item: Any, depth: int) -> list[Any]:
        parts: list[Any] = [type(item)]
        if _holders.slots_of(type(item)):
            parts += self._watch(_holders.Slots(item))
        if type(item).__dictoffset__ == 0:
            return parts
        if depth <= _DEEPEST:
            return [*parts, vars(item)]
        self._containers.append(vars(item))
        self._views.append(vars(item).values())
        return parts + self._named(vars(item).items())

    def _parts_of_layer(self, layer: Layer) -> list[Any]:
        self._containers.append(vars(layer))
        self._views.append(vars(layer).values())
        buffers, names = _pir.buffers_of(layer)
        self._containers.append(buffers)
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
        return list(items_of(container))

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        cells = function.__closure__ or ()
        # A decorator of Paddle's, such as `no_grad`, holds the user's function.
        parts = [in_cell(cell) for cell in cells]
        if not is_the_users(function.__globals__.get("__name__")):
            return [part for part in parts if isinstance(part, FunctionType)]
        if _code.compares_type_with_tensor(function.__code__):
            self.obstacle = f"{function.__qualname__} compares type(x) with Tensor. Use isinstance"
        self._cells.extend(cells)
        names = _code.names_in(function.__code__)
        self._names.update(names)
        for name in names:
            self._waiting.extend((value, _DEEPEST) for value in self._unnamed.pop(name, ()))
        if vars(function):
            parts.append(vars(function))
        return [*parts, *self._globals_of(function, names), function.__defaults__, function.__kwdefaults__]

    def _globals_of(self, function: FunctionType, names: list[str]) -> list[Any]:
        """With the variables of the user's modules that it may reach through them."""
        values = []
        namespaces = [function.__globals__]
        may_add = _code.sets_globals(function.__code__)
        for namespace in namespaces:
            for name in names:
                value = namespace.get(name, ABSENT)
                if value is ABSENT and not may_add:
                    continue
                self.variables.append((namespace, name))
                # A trace replaces this variable, so the generator behind it need not stand still.
                values.append(id(value) if is_draw(value) else value)
                is_module = isinstance(value, ModuleType) and is_the_users(value.__name__)
                if is_module and not any(vars(value) is own for own in namespaces):
                    namespaces.append(vars(value))
        return values


class _Others:
    """A live view of a layer's buffers without some of them."""

    def __init__(self, buffers: dict[str, Any], left_out: Collection[str]) -> None:
        self._buffers = buffers
        self.left_out = left_out

    def __iter__(self) -> Iterator[Any]:
        return (tensor for name, tensor in self._buffers.items() if name not in self.left_out)

    def __len__(self) -> int:
        return len(list(iter(self)))


def _wrapped_by(item: Any) -> list[Any]:
    """The functions and objects that a method, a property or a partial stands for."""
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, BuiltinMethodType):
        return [item.__self__]
    if isinstance(item, (staticmethod, classmethod)):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, cached_property):
        return [item.func]
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    return []


def _is_model_code(name: str) -> bool:
    """Whether a call of the model may use this attribute of a class."""
    return name in _CALLED_BY_PYTHON or not name.startswith("__")


def _has_settings(item: Any) -> bool:
    """Other objects of the standard library, such as loggers, change by themselves and decide no result."""
    if isinstance(item, _WITH_SETTINGS):
        return True
    return is_the_users(type(item).__module__) and not isinstance(item, ModuleType)


def _checksum(item: Any) -> Hashable:
    if item is os.environ:
        return hash(tuple(item.items()))
    if isinstance(item, np.ndarray):
        return item.shape, item.dtype, zlib.crc32(item.tobytes())
    return zlib.crc32(pickle.dumps(item))
