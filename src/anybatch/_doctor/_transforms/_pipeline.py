"""The transforms and random generators that a dataset holds, and putting them back as they were."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from anybatch._core import preserved_random_state

_MOST_OBJECTS = 5000
_LONGEST_PIPELINE = 100
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, type, ModuleType, BuiltinFunctionType)


@dataclass(frozen=True)
class TransformStep:
    """A callable that the dataset holds. `position` is its place in a list, if it is in one."""

    call: Any
    position: int | None
    home: str | None
    """Source code for that list, where it is an attribute that public names lead to."""

    @property
    def function(self) -> Any:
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
        if self.home is not None:
            return f"{self.name} ({self.home}[{self.position}])"
        return self.name if self.position is None else f"{self.name} (step {self.position} of its list)"


class TransformPipeline:
    """What can be reached from a dataset through attributes, short lists, and the names its code uses."""

    def __init__(self, dataset: Any) -> None:
        self.steps: list[TransformStep] = []
        self._generators: list[Any] = []
        readers = [getattr(type(dataset), name, None) for name in ("__getitem__", "__iter__")]
        queue: deque[tuple[Any, str | None, int | None, str | None]] = deque()
        queue.append((dataset, "dataset", None, None))
        queue.extend((used, None, None, None) for reader in readers for used in _used_by(reader))
        visited: dict[int, Any] = {}
        while queue and len(visited) < _MOST_OBJECTS:
            node, source, position, home = queue.popleft()
            if isinstance(node, _PLAIN) or (id(node) in visited and position is None):
                continue
            if callable(node) and node is not dataset:
                self.steps.append(TransformStep(node, position, home))
            if id(node) in visited:
                continue
            visited[id(node)] = node
            if _restorer(node):
                self._generators.append(node)
            else:
                queue.extend(_parts(node, source))

    @contextmanager
    def preserved_state(self) -> Iterator[None]:
        """Put back every random generator, and whatever the transforms store on themselves."""
        with ExitStack() as restore:
            restore.enter_context(preserved_random_state())
            for generator in self._generators:
                restore.callback(_restorer(generator) or (lambda: None))
            for step in self.steps:
                if step.position is not None and type(state := getattr(step.call, "__dict__", None)) is dict:
                    restore.callback(_refill, state, dict(state))
            yield


def _refill(state: dict[str, Any], saved: dict[str, Any]) -> None:
    state.update(saved)
    for name in state.keys() - saved.keys():
        del state[name]


def _restorer(node: Any) -> Callable[[], Any] | None:
    """For a random generator, a function that brings back its present state."""
    if isinstance(node, np.random.Generator):
        return partial(setattr, node.bit_generator, "state", node.bit_generator.state)
    if isinstance(node, random.Random) and not isinstance(node, random.SystemRandom):
        return partial(node.setstate, node.getstate())
    torch = sys.modules.get("torch")
    if isinstance(node, np.random.RandomState) or (torch and type(node) is torch.Generator):
        return partial(node.set_state, node.get_state())
    return None


def _parts(node: Any, source: str | None) -> Iterator[tuple[Any, str | None, int | None, str | None]]:
    """Each thing inside `node`, with source code for it, and its position and list if it is in one."""
    if isinstance(node, (list, tuple)):
        home = source if source and not source.endswith("]") and source != "dataset" else None
        for at, item in enumerate(node if len(node) <= _LONGEST_PIPELINE else ()):
            yield item, source and f"{source}[{at}]", at, home
    elif isinstance(node, dict):
        for key, item in node.items() if len(node) <= _LONGEST_PIPELINE else ():
            # The steps of a torch.nn.Sequential are kept under "0", "1" and so on.
            position = int(key) if isinstance(key, str) and key.isdecimal() else None
            yield item, f"{source}[{key!r}]" if source and isinstance(key, str) else None, position, None
    elif isinstance(node, (FunctionType, MethodType, partial)):
        for used in _used_by(node):
            yield used, None, None, None
    elif type(attributes := getattr(node, "__dict__", None)) is dict:
        # MONAI's transforms share one generator, which their base class holds.
        for base in type(node).__mro__[:-1]:
            for value in vars(base).values():
                if isinstance(value, (list, random.Random, np.random.RandomState, np.random.Generator)):
                    yield value, None, None, None
        for name, value in attributes.items():
            public = source and name.isidentifier() and name[0] != "_"
            yield value, f"{source}.{name}" if public else None, None, None


def _used_by(function: Any) -> list[Any]:
    """The objects that a function takes from its module or its closure, other functions aside."""
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values(), *_used_by(function.func)]
    function = function.__func__ if isinstance(function, MethodType) else function
    if not isinstance(function, FunctionType):
        return []
    codes = [function.__code__, *(code for code in function.__code__.co_consts if hasattr(code, "co_names"))]
    used = [function.__globals__.get(name) for code in codes for name in code.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            used.append(cell.cell_contents)
    return [value for value in used if not isinstance(value, FunctionType)]
