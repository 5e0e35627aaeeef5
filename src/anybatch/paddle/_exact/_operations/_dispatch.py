"""Choosing how to lower one operation. The first of these that applies is taken:

only sizes and constants decide it      it is evaluated as formulas
all samples share its operands          it runs once, as it is
it has a rule                           it runs on the padded batch
no operand or result is ragged          it runs for one sample at a time
"""

from collections.abc import Sequence
from typing import Any

from anybatch._exact import Dim, Unsupported, traced
from anybatch.paddle._exact._operations._eager_call import dummy_tensors, eager_call_of, flattened
from anybatch.paddle._exact._operations._numbers import are_known, evaluate_symbolically
from anybatch.paddle._exact._operations._table import (
    READERS,
    TAKES_SHARED_OPERANDS,
    Builder,
    Operand,
    PirOperation,
    ResultType,
    Tensor,
    is_ragged,
    require,
)

# These cannot run once for all samples, since each sample must draw its own numbers.
_RANDOM = """binomial class_center_sample dirichlet fused_dropout_add gumbel_softmax multinomial
    poisson randperm rrelu standard_gamma truncated_gaussian_random"""
_RANGES = ("arange", "linspace")


def lower_operation(builder: Builder, operation: PirOperation) -> tuple[object, ...]:
    """The first results, or all: each an operand, or a list for a list of tensors. Raises `Unsupported`."""
    known = evaluate_symbolically(operation)
    if known is not None:
        return (known,)

    reader = READERS.get(operation.name)
    arguments = flattened(list(operation.arguments.values()))
    operands = [x for x in arguments if isinstance(x, Operand)]
    takes_shared = operation.name in TAKES_SHARED_OPERANDS
    if not takes_shared and all(x.shared for x in operands):
        try:
            return _call_eagerly(builder, operation, has_rule=reader is not None)
        except Unsupported:
            if reader is None:
                raise
    if reader is not None:
        try:
            result = reader(builder, operation)
            return result if isinstance(result, tuple) else (result,)
        except Unsupported:
            if takes_shared or any(is_ragged(x.shape) for x in operands):
                raise
    return _call_eagerly(builder, operation, has_rule=False)


def _call_eagerly(builder: Builder, operation: PirOperation, *, has_rule: bool) -> tuple[object, ...]:
    """A step that calls Paddle's own function: once if the operands are shared, and otherwise for each sample."""
    function, operands = eager_call_of(operation)
    require(not any(is_ragged(x.shape) for x in operands))
    is_shared = all(x.shared for x in operands)
    require(not (is_shared and operation.name in _RANDOM.split()))

    results: Sequence[ResultType | list[ResultType]] = operation.results
    if not results or not all(map(_has_known_shape, operation.results)):
        # Without a rule, the operands' values may decide the shapes.
        require(has_rule and (operation.name not in _RANGES or are_known(operands)))
        results = _result_types(function(*dummy_tensors(operands)))
    types: list[tuple[Any, traced.DType]] = []
    for result in results:
        types += result if isinstance(result, list) else [result]

    def run(*tensors: Tensor) -> list[Tensor]:
        return function.listed(*tensors)[: len(types)]

    if is_shared:
        computed = builder.shared(run, operands, types)
    else:
        batched_types = [(_with_batch_axis(shape, operands), dtype) for shape, dtype in types]
        computed = builder.each_sample(run, operands, batched_types)

    remaining = iter(computed)
    grouped: list[object] = []
    for result in results:
        if isinstance(result, list):
            grouped.append([next(remaining) for _ in result])
        else:
            grouped.append(next(remaining))
    return tuple(grouped)


def _has_known_shape(result: ResultType) -> bool:
    return result.shape is not None and -1 not in result.shape


def _result_types(returned: Tensor) -> list[ResultType | list[ResultType]]:
    """The shapes and dtypes of what an eager function returns."""
    results = returned if isinstance(returned, tuple) else [returned]
    types: list[ResultType | list[ResultType]] = []
    for result in results:
        if isinstance(result, list):
            types.append([ResultType(tuple(x.shape), x.dtype) for x in result])
        else:
            types.append(ResultType(tuple(result.shape), result.dtype))
    return types


def _with_batch_axis(shape: Sequence[int], operands: Sequence[Operand]) -> list[Dim]:
    """A result's first axis of length 1 is the batch axis, if that of an operand is."""
    for x in operands:
        if shape[:1] == x.shape[:1] == (1,) and not x.shared:
            return [x.shape[0], *shape[1:]]
    return list(shape)
