"""Finds the transforms and the random generators that a dataset holds, and puts their state back after a scan.

A dataset may keep its transforms anywhere, so every callable that can be reached from it counts as a step. A step
in a list that public attributes lead to also gets source code for that list, so that a fix can add to it:

    >>> from types import SimpleNamespace
    >>> def flip(image): ...
    >>> print(*TransformPipeline(SimpleNamespace(transforms=[flip])).steps)
    flip (dataset.transforms[0])

Objects are only read, and none is called.
"""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from anybatch._core import preserved_random_state

_MOST_OBJECTS = 5000
_LONGEST_PIPELINE = 100
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, type, ModuleType, BuiltinFunctionType)


@dataclass(frozen=True)
class TransformStep:
    """A callable that the dataset holds. `position` is its place in a list, if it is in one."""

    call: object
    position: int | None
    list_source: str | None
    """Source code for that list, where it is an attribute that public names lead to."""

    @property
    def function(self) -> object:
        call = self.call.func if isinstance(self.call, partial) else self.call
        return call.__func__ if isinstance(call, MethodType) else call

    @property
    def name(self) -> str:
        function = self.function
        return str(function.__name__ if isinstance(function, FunctionType) else type(function).__name__)

    @property
    def library(self) -> str:
        return str(type(self.call).__module__)

    def __str__(self) -> str:
        if self.list_source is not None:
            return f"{self.name} ({self.list_source}[{self.position}])"
        return self.name if self.position is None else f"{self.name} (step {self.position} of its list)"


class _HeldObject(NamedTuple):
    """An object that can be reached from the dataset. `source` is an expression for it, if there is a public one."""

    value: object
    source: str | None = None
    position: int | None = None
    list_source: str | None = None


class TransformPipeline:
    """What can be reached from a dataset through attributes, short lists, and the names that its code uses."""

    def __init__(self, dataset: object) -> None:
        self.steps: list[TransformStep] = []
        self._generators: list[object] = []
        queue = deque([_HeldObject(dataset, "dataset")])
        for method in ("__getitem__", "__iter__"):
            queue.extend(map(_HeldObject, _used_by(getattr(type(dataset), method, None))))
        visited: dict[int, object] = {}  # It holds the objects, so that no id is reused.
        while queue and len(visited) < _MOST_OBJECTS:
            value, source, position, list_source = queue.popleft()
            is_new = id(value) not in visited
            if isinstance(value, _PLAIN) or (not is_new and position is None):
                continue
            if callable(value) and value is not dataset:
                self.steps.append(TransformStep(value, position, list_source))
            if not is_new:
                continue
            visited[id(value)] = value
            if _restorer(value):
                self._generators.append(value)
            else:
                queue.extend(_parts(value, source))

    @contextmanager
    def preserved_state(self) -> Iterator[None]:
        """Put back every random generator, and whatever the transforms store on themselves."""
        with ExitStack() as stack:
            stack.enter_context(preserved_random_state())
            for restore in filter(None, map(_restorer, self._generators)):
                stack.callback(restore)
            for step in self.steps:
                attributes = getattr(step.call, "__dict__", None)
                if step.position is not None and type(attributes) is dict:
                    stack.callback(_restore_attributes, attributes, dict(attributes))
            yield


def _restore_attributes(attributes: dict[str, object], saved: dict[str, object]) -> None:
    attributes.update(saved)
    for name in attributes.keys() - saved.keys():
        del attributes[name]


def _restorer(value: Any) -> Callable[[], object] | None:
    """For a random generator, a function that brings back its present state."""
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.RandomState) or (torch and type(value) is torch.Generator):
        return partial(value.set_state, value.get_state())
    return None


def _parts(value: object, source: str | None) -> Iterator[_HeldObject]:
    """What `value` holds. A long list or dict is data, and is not entered."""
    if isinstance(value, (list, tuple, dict)) and len(value) > _LONGEST_PIPELINE:
        return
    if isinstance(value, (list, tuple)):
        is_attribute = source and not source.endswith("]") and source != "dataset"
        for position, item in enumerate(value):
            item_source = f"{source}[{position}]" if source else None
            yield _HeldObject(item, item_source, position, source if is_attribute else None)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                yield _HeldObject(item)
                continue
            item_source = f"{source}[{key!r}]" if source else None
            # The steps of a torch.nn.Sequential are kept under "0", "1" and so on.
            yield _HeldObject(item, item_source, int(key) if key.isdecimal() else None)
    elif isinstance(value, (FunctionType, MethodType, partial)):
        yield from map(_HeldObject, _used_by(value))
    elif type(getattr(value, "__dict__", None)) is dict:
        yield from _attributes(value, source)


def _attributes(owner: object, source: str | None) -> Iterator[_HeldObject]:
    # MONAI's transforms share one generator, which their base class holds.
    for base in type(owner).__mro__[:-1]:
        for value in vars(base).values():
            if isinstance(value, (list, random.Random, np.random.RandomState, np.random.Generator)):
                yield _HeldObject(value)
    for name, value in vars(owner).items():
        is_public = source and name.isidentifier() and not name.startswith("_")
        yield _HeldObject(value, f"{source}.{name}" if is_public else None)


def _used_by(function: object) -> list[object]:
    """The objects that a function takes from its module or its closure, other functions aside."""
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values(), *_used_by(function.func)]
    if isinstance(function, MethodType):
        function = function.__func__
    if not isinstance(function, FunctionType):
        return []
    names = list(function.__code__.co_names)
    for constant in function.__code__.co_consts:
        names += getattr(constant, "co_names", ())  # Those of comprehensions and inner functions.
    used = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            used.append(cell.cell_contents)
    return [value for value in used if not isinstance(value, FunctionType)]
