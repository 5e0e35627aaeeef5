"""Finding everything that a model's Python can read, apart from its arguments.

The search starts at the model and goes breadth first. It takes every sublayer's attributes, and the containers and
plain objects in them. From `forward` on, it also follows the names that the code uses:

    def forward(self, x):
        return self.head.scale(x) * GAIN        the global GAIN, and the method `scale` with all that it names

Following every method of every object would lead through whole libraries. So a method waits until some function names
it. So does an attribute that is costly to watch, such as a vocabulary or a dataset that the model merely holds.
"""

import array
import ctypes
import os
import threading
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from io import IOBase
from multiprocessing.sharedctypes import SynchronizedBase
from queue import Queue
from random import Random, SystemRandom
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.optimizer.lr import LRScheduler

from anybatch.paddle._exact import _holders, _impure, _pir
from anybatch.paddle._exact._bytecode import is_user_module, names_in, sets_globals
from anybatch.paddle._exact._holders import ABSENT, CONTAINERS, Holder, MutableContainer, cell_value, items_of

TensorAttributes: TypeAlias = dict[int, frozenset[str]]
"""By a layer's identity, the attributes that each call sets to a new tensor. No trace may read their old values."""
Globals: TypeAlias = dict[str, object]

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_RANDOM_GENERATORS = (np.random.Generator, np.random.RandomState, Random)
_RAW_MEMORY = (bytearray, array.array, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
_LIBRARY_CLASSES_WITH_SETTINGS = (
    SimpleNamespace,
    Namespace,
    UserDict,
    UserList,
    ChainMap,
    Queue,
    threading.Event,
    LRScheduler,
)
_CACHED_FUNCTION: type = type(lru_cache(print))
_CALLED_BY_PYTHON = (
    "__call__",
    "__getattr__",
    "__getitem__",
    "__iter__",
    "__next__",
    "__enter__",
    "__exit__",
)
_COMPUTED_ACCESS = ("getattr", "vars", "__dict__")
_READ_BY_PADDLE = ("_sub_layers", "_parameters")

_LONG = 4096
"""A list or dict with more items is costly to watch."""
_DEEPEST = 3
"""Up to so many plain objects deep, the search takes every attribute. Further on, it takes those that are named."""


@dataclass
class Reachable:
    """What a model's Python can read."""

    tokens: list[object] = field(default_factory=list)
    """One for each item, in the order of the search: its value if it is plain, and otherwise its identity."""
    objects: dict[int, object] = field(default_factory=dict)
    """Every item that is not plain, by identity."""
    layers: dict[int, Layer] = field(default_factory=dict)
    tensors: list[paddle.Tensor] = field(default_factory=list)
    containers: list[MutableContainer] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    views: list[Collection[object] | Holder] = field(default_factory=list)
    """Live views of what the containers and the holders hold."""
    unread_containers: list[Collection[object]] = field(default_factory=list)
    """Long containers that no code names. Only their lengths are watched."""
    variables: list[tuple[Mapping[str, object], str]] = field(default_factory=list)
    """The namespace and the name of each global that the model's functions name."""
    cells: list[CellType] = field(default_factory=list)
    checksummed: list[object] = field(default_factory=list)
    """Arrays, raw memory, random generators and the environment."""
    names: set[str] = field(default_factory=lambda: {"forward", *_CALLED_BY_PYTHON})
    """The names that the model's functions use."""
    builtin_uses: list[tuple[Globals, str]] = field(default_factory=list)
    """The namespace of each function that uses the builtin `type`, `isinstance` or `open`, with that name."""
    obstacle: str | None = None
    """Why no trace could stand for a call."""


def find_reachable(roots: tuple[object, ...], tensor_attributes: TensorAttributes) -> Reachable:
    return _StateSearch(tensor_attributes).run(roots)


class _StateSearch:
    def __init__(self, tensor_attributes: TensorAttributes) -> None:
        self._found = Reachable()
        self._tensor_attributes = tensor_attributes
        self._queue: deque[tuple[object, int, str | None]] = deque()
        """Each item, its depth in plain objects, and the attribute of the user's through which code would reach it."""
        self._unnamed: dict[str, list[object]] = {}
        """Values that join the queue once a function names their attribute."""
        self._attribute_of: dict[int, str | None] = {}
        """The same attribute, for the parts of the item that is being visited, where it is not the item's own."""
        self._holds_iterator = False
        self._holds_file = False

    def run(self, roots: tuple[object, ...]) -> Reachable:
        found = self._found
        self._queue.append((roots, 0, None))
        while self._queue:
            self._visit(*self._queue.popleft())

        if not found.names.isdisjoint(_COMPUTED_ACCESS):
            # Such code can reach an attribute without naming it.
            for container in found.unread_containers:
                if id(container) not in found.objects:
                    found.tokens += map(_token, self._parts_of_container(container))
        if not found.names.isdisjoint(("environ", "getenv")):
            found.checksummed.append(os.environ)
        if self._holds_iterator and "next" in found.names:
            found.obstacle = "the model holds an iterator and calls next()"
        if self._holds_file and not found.names.isdisjoint(("read", "readline", "readlines")):
            found.obstacle = "the model holds a file and reads it"
        return found

    def _visit(self, item: object, depth: int, attribute: str | None) -> None:
        found = self._found
        if isinstance(item, _PLAIN) or id(item) in found.objects:
            found.tokens.append(_token(item))
            return
        if isinstance(item, CONTAINERS):
            found.tokens.append((type(item), len(item)))
        else:
            found.tokens.append(id(item))

        if attribute is not None and attribute not in found.names and _needs_a_name(item):
            self._unnamed.setdefault(attribute, []).append(item)
            if isinstance(item, CONTAINERS):
                found.unread_containers.append(item)
            return

        found.objects[id(item)] = item
        if isinstance(item, (Layer, FunctionType)):
            depth = 0
            attribute = None
        elif not isinstance(item, CONTAINERS):
            depth += 1
        self._attribute_of = {}
        for part in self._parts(item, depth):
            self._queue.append((part, depth, self._attribute_of.get(id(part), attribute)))

    def _parts(self, item: object, depth: int) -> list[object]:
        """Start to watch an item, and return the items that code can reach through it."""
        found = self._found
        if isinstance(item, Layer):
            return self._parts_of_layer(item)
        if isinstance(item, CONTAINERS):
            parts = self._parts_of_container(item)
            if _has_settings(item):
                parts += self._parts_of_object(item, depth)
            return parts
        if isinstance(item, FunctionType):
            return self._parts_of_function(item)
        if isinstance(item, type):
            return self._parts_of_class(item)
        if isinstance(item, _CACHED_FUNCTION):
            return [vars(item)["__wrapped__"], *self._watch(_holders.CachedTensors(item))]
        if isinstance(item, ContextVar):
            return self._watch(_holders.CurrentValues(lambda: [item.get(ABSENT)]))
        if type(item) is threading.local:
            return self._watch(_holders.CurrentValues(lambda: items_of(vars(item))))

        if isinstance(item, paddle.Tensor):
            found.tensors.append(item)
        elif isinstance(item, SystemRandom):
            found.obstacle = "the model draws from SystemRandom"
        elif _impure.is_clock(item):
            found.obstacle = "the model reads the clock"
        elif isinstance(item, (np.ndarray, *_RANDOM_GENERATORS, *_RAW_MEMORY)):
            found.checksummed.append(item)
        elif _has_settings(item):
            return self._parts_of_object(item, depth)
        elif isinstance(item, IOBase):
            self._holds_file |= depth == 1
        elif isinstance(item, Iterator):
            self._holds_iterator |= depth == 1
        else:
            return _wrapped_by(item)
        return []

    def _parts_of_layer(self, layer: Layer) -> list[object]:
        self._found.layers[id(layer)] = layer
        self._watch_attributes(layer)
        buffers, buffer_names = _pir.buffers_of(layer)
        left_out = self._tensor_attributes.get(id(layer), ())
        watched_buffers = _holders.OtherBuffers(buffers, left_out) if left_out else buffers.values()
        self._found.containers.append(buffers)
        self._found.views.append(watched_buffers)

        parts: list[object] = list(type(layer).__mro__)
        for value in vars(layer).values():
            if value is not buffers and value is not buffer_names:
                parts.append(value)
        return [*parts, *watched_buffers]

    def _parts_of_object(self, item: object, depth: int) -> list[object]:
        parts: list[object] = [type(item)]
        if _holders.slot_names(type(item)):
            parts += self._watch(_holders.Slots(item))
        if type(item).__dictoffset__ == 0:
            return parts
        self._watch_attributes(item)
        attributes = vars(item)
        if depth > _DEEPEST:
            return parts + self._named(attributes.items())
        self._found.views.append(attributes.keys())
        return [*parts, *items_of(attributes)]

    def _parts_of_container(self, container: Collection[object]) -> list[object]:
        if isinstance(container, dict):
            self._found.containers.append(container)
            self._found.views.append(container.values())
            if container:
                self._found.views.append(container.keys())
        elif isinstance(container, (list, set, deque)):
            self._found.containers.append(container)
            self._found.views.append(container)
        return list(items_of(container))

    def _parts_of_class(self, kind: type) -> list[object]:
        if not is_user_module(kind.__module__):
            if "forward" not in vars(kind):
                return []
            self._found.variables.append((vars(kind), "forward"))
            return [vars(kind)["forward"]]
        self._watch(_holders.ClassAttributes(kind))
        attributes = []
        for name, value in vars(kind).items():
            if name in _CALLED_BY_PYTHON or not name.startswith("__"):
                attributes.append((name, value))
        self._note_attributes(attributes)
        return [*kind.__bases__, *self._named(attributes)]

    def _parts_of_function(self, function: FunctionType) -> list[object]:
        found = self._found
        cells = function.__closure__ or ()
        parts = [cell_value(cell) for cell in cells]
        if not is_user_module(function.__globals__.get("__name__")):
            # A decorator of Paddle's, such as `no_grad`, holds the user's function.
            return [part for part in parts if isinstance(part, FunctionType)]

        found.cells.extend(cells)
        names = names_in(function.__code__)
        found.names.update(names)
        for name in names:
            for value in self._unnamed.pop(name, ()):
                self._queue.append((value, _DEEPEST, None))
            if name in ("type", "isinstance", "open"):
                found.builtin_uses.append((function.__globals__, name))
        if _impure.may_read_the_date(names):
            found.obstacle = f"{function.__qualname__} reads the clock"
        if vars(function):
            parts.append(vars(function))
        return [*parts, *self._globals_of(function, names), function.__defaults__, function.__kwdefaults__]

    def _globals_of(self, function: FunctionType, names: list[str]) -> list[object]:
        """The globals that a function names, in its own module and in the user's modules that it names."""
        values: list[object] = []
        may_add_globals = sets_globals(function.__code__)
        namespaces = [function.__globals__]
        for namespace in namespaces:
            for name in names:
                value = namespace.get(name, ABSENT)
                if value is ABSENT and not may_add_globals:
                    continue
                self._found.variables.append((namespace, name))
                if _impure.is_draw(value) or _impure.is_clock(value):
                    # A trace replaces this variable, and so finds out whether the model calls it.
                    values.append(id(value))
                else:
                    values.append(value)
                if isinstance(value, ModuleType) and is_user_module(value.__name__):
                    is_new = all(vars(value) is not known for known in namespaces)
                    if is_new:
                        namespaces.append(vars(value))
        return values

    def _watch(self, holder: Holder) -> list[object]:
        self._found.holders.append(holder)
        self._found.views.append(holder)
        return list(holder)

    def _watch_attributes(self, item: object) -> None:
        attributes = vars(item)
        self._found.containers.append(attributes)
        self._found.views.append(attributes.values())
        # A library reads its own attributes, and its code is not searched for names.
        if not isinstance(item, _LIBRARY_CLASSES_WITH_SETTINGS):
            self._note_attributes(attributes.items())

    def _note_attributes(self, attributes: Iterable[tuple[str, object]]) -> None:
        for name, value in attributes:
            has_two_names = id(value) in self._attribute_of
            self._attribute_of[id(value)] = None if has_two_names or name in _READ_BY_PADDLE else name

    def _named(self, attributes: Iterable[tuple[str, object]]) -> list[object]:
        """The plain values and containers, and whatever else the code so far names. The rest waits for its name."""
        parts = []
        for name, value in attributes:
            if name in self._found.names or isinstance(value, (*_PLAIN, *CONTAINERS)):
                parts.append(value)
            else:
                self._unnamed.setdefault(name, []).append(value)
        return parts


def _token(item: object) -> object:
    if isinstance(item, _PLAIN):
        return type(item), item
    return id(item)


def _needs_a_name(item: object) -> bool:
    """Whether an item counts only if code names it, since it is costly to watch or changes by itself."""
    if isinstance(item, CONTAINERS):
        return len(item) > _LONG
    return isinstance(
        item, (*_RAW_MEMORY, SynchronizedBase, ContextVar, threading.local)
    ) or _impure.is_clock(item)


def _has_settings(item: object) -> bool:
    """Other objects of the standard library, such as loggers, change by themselves and decide no result."""
    if isinstance(item, _LIBRARY_CLASSES_WITH_SETTINGS):
        return True
    return is_user_module(type(item).__module__) and not isinstance(item, ModuleType)


def _wrapped_by(item: Any) -> list[object]:
    """The functions and objects that a method, a property, a partial or a shared value stands for."""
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
    if isinstance(item, SynchronizedBase):
        return [item.get_obj()]
    return []
