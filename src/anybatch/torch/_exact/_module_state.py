"""Where a submodule could leave a number for its caller: in its attributes, its arguments or its globals.

Compared between two runs of the submodule, this tells whether the caller may go on for the samples of both. It is
read only once samples have gone apart, it only chooses between two routes, and nothing is written or undone.
"""

from collections import deque
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from anybatch.torch._exact._nested import PLAIN, alike

_DEPTH = 3
_SEQUENCES = (list, tuple, set, deque)


class ModuleState:
    def __init__(self, module: nn.Module, arguments: Any = ()) -> None:
        self._values: list[Any] = []
        self._seen: set[int] = set()
        self._add(arguments, _DEPTH + 2)
        for part in module.modules():
            for value in (getattr(type(part), "forward", None), *list(vars(part).values())):
                self._add(value, _DEPTH, is_own=True)

    def is_like(self, other: "ModuleState") -> bool:
        return len(self._values) == len(other._values) and all(map(_is_same, self._values, other._values))

    def _add(self, value: Any, depth: int, *, is_own: bool = False) -> None:
        # Exact types only: looking into any other container would run its code.
        is_container = type(value) is dict or type(value) in _SEQUENCES
        self._values.append(len(value) if is_container else value)
        if not depth or isinstance(value, (Tensor, nn.Module, type, ModuleType, *PLAIN)):
            return
        if is_container:
            for item in list(value.values() if type(value) is dict else value):
                self._add(item, depth - 1)
        elif not isinstance(value, FunctionType):
            attributes = getattr(value, "__dict__", None)
            self._add(attributes if type(attributes) is dict else None, depth)
        elif is_own:
            for cell in value.__closure__ or ():
                with suppress(ValueError):
                    self._add(cell.cell_contents, depth - 1)
            if id(value.__globals__) not in self._seen and not value.__module__.startswith("torch."):
                self._seen.add(id(value.__globals__))
                self._add(value.__globals__, depth)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) in PLAIN and alike(a, b))
