"""One operation of a program, and the table of the functions that read each kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from anybatch._exact import Declined, Dim, Expr, traced

Builder = traced.Builder
Computed = traced.Computed
Known = traced.Known
Operand = traced.Operand
Tensor = traced.Tensor
Read = TypeVar("Read", bound=Callable[..., Any])


class Result(NamedTuple):
    """What Paddle has inferred of a result. An unknown length is -1. A list of tensors has neither field."""

    shape: tuple[int, ...] | None
    dtype: traced.DType


@dataclass(frozen=True)
class Operation:
    name: str
    arguments: dict[str, Any]
    """Operands and attributes by name. Paddle makes operands of many attributes, such as a shape or an axis."""
    results: Sequence[Result]
    """Without those that only the backward pass reads."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def dtype(self) -> traced.DType:
        return self.results[0].dtype

    def numbers(self, name: str) -> list[Any]:
        """An argument as numbers and formulas. It is declined if the values of a tensor decide it."""
        return numbers_in(self.arguments[name])

    def number(self, name: str) -> Any:
        (number,) = self.numbers(name)
        return number

    def constants(self, name: str) -> list[Any]:
        """An argument that must be the same for all samples."""
        numbers = self.numbers(name)
        require(not any(isinstance(number, Expr) for number in numbers))
        return numbers

    def constant(self, name: str) -> Any:
        (number,) = self.constants(name)
        return number

    def axes(self, name: str, rank: int) -> list[int]:
        return [int(axis) % max(rank, 1) for axis in self.constants(name)]

    def axis(self, name: str, rank: int) -> int:
        (axis,) = self.axes(name, rank)
        return axis


def numbers_in(argument: Any) -> list[Any]:
    require(not isinstance(argument, Computed))
    if isinstance(argument, Known):
        return argument.lengths()
    if not isinstance(argument, list):
        return [] if argument is None else [argument]
    numbers = []
    for item in argument:
        numbers += numbers_in(item)
    return numbers


def require(condition: bool) -> None:
    if not condition:
        raise Declined


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def constant_shape(shape: Sequence[Dim]) -> tuple[int, ...]:
    require(not is_ragged(shape))
    return tuple(length for length in shape if isinstance(length, int))


def is_ragged(shape: Sequence[Dim]) -> bool:
    return any(isinstance(length, Expr) for length in shape)


Reading = Callable[[Builder, Operation], Operand | Sequence[Any]]
"""Gives the one result, or a tuple of the first results. A result that is a list of tensors is a list."""

READERS: dict[str, Reading] = {}
SHARED_TOO: set[str] = set()
"""Those whose readers also take shared operands. Other operations on shared operands run as they are."""


def reads(names: str, *, shared_too: bool = False) -> Callable[[Read], Read]:
    def register(function: Read) -> Read:
        for name in names.split():
            assert name not in READERS
            READERS[name] = function
            if shared_too:
                SHARED_TOO.add(name)
        return function

    return register
