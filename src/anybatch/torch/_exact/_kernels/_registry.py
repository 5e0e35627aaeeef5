"""The kernels by name: what the steps of the neutral rules mean in PyTorch."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}


def kernel(function: Function) -> Function:
    assert function.__name__ not in KERNELS
    KERNELS[function.__name__] = function
    return function
