"""Going through a jaxpr: each equation becomes rules, or runs once if all samples share its operands.

For `(x * w).sum(1) / x.shape[1]`:

    broadcast_in_dim w      shared, so it runs once
    mul, reduce_sum, div    each has a function in `OPERATIONS`, which applies a rule
    dim_as_value            `FOLDERS` keeps it as the formula for each sample's length
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from anybatch._exact import BATCH, Dim, Unsupported, respec, rules, traced
from anybatch.jax._exact._arrays import varying_alike
from anybatch.jax._exact._lengths import BATCH_DIVISOR, SymbolicLength, TraceLengths
from anybatch.jax._exact._running_averages import RunningAverages

Operand = traced.Operand
Computed = traced.Computed

_MOST_KNOWN_ELEMENTS = 8


@dataclass(frozen=True)
class JaxprWalk:
    builder: traced.Builder
    lengths: TraceLengths
    derivatives: int | None
    """Up to which order custom derivatives are kept, or None if no derivative will be taken.

    A derivative may call its own function, so there must be a limit.
    """
    averaged_counts: list[Dim] = field(default_factory=list)
    """How many elements each sample's mean had, in the BatchNorm layers of Equinox that are being read."""
    constant_conditions: dict[Operand, bool] = field(default_factory=dict)
    """The conditions that are one constant everywhere."""
    running_averages: RunningAverages = field(default_factory=RunningAverages)
    caller: Equation | None = None

    def nested(self, builder: traced.Builder) -> JaxprWalk:
        return replace(self, builder=builder)

    def dim(self, length: object) -> Dim:
        """A length of JAX's, as the rules take it."""
        dim: Dim = traced.for_one_sample(self.lengths.formula(length))
        return dim

    def dims(self, lengths: Sequence[object]) -> list[Dim]:
        return [self.dim(length) for length in lengths]

    def read_jaxpr(self, jaxpr: ClosedJaxpr | Jaxpr, operands: Sequence[Operand]) -> list[Operand]:
        """The results of a jaxpr."""
        values: dict[Var, Operand] = {}
        if isinstance(jaxpr, ClosedJaxpr):
            for variable, value in zip(jaxpr.jaxpr.constvars, jaxpr.consts):
                values[variable] = self._constant(value, variable.aval.dtype)
            jaxpr = jaxpr.jaxpr
        values.update(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Var | Literal) -> Operand:
            return self._constant(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

        for equation in _live_equations(jaxpr):
            results = self._equation(Equation(self, equation), [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, dtype: traced.DType) -> Operand:
        is_few_integers = np.size(value) <= _MOST_KNOWN_ELEMENTS and jnp.issubdtype(dtype, np.integer)
        is_small = np.ndim(value) == 0 or is_few_integers
        is_number = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
        if is_small and is_number and not self.builder.arrays.is_array(value):
            return traced.Known(np.asarray(value).tolist(), dtype)
        return self.builder.constant(value, dtype)

    def _equation(self, equation: Equation, operands: list[Operand]) -> list[Operand]:
        if equation.name == "div" and self.lengths.divides_by_batch:
            divisor = equation.eqn.invars[1]
            if isinstance(divisor, Literal) and divisor.val == BATCH_DIVISOR:
                operands = [operands[0], traced.Known(traced.SAMPLES, divisor.aval.dtype)]
        if equation.name in CALLS:
            self.builder.place = equation
            runs_once = (
                equation.name != "jit" and all(x.shared for x in operands) and not equation.has_sizes()
            )
            if not runs_once:
                return equation.conform_results(CALLS[equation.name](equation, *operands))

        condition = None
        if equation.name in ("select_n", "broadcast_in_dim"):
            condition = self._constant_condition(operands[0])
        if equation.name == "select_n" and condition is not None:
            # `jnp.var` chooses between its result and NaN, after which all padding would have to be reset.
            _, if_false, if_true = operands[:3]
            return [if_true if condition else if_false]
        results = traced.read_operation(self.builder, equation, operands, equation.read)
        if condition is not None:
            self.constant_conditions[results[0]] = condition
        if results and results[0].shared:
            results[0] = self.running_averages.follow(self.builder, equation.eqn, operands, results[0])
        return results

    def _constant_condition(self, x: Operand) -> bool | None:
        if isinstance(x, traced.Known) and not x.rank and x.dtype == np.bool_:
            return bool(x.numbers.item())
        return self.constant_conditions.get(x)


class Equation:
    """One primitive with its parameters."""

    def __init__(self, walk: JaxprWalk, eqn: JaxprEqn) -> None:
        self.walk = walk
        self.builder = walk.builder
        self.eqn = eqn
        self.name: str = eqn.primitive.name
        self.params: dict[str, Any] = {name: _with_plain_ints(value) for name, value in eqn.params.items()}

    def __str__(self) -> str:
        return f"{self.name} at {self.line()}"

    def line(self) -> str:
        """Inside one of JAX's own jitted functions, that of the call."""
        own: str = source_info_util.summarize(self.eqn.source_info)
        if not own and self.walk.caller is not None:
            return self.walk.caller.line()
        return own

    @property
    def dtype(self) -> traced.DType:
        """Of the first result, as is `shape`."""
        return self.eqn.outvars[0].aval.dtype

    @property
    def dtypes(self) -> list[traced.DType]:
        return [variable.aval.dtype for variable in self.eqn.outvars]

    @property
    def shape(self) -> list[Dim]:
        return self.walk.dims(self.eqn.outvars[0].aval.shape)

    def bind(self, *tensors: jax.Array, **changes: object) -> list[jax.Array]:
        """The primitive's results for these arrays, with some parameters changed."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            if self.name not in CALLS:
                tensors = tuple(varying_alike(tensors))
            results = primitive.bind(*tensors, **primitive.get_bind_params({**self.params, **changes}))
        return list(results) if primitive.multiple_results else [results]

    def has_sizes(self) -> bool:
        """Whether a length in its parameters or results differs between samples."""
        return _has_symbolic_length(self.params) or _results_have_symbolic_length(self.eqn)

    def read(self, operands: list[Operand]) -> list[Operand]:
        if all(isinstance(x, traced.Known) for x in operands) and self.name in FOLDERS:
            numbers = FOLDERS[self.name](self, *operands)
            if numbers is not None:
                return [traced.Known(numbers, self.dtype)]
        if all(x.shared for x in operands) and self.name not in POINTWISE and not self.has_sizes():
            result_types = [(variable.aval.shape, variable.aval.dtype) for variable in self.eqn.outvars]
            return [*self.builder.shared(self.bind, operands, result_types, effect=bool(self.eqn.effects))]
        if not self.eqn.primitive.multiple_results and 0 in self.shape:
            return [self.builder.apply(rules.full, self.shape, 0, dtype=self.dtype)]
        results = OPERATIONS.get(self.name, _for_each_sample)(self, *operands)
        return self.conform_results(results if isinstance(results, list) else [results])

    def conform_results(self, results: Sequence[Operand]) -> list[Operand]:
        return list(map(self._conformed_to, results, self.eqn.outvars))

    def _conformed_to(self, x: Operand, variable: Var) -> Operand:
        """A result with JAX's formulas for its lengths, and its batch axis where JAX has it."""
        if isinstance(x, traced.Known):
            return x
        shape = self.walk.dims(variable.aval.shape)
        conformed = self.builder.conform(x, shape)
        if conformed.shared or not any(length is BATCH for length in shape):
            return conformed
        spec = conformed.spec
        return replace(conformed, spec=respec(spec, shape=shape, nonnegative=spec.nonnegative))


PrimitiveReader = Callable[..., Any]
"""It takes the `Equation` and the operands."""

OPERATIONS: dict[str, PrimitiveReader] = {}
"""The readers of primitives on tensors. Each gives one result, or a list of them."""
CALLS: dict[str, PrimitiveReader] = {}
"""The primitives that hold jaxprs."""
FOLDERS: dict[str, PrimitiveReader] = {}
"""Each gives the result's numbers, or None if they are not known."""
POINTWISE: set[str] = set()
"""The primitives that go to their reader even on shared operands."""


def register(table: dict[str, PrimitiveReader], *names: str) -> Callable[[PrimitiveReader], PrimitiveReader]:
    def add(operation: PrimitiveReader) -> PrimitiveReader:
        table.update(dict.fromkeys(names, operation))
        return operation

    return add


def _for_each_sample(equation: Equation, *operands: Operand) -> list[Computed]:
    """A primitive without a rule runs on each sample's own row, if nothing in it is ragged."""
    walk = equation.walk
    if equation.eqn.effects or "callback" in equation.name or _has_symbolic_length(equation.params):
        raise Unsupported
    result_types = [
        (walk.dims(variable.aval.shape), variable.aval.dtype) for variable in equation.eqn.outvars
    ]
    return equation.builder.each_sample(equation.bind, operands, result_types)


def _with_plain_ints(value: Any) -> Any:
    """Axes are often NumPy's integers."""
    if isinstance(value, np.integer):
        return int(value)
    if not isinstance(value, tuple):
        return value
    items = [_with_plain_ints(item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Without the equations that nothing reads, which need no rule."""
    live = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(equation.outvars):
            live.update(atom for atom in equation.invars if isinstance(atom, Var))
            kept.append(equation)
    return kept[::-1]


def _has_symbolic_length(node: object) -> bool:
    """Whether there is one in a parameter, a type or a jaxpr."""
    if isinstance(node, SymbolicLength):
        return True
    if isinstance(node, (tuple, list)):
        return any(map(_has_symbolic_length, node))
    if isinstance(node, dict):
        return any(map(_has_symbolic_length, node.values()))
    if isinstance(node, ClosedJaxpr):
        return _has_symbolic_length(node.jaxpr)
    if isinstance(node, Jaxpr):
        return any(
            _has_symbolic_length(eqn.params) or _results_have_symbolic_length(eqn) for eqn in node.eqns
        )
    shape = getattr(node, "shape", None)
    return isinstance(shape, tuple) and _has_symbolic_length(shape)


def _results_have_symbolic_length(equation: JaxprEqn) -> bool:
    return any(_has_symbolic_length(variable.aval) for variable in equation.outvars)
