"""An operation of a program as a function of eager tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from anybatch._core import dtype_name
from anybatch._exact import Unsupported
from anybatch.paddle._exact._operations._table import (
    Computed,
    Known,
    Operand,
    PirOperation,
    Tensor,
    constant_shape,
    require,
)
from anybatch.paddle._exact._pir import current_place, kernels, signature

_TAKE_ONE_AXIS = ("concat", "split", "split_with_num", "gather", "cumsum", "argmax", "argmin")
_LIST_PARAMETERS = ("shape", "starts", "ends", "strides", "sections", "repeat_times", "shifts", "paddings")


class _TensorPosition(NamedTuple):
    """Stands among the arguments for one of a call's tensors, or with `stop` for a list of them."""

    start: int
    stop: int | None = None


@dataclass(frozen=True)
class EagerCall:
    """Paddle's eager function with its attributes bound. Two are equal if they compute the same."""

    name: str
    arguments: tuple[object, ...]

    def __call__(self, *tensors: Tensor) -> Tensor:
        arguments = list(self.arguments)
        for index, argument in enumerate(arguments):
            if type(argument) is _TensorPosition:
                start, stop = argument
                arguments[index] = tensors[start] if stop is None else list(tensors[start:stop])
        return getattr(kernels, self.name)(*arguments)

    def listed(self, *tensors: Tensor) -> list[Tensor]:
        """All the results as one list."""
        return flattened(self(*tensors))


def eager_call_of(operation: PirOperation) -> tuple[EagerCall, list[Operand]]:
    """The function, and the operands that it takes. It is declined if an attribute differs between samples."""
    parameters = signature(operation.name)
    if parameters is None:
        raise Unsupported
    require({parameter.name for parameter in parameters} == operation.arguments.keys())
    arguments: list[object] = []
    operands: list[Operand] = []
    for name, is_tensor in parameters:
        argument = operation[name]
        if name == "place":
            arguments.append(current_place())
        elif argument is None:
            arguments.append(None)
        elif not is_tensor:
            arguments.append(_attribute(operation, name))
        elif isinstance(argument, list):
            arguments.append(_TensorPosition(len(operands), len(operands) + len(argument)))
            operands += argument
        else:
            arguments.append(_TensorPosition(len(operands)))
            operands.append(argument)
    return EagerCall(operation.name, tuple(arguments)), operands


def _attribute(operation: PirOperation, name: str) -> object:
    argument = operation[name]
    if not isinstance(argument, (Known, Computed, list)):
        return argument
    numbers = operation.constants(name)
    # A program holds a number and a list of one alike.
    if isinstance(argument, Known) and len(numbers) == 1 and not _takes_a_list(operation.name, name):
        return numbers[0]
    return tuple(numbers)


def _takes_a_list(operation: str, parameter: str) -> bool:
    if parameter == "axis":
        return operation not in _TAKE_ONE_AXIS
    return parameter in _LIST_PARAMETERS


def flattened(results: object) -> list[Any]:
    if not isinstance(results, (list, tuple)):
        return [results]
    items = []
    for result in results:
        items += flattened(result)
    return items


def dummy_tensors(operands: Sequence[Operand]) -> list[Tensor]:
    """Tensors on which an operation shows the shapes of its results. The operands are shared."""
    tensors = []
    for x in operands:
        if isinstance(x, Known):
            tensors.append(paddle.to_tensor(x.numbers.astype(dtype_name(x.dtype))))
        else:
            tensors.append(paddle.zeros(constant_shape(x.shape), x.dtype))
    return tensors
