"""Which kind each of Paddle's operations is, one file for each family.

An operation is read in the first of these ways that applies:

    only sizes and constants decide it      it is worked out as formulas
    all samples share its operands          it runs once, as it is
    it has a rule                           it runs on the padded batch
    no operand or result is ragged          it runs for one sample at a time
"""

from collections.abc import Iterator, Sequence
from typing import Any

from anybatch._exact import Declined, traced
from anybatch.paddle._exact._operations import (  # noqa: F401
    _creation,
    _normalisation,
    _products,
    _reductions,
    _shapes,
    _windows,
)
from anybatch.paddle._exact._operations._indexing import OutOfBounds, read_index, write_index
from anybatch.paddle._exact._operations._numbers import are_known, worked_out
from anybatch.paddle._exact._operations._operators import ARITHMETIC, COMPARISONS, Operator, operate
from anybatch.paddle._exact._operations._pointwise import detached
from anybatch.paddle._exact._operations._replay import dummies, flattened, replay_of
from anybatch.paddle._exact._operations._table import (
    READERS,
    SHARED_TOO,
    Builder,
    Operand,
    Operation,
    Result,
    is_ragged,
    require,
)

__all__ = [
    "ARITHMETIC",
    "COMPARISONS",
    "READERS",
    "Operation",
    "Operator",
    "OutOfBounds",
    "Result",
    "detached",
    "operate",
    "read",
    "read_index",
    "write_index",
]

# Each sample must draw its own.
_RANDOM = """binomial class_center_sample dirichlet fused_dropout_add gumbel_softmax multinomial
    poisson randperm rrelu standard_gamma truncated_gaussian_random"""
_RANGES = ("arange", "linspace")


def read(builder: Builder, operation: Operation) -> tuple[Any, ...]:
    """The first results, or all: each an operand, or a list for a list of tensors. Raises `Declined`."""
    result = worked_out(operation)
    if result is not None:
        return (result,)
    reader = READERS.get(operation.name)
    operands = [x for x in flattened(list(operation.arguments.values())) if isinstance(x, Operand)]
    if all(x.shared for x in operands) and operation.name not in SHARED_TOO:
        try:
            return _as_it_is(builder, operation, has_rule=reader is not None)
        except Declined:
            if reader is None:
                raise
    if reader is not None:
        try:
            result = reader(builder, operation)
            return result if isinstance(result, tuple) else (result,)
        except Declined:
            if operation.name in SHARED_TOO or any(is_ragged(x.shape) for x in operands):
                raise
    return _as_it_is(builder, operation, has_rule=False)


def _as_it_is(builder: Builder, operation: Operation, *, has_rule: bool) -> tuple[Any, ...]:
    """Paddle's own function, once if the operands are shared, and else for each sample."""
    function, operands = replay_of(operation)
    require(not any(is_ragged(x.shape) for x in operands))
    is_shared = all(x.shared for x in operands)
    require(not (is_shared and operation.name in _RANDOM.split()))
    results: Sequence[Any] = operation.results
    if not results or not all(own.shape is not None and -1 not in own.shape for own in results):
        # Without a rule, the operands' values may decide the shapes.
        require(has_rule and (operation.name not in _RANGES or are_known(operands)))
        results = _described(function(*dummies(operands)))
    forms: list[tuple[Any, traced.DType]] = [(own.shape, own.dtype) for own in _listed(results)]

    def run(*tensors: traced.Tensor) -> list[traced.Tensor]:
        return function.listed(*tensors)[: len(forms)]

    if is_shared:
        computed = builder.shared(run, operands, forms)
    else:
        computed = builder.each_sample(
            run, operands, [(_with_batch(own, operands), dtype) for own, dtype in forms]
        )
    waiting = iter(computed)
    return tuple([next(waiting) for _ in own] if isinstance(own, list) else next(waiting) for own in results)


def _described(returned: Any) -> list[Any]:
    """The shapes and types of what an eager function returns."""
    results: list[Any] = []
    for own in returned if isinstance(returned, tuple) else [returned]:
        if isinstance(own, list):
            results.append([Result(tuple(x.shape), x.dtype) for x in own])
        else:
            results.append(Result(tuple(own.shape), own.dtype))
    return results


def _listed(results: Sequence[Any]) -> Iterator[Result]:
    for own in results:
        yield from own if isinstance(own, list) else [own]


def _with_batch(shape: Sequence[int], operands: Sequence[Operand]) -> list[int]:
    """A first axis of length 1 is the batch axis if that of an operand is."""
    for x in operands:
        if shape[:1] == x.shape[:1] == (1,) and not x.shared:
            return [x.shape[0], *shape[1:]]  # type: ignore[list-item]
    return list(shape)
