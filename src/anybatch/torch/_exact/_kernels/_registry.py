"""The kernels by name: what the steps of the neutral rules mean in PyTorch."""

from collections.abc import Callable
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])

KERNELS: dict[str, Callable[..., object]] = {}


def kernel(function: _Function) -> _Function:
    """Register a function under its own name, which rules pass to `tape.emit`."""
    assert function.__name__ not in KERNELS
    KERNELS[function.__name__] = function
    return function
