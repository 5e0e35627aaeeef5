"""What the code generator needs to know about a framework."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol


class CodeTarget(Hashable, Protocol):
    """A framework's kernels, and how to write its modes as source code."""

    kernels: Mapping[str, Callable[..., Any]]
    """What each name that a rule emits does."""
    namespace: Mapping[str, object]
    """The names that `mode_source` uses."""

    def mode_source(self, mode: Any, outer: Any) -> str:
        """The source of the context managers that switch from one mode to another."""

    def method_name(self, function: Callable[..., Any]) -> str | None:
        """The name of a function that is a method of arrays."""

    def on_host(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, hidden from the framework's compiler."""
