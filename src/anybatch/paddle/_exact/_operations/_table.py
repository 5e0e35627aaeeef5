"""One operation of a program, and the table of the functions that read each kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from anybatch._exact import Dim, Expr, Unsupported, traced

Builder = traced.Builder
Computed = traced.Computed
Known = traced.Known
Operand = traced.Operand
Tensor = traced.Tensor
_Reader = TypeVar("_Reader", bound="OperationReader")


class ResultType(NamedTuple):
    """What Paddle has inferred of a result. An unknown length is -1. A list of tensors has neither field."""

    shape: tuple[int, ...] | None
    dtype: traced.DType


@dataclass(frozen=True)
class PirOperation:
    """One operation of a program, with its arguments as the rules take them."""

    name: str
    arguments: dict[str, Any]
    """Operands and attributes by name. Paddle makes operands of many attributes, such as a shape or an axis."""
    results: Sequence[ResultType]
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


def numbers_in(argument: object) -> list[Any]:
    """The numbers and formulas in an operand, a list or a plain number."""
    require(not isinstance(argument, Computed))
    if isinstance(argument, Known):
        return argument.lengths()
    if argument is None:
        return []
    if not isinstance(argument, list):
        return [argument]
    numbers = []
    for item in argument:
        numbers += numbers_in(item)
    return numbers


def require(condition: bool) -> None:
    """Decline the operation unless this holds."""
    if not condition:
        raise Unsupported


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def constant_shape(shape: Sequence[Dim]) -> tuple[int, ...]:
    require(not is_ragged(shape))
    return tuple(length for length in shape if isinstance(length, int))


def is_ragged(shape: Sequence[Dim]) -> bool:
    return any(isinstance(length, Expr) for length in shape)


OperationReader = Callable[[Builder, PirOperation], Operand | Sequence[object]]
"""Gives the one result, or a tuple of the first results. A result that is a list of tensors is a list."""

READERS: dict[str, OperationReader] = {}
TAKES_SHARED_OPERANDS: set[str] = set()
"""The operations whose readers also take shared operands. Other operations on shared operands run as they are."""


def reads(names: str, *, shared_too: bool = False) -> Callable[[_Reader], _Reader]:
    """Register a function for the operations with these names, which spaces separate."""

    def register(function: _Reader) -> _Reader:
        for name in names.split():
            assert name not in READERS
            READERS[name] = function
            if shared_too:
                TAKES_SHARED_OPERANDS.add(name)
        return function

    return register
