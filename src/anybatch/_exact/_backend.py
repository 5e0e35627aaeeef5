"""What the core asks of a framework, beside its reader."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from anybatch._dtypes import Array

Physical = Any
"""One of the framework's arrays, with a row for each sample."""


class Backend(Hashable, Protocol):
    kernels: Mapping[str, Callable[..., Any]]
    """What each name that a rule emits does."""
    namespace: Mapping[str, Any]
    """The names that `spell_mode` uses."""

    def mode(self) -> Hashable:
        """The settings that change what an operation does, such as whether gradients are on."""

    def spell_mode(self, mode: Any, outer: Any) -> str:
        """The source of the context managers that lead from one mode to another."""

    def method_name(self, function: Callable[..., Any]) -> str | None:
        """The name of a function that is a method of arrays."""

    def on_host(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, hidden from the framework's compiler."""

    def upload(self, table: Array) -> Physical:
        """Sizes on the device, without waiting for it."""

    def select(self, tensor: Physical, rows: Sequence[int], lengths: Mapping[int, int]) -> Physical:
        """Some rows, with some axes cut or padded with zeros to these lengths."""
