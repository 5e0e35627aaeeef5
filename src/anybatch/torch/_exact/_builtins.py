"""Keeping `int(size)`, `float(size)` and `len(tensor)` symbolic while a model is recorded.

Python makes these return plain numbers. So, as `torch.fx` does, the names are shadowed for that time in the
modules whose code calls them. Where they are not, the calling submodule runs per sample. `type` is shadowed
too, so that code cannot tell a stand-in by it.
"""

import dis
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch

from anybatch.torch._exact._proxies import Shell, Size


class _Conversion(type):
    """A stand-in for `int` or `float`, also in `isinstance`."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__mro__[1])

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kind, number = cls.__mro__[1], args[0] if len(args) == 1 else None
        if isinstance(number, Shell) and not number.is_floating_point():
            number = number.item()
        if isinstance(number, Size):
            return math.trunc(number) if kind is int else number * 1.0  # type: ignore[operator]
        return kind(*args, **kwargs)


def _length(sized: Any, /) -> int:
    return sized.shape[0] if isinstance(sized, Shell) and sized.ndim else len(sized)


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], (Shell, Size)):
        return torch.Tensor if isinstance(args[0], Shell) else args[0].__class__
    return type(*args, **kwargs)


_SHADOWS = {
    "int": _Conversion("int", (int,), {}),
    "float": _Conversion("float", (float,), {}),
    "len": _length,
    "type": _type,
}


@contextmanager
def shadowed(functions: Iterable[FunctionType]) -> Iterator[None]:
    uses = [(f.__globals__, name, safe) for f in functions for name, safe in _uses(f.__code__)]
    barred = {(id(scope), name) for scope, name, safe in uses if not safe or name in scope}
    chosen = [(scope, name) for scope, name, _ in uses if (id(scope), name) not in barred]
    for scope, name in chosen:
        scope[name] = _SHADOWS[name]
    try:
        yield
    finally:
        for scope, name in chosen:
            scope.pop(name, None)


@lru_cache(maxsize=4096)
def _uses(code: CodeType) -> frozenset[tuple[str, bool]]:
    """The built-ins that code loads, each with whether it only calls it or tests instances of it."""
    tests = "isinstance" in code.co_names and "type" not in code.co_names
    steps = [
        step
        for step in dis.get_instructions(code)
        if step.opname == "LOAD_GLOBAL" and step.argval in _SHADOWS
    ]
    inner = (_uses(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset((step.argval, tests or "NULL" in step.argrepr) for step in steps).union(*inner)
