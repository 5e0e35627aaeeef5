"""Going through a jaxpr: each equation becomes rules, or runs once if all samples share its operands."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from anybatch._exact import BATCH, Declined, Dim, respec, rules, traced
from anybatch.jax._exact._arrays import varying_alike
from anybatch.jax._exact._size import BATCH_DIVISOR, Lengths, Size

Operand = traced.Operand
Computed = traced.Computed

_FEW_NUMBERS = 8


@dataclass(frozen=True)
class Walk:
    builder: traced.Builder
    lengths: Lengths
    derivatives: int
    """Up to which order custom derivatives are kept. A derivative may call its own function, so there is a limit."""
    averaged_counts: list[Dim] = field(default_factory=list)
    """How many elements each sample's mean had, in the BatchNorm layers of Equinox that are being read."""
    decided: dict[Operand, bool] = field(default_factory=dict)
    """The conditions that are one constant everywhere."""
    caller: "Equation | None" = None

    def inside(self, builder: traced.Builder) -> "Walk":
        return replace(self, builder=builder)

    def dim(self, length: Any) -> Dim:
        """A length of JAX's, as the rules take it."""
        dim: Dim = traced.for_one_sample(self.lengths.formula(length))
        return dim

    def dims(self, lengths: Sequence[Any]) -> list[Dim]:
        return [self.dim(length) for length in lengths]

    def closed(self, jaxpr: ClosedJaxpr | Jaxpr, operands: Sequence[Operand]) -> list[Operand]:
        """The results of a jaxpr."""
        values: dict[Var, Operand] = {}
        if isinstance(jaxpr, ClosedJaxpr):
            for variable, value in zip(jaxpr.jaxpr.constvars, jaxpr.consts):
                values[variable] = self._constant(value, variable.aval.dtype)
            jaxpr = jaxpr.jaxpr
        values.update(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Var | Literal) -> Operand:
            return self._constant(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

        for equation in _needed(jaxpr):
            results = self._equation(Equation(self, equation), [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, dtype: Any) -> Operand:
        is_small = np.ndim(value) == 0 or (
            np.size(value) <= _FEW_NUMBERS and jnp.issubdtype(dtype, np.integer)
        )
        if (
            is_small
            and isinstance(dtype, np.dtype)
            and dtype.kind in "biuf"
            and not self.builder.arrays.is_array(value)
        ):
            return traced.Known(np.asarray(value).tolist(), dtype)
        return self.builder.constant(value, dtype)

    def _equation(self, equation: "Equation", operands: list[Operand]) -> list[Operand]:
        if equation.name == "div" and self.lengths.divides_by_batch:
            divisor = equation.eqn.invars[1]
            if isinstance(divisor, Literal) and divisor.val == BATCH_DIVISOR:
                operands = [operands[0], traced.Known(traced.SAMPLES, divisor.aval.dtype)]
        if equation.name in CALLS:
            self.builder.place = equation
            if not (all(x.shared for x in operands) and equation.name != "jit" and not equation.has_sizes()):
                return [
                    *map(equation.checked, CALLS[equation.name](equation, *operands), equation.eqn.outvars)
                ]
        flag = self._constant_flag(operands[0]) if equation.name in ("select_n", "broadcast_in_dim") else None
        if equation.name == "select_n" and flag is not None:
            # `jnp.var` chooses between its result and NaN, after which all padding would have to be reset.
            return [operands[1 + flag]]
        results = traced.read_operation(self.builder, equation, operands, equation.read)
        if flag is not None:
            self.decided[results[0]] = flag
        return results

    def _constant_flag(self, x: Operand) -> bool | None:
        if isinstance(x, traced.Known) and not x.rank and x.dtype == np.bool_:
            return bool(x.numbers.item())
        return self.decided.get(x)


class Equation:
    """One primitive with its parameters."""

    def __init__(self, walk: Walk, eqn: JaxprEqn) -> None:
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
        return own if own or self.walk.caller is None else self.walk.caller.line()

    @property
    def dtype(self) -> Any:
        """Of the first result, as is `shape`."""
        return self.eqn.outvars[0].aval.dtype

    @property
    def dtypes(self) -> list[Any]:
        return [variable.aval.dtype for variable in self.eqn.outvars]

    @property
    def shape(self) -> list[Dim]:
        return self.walk.dims(self.eqn.outvars[0].aval.shape)

    def bind(self, *tensors: Any, **changes: Any) -> list[Any]:
        """The primitive's results for these arrays, with some parameters changed."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            if self.name not in CALLS:
                tensors = tuple(varying_alike(tensors))
            results = primitive.bind(*tensors, **primitive.get_bind_params({**self.params, **changes}))
        return list(results) if primitive.multiple_results else [results]

    def has_sizes(self) -> bool:
        """Whether a length in its parameters or results differs between samples."""
        return any(_sizes_in([self.params, [variable.aval for variable in self.eqn.outvars]]))

    def read(self, operands: list[Operand]) -> list[Operand]:
        if all(isinstance(x, traced.Known) for x in operands) and self.name in ON_KNOWN:
            numbers = ON_KNOWN[self.name](self, *operands)
            if numbers is not None:
                return [traced.Known(numbers, self.dtype)]
        if all(x.shared for x in operands) and self.name not in POINTWISE and not self.has_sizes():
            forms = [(variable.aval.shape, variable.aval.dtype) for variable in self.eqn.outvars]
            return [*self.builder.shared(self.bind, operands, forms, effect=bool(self.eqn.effects))]
        if not self.eqn.primitive.multiple_results and 0 in self.shape:
            return [self.builder.apply(rules.full, self.shape, 0, dtype=self.dtype)]
        results = OPERATIONS.get(self.name, _for_each_sample)(self, *operands)
        return [*map(self.checked, results if isinstance(results, list) else [results], self.eqn.outvars)]

    def checked(self, x: Operand, variable: Var) -> Operand:
        """A result with JAX's formulas for its lengths, and its batch axis where JAX has it."""
        if isinstance(x, traced.Known):
            return x
        shape = self.walk.dims(variable.aval.shape)
        conformed = self.builder.conform(x, shape)
        if conformed.shared or not any(length is BATCH for length in shape):
            return conformed
        spec = conformed.spec
        return replace(conformed, spec=respec(spec, shape=shape, nonnegative=spec.nonnegative))


Operation = Callable[..., Any]
"""It takes the `Equation` and the operands."""

OPERATIONS: dict[str, Operation] = {}
CALLS: dict[str, Operation] = {}
"""The primitives that hold jaxprs."""
ON_KNOWN: dict[str, Operation] = {}
"""Each gives the result's numbers, or None if they are not known."""
POINTWISE: set[str] = set()


def register(table: dict[str, Operation], *names: str) -> Callable[[Operation], Operation]:
    def add(operation: Operation) -> Operation:
        table.update(dict.fromkeys(names, operation))
        return operation

    return add


def _for_each_sample(equation: Equation, *operands: Operand) -> list[Computed]:
    """A primitive without a rule runs on each sample's own row, if nothing in it is ragged."""
    walk = equation.walk
    if equation.eqn.effects or "callback" in equation.name or any(_sizes_in(equation.params)):
        raise Declined
    forms = [(walk.dims(variable.aval.shape), variable.aval.dtype) for variable in equation.eqn.outvars]
    return equation.builder.each_sample(equation.bind, operands, forms)


def _with_plain_ints(value: Any) -> Any:
    """Axes are often NumPy's integers."""
    if isinstance(value, np.integer):
        return int(value)
    if not isinstance(value, tuple):
        return value
    items = [_with_plain_ints(item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Without the equations that nothing reads, which need no rule."""
    live = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(equation.outvars):
            live.update(atom for atom in equation.invars if isinstance(atom, Var))
            kept.append(equation)
    return kept[::-1]


def _sizes_in(node: Any) -> Iterator[bool]:
    """True for each symbolic length in parameters, types and jaxprs."""
    if isinstance(node, Size):
        yield True
    elif isinstance(node, (tuple, list)):
        for item in node:
            yield from _sizes_in(item)
    elif isinstance(node, dict):
        yield from _sizes_in(list(node.values()))
    elif isinstance(node, ClosedJaxpr):
        yield from _sizes_in(node.jaxpr)
    elif isinstance(node, Jaxpr):
        for equation in node.eqns:
            yield from _sizes_in([equation.params, [variable.aval for variable in equation.outvars]])
    elif isinstance(getattr(node, "shape", None), tuple):
        yield from _sizes_in(node.shape)
