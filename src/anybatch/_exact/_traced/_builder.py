"""The builder, through which a reader lowers the operations of a trace one by one.

A reader of `y = relu(x @ weight)` does this:

    weight = builder.constant(array, dtype)
    product = builder.apply(rules.matmul, x, weight)
    y = builder.pointwise("relu", framework.relu, [product])
    routine = builder.finish([y])

Nothing is computed yet. Each call adds a lowering, and gives a `Computed` that names its result.

Operations on shared tensors alone, such as weights, need no rule: `builder.shared` runs them once, as they are.
An operation that has no rule can go through `builder.each_sample`, if nothing about it is ragged.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from anybatch._core import Array, Tree
from anybatch._exact import _rules as rules
from anybatch._exact._ir import (
    BATCH,
    FRAME,
    Dim,
    DType,
    ElementType,
    Expr,
    Lowering,
    LoweringContext,
    Number,
    OpCall,
    PaddingContent,
    ResultInfo,
    Slot,
    Spec,
    Tape,
    Tensor,
    Unsupported,
    Value,
    in_floating_point,
    leaves_of,
    lower,
    map_arguments,
    spec_of,
)
from anybatch._exact._traced._guards import Guards
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._operands import Computed, Operand
from anybatch._exact._traced._routine import Routine

# A sum of two such numbers overflows in float32, so they count as infinite.
_HUGE = 1e30
_FEW_ELEMENTS = 1 << 16
"""A constant up to this size is read to see if it holds infinities. A larger one is taken for finite weights."""

ResultType = tuple[Sequence[Dim], DType]
"""The shape and the dtype of a result."""


class Builder:
    """Collects the lowered operations of one routine. Rules raise `Unsupported` for what they do not cover."""

    def __init__(self, kernels: Kernels, guards: Guards, *, pools: bool, shortest: int = 1) -> None:
        self.kernels = kernels
        self.arrays = kernels.arrays
        self.guards = guards
        self.shortest = shortest
        self.pools = pools
        """Whether batch statistics span the batch. If not, they are each sample's own."""
        self.place: object = "the model"
        """Its text names the operation that is being read."""
        self.routines: list[Routine] = []
        """All that this builder and its nested ones have finished."""
        self.pooled_places: list[object] = []
        """Where statistics have spanned the batch."""
        self._wiring: list[tuple[Lowering, tuple[int, ...]]] = []
        self._inputs = 0
        self._results = 0

    def nested(self, *, pools: bool = True) -> "Builder":
        """A builder for a routine that a step of this one runs. It sees none of this one's tensors."""
        inner = Builder(self.kernels, self.guards, pools=self.pools and pools, shortest=self.shortest)
        inner.place = self.place
        inner.routines = self.routines
        inner.pooled_places = self.pooled_places
        return inner

    def input(self, spec: Spec) -> Computed:
        """A new input of the routine."""
        self._inputs += 1
        return Computed(-self._inputs, spec)

    def input_like(self, x: Computed) -> Computed:
        """An input that stands for a tensor of the enclosing builder."""
        return replace(x, number=self.input(x.spec).number, for_batch=None, sums_batch=False)

    def inputs_like(self, operands: Sequence[Operand]) -> list[Operand]:
        """Known numbers need no input."""
        return [self.input_like(x) if isinstance(x, Computed) else x for x in operands]

    def finish(self, outputs: Sequence[Computed]) -> Routine:
        """The routine that computes these outputs from the inputs."""
        numbers = [x.number for x in outputs]
        specs = [x.spec for x in outputs]
        routine = Routine(tuple(self._wiring), self._inputs, numbers, specs, self.kernels)
        self.routines.append(routine)
        return routine

    def elements(self, dtype: DType) -> ElementType:
        return ElementType(dtype, self.arrays.category(dtype), None)

    def holds(self, test: Callable[..., object], *sizes: Number) -> bool:
        """Test sizes with a NumPy function, such as `np.less`. The answer becomes a guard."""
        return self.guards.holds(self.place, test, *sizes)

    def apply(
        self,
        rule: Callable[..., Value | list[Value]],
        /,
        *args: object,
        function: Callable[..., object] | None = None,
        dtype: DType | None = None,
        **kwargs: Any,
    ) -> Computed:
        """The one result of `rule(call, *args, **kwargs)`. It has the type of the first tensor by default.

        `function` becomes `call.function`, for the rules that emit the framework's own.
        """
        if dtype is None:
            dtype = _operands_in((args, kwargs))[0].dtype
        (result,) = self.apply_several(rule, [dtype], *args, function=function, **kwargs)
        return result

    def apply_several(
        self,
        rule: Callable[..., Value | list[Value]],
        dtypes: Sequence[DType],
        /,
        *args: object,
        function: Callable[..., object] | None = None,
        outcome_shape: Sequence[int] = (),
        **kwargs: Any,
    ) -> list[Computed]:
        """A result for each of the types. `outcome_shape` is for the few rules that read `call.result.shape`."""
        operands = [self.tensor(operand) for operand in _operands_in((args, kwargs))]
        outcomes = tuple(ResultInfo(tuple(outcome_shape), self.elements(dtype)) for dtype in dtypes)
        tape = Tape(self.guards.example, outcomes[0].elements, self.shortest)
        call = OpCall(tape, function or rule, rule.__name__, outcomes, pools=self.pools, has_fillers=True)

        def record(tape: Tape, values: list[Value]) -> Sequence[Value]:
            rule_args, rule_kwargs = _with_operands((args, kwargs), values)
            results = rule(call, *rule_args, **rule_kwargs)
            if isinstance(results, list):
                return results
            return [results]

        context = LoweringContext(
            mode=None,
            outcomes=outcomes,
            traits=[None] * len(outcomes),
            differentiated=True,
            has_infinity=any(map(_is_huge, leaves_of((args, kwargs)))),
            has_example=False,
        )
        try:
            lowering = lower(record, [x.spec for x in operands], tape, context)
        finally:
            # If the rule declines, its last guard shows which other sizes it might accept.
            for condition, expected in tape.guards.items():
                self.guards.add(condition, expected, self.place)
        if any(step.pooled for step in lowering.steps):
            self.pooled_places.append(self.place)
        results = self.add(lowering, operands)
        for result in results:
            result.holds_batch = _holds_batch(result, operands, merges=rule is rules.reshape)
        return results

    def add(self, lowering: Lowering, operands: Sequence[Computed]) -> list[Computed]:
        """Append an operation that is lowered already, and give its results."""
        self._wiring.append((lowering, tuple(x.number for x in operands)))
        first = self._results
        self._results += len(lowering.specs)
        return [Computed(number, spec) for number, spec in enumerate(lowering.specs, start=first)]

    def step(
        self,
        function: Callable[..., Sequence[Tensor]],
        operands: Sequence[Computed],
        specs: Sequence[Spec],
        *,
        effect: bool = False,
    ) -> list[Computed]:
        """`function(frame, tensors)` on the physical tensors, with results of which the caller knows the specs.

        It is for running a `Routine`, as `routine.run(frame.sizes, tensors)`. A step with an `effect` runs even if
        nothing reads its results. Steps run in the order in which they were added.
        """
        tape = Tape(self.guards.example, ElementType(None, "float", None))
        slots = [Slot() for _ in operands]
        results = tape.unpack(tape.emit(function, FRAME, slots, effect=effect), len(specs))
        lowering = Lowering(tape.steps, slots, results, list(specs), guards={}, effect=effect, movable=False)
        return self.add(lowering, operands)

    def shared(
        self,
        function: Callable[..., Sequence[Tensor]],
        operands: Sequence[Operand],
        results: Sequence[ResultType],
        *,
        effect: bool = False,
        bounded: bool | None = None,
    ) -> list[Computed]:
        """`function(*tensors)`, which gives a list, once for the batch. Operands and results are shared.

        With no operands, this reads something that may change between runs, such as a weight.
        """
        tensors = [self.tensor(operand) for operand in operands]
        assert all(x.shared for x in tensors)
        if bounded is None:
            bounded = all(x.spec.bounded for x in tensors)
        specs = []
        for shape, dtype in results:
            specs.append(spec_of(shape, self.elements(dtype), shared=True, bounded=bounded))
        return self.step(lambda frame, values: function(*values), tensors, specs, effect=effect)

    def constant(self, value: Tensor | Array | complex, dtype: DType) -> Computed:
        """A number, a NumPy array or a tensor, as a shared tensor."""
        shape = tuple(getattr(value, "shape", ()))
        bounded = self.arrays.category(dtype) != "float" or self._is_bounded(value, shape)
        (result,) = self.shared(
            lambda: [self.arrays.asarray(value, dtype)], [], [(shape, dtype)], bounded=bounded
        )
        return result

    def _is_bounded(self, value: Tensor | Array | complex, shape: Sequence[int]) -> bool:
        if self.arrays.is_array(value):
            if np.prod(shape) > _FEW_ELEMENTS:
                return True
            value = self.arrays.on_host(value)
        return value is None or bool((np.abs(np.asarray(value, np.float64)) < _HUGE).all())

    def tensor(self, operand: Operand) -> Computed:
        """The operand as a tensor that steps can read. Known numbers become a constant, or a tensor of sizes."""
        if isinstance(operand, Computed):
            return operand
        if operand.shared:
            return self.constant(np.array(operand.numbers.tolist()).reshape(operand.shape), operand.dtype)
        elements = self.elements(operand.dtype)
        numbers: list[Number] = []
        for length in operand.lengths():
            if length is BATCH:
                numbers.append(1)
            elif elements.category == "float":
                numbers.append(in_floating_point(length))
            else:
                numbers.append(length)
        return self.apply(_from_numbers, numbers, operand.shape, elements, dtype=operand.dtype)

    def pointwise(
        self,
        traits: str | rules.Elementwise,
        function: Callable[..., Tensor],
        operands: Sequence[Operand],
        dtype: DType | None = None,
    ) -> Computed:
        """`function(*tensors)` on single elements. It must broadcast as NumPy does, and write to no operand.

        A name stands for `Elementwise.named(name)`. Look at its tables: any name that is not there says that the
        function and its derivative are finite everywhere.
        """
        if isinstance(traits, str):
            traits = rules.Elementwise.named(traits)
        tensors = [self.tensor(operand) for operand in operands]
        if dtype is None:
            dtype = tensors[0].dtype
        if not all(x.shared for x in tensors):
            return self.apply(rules.pointwise, tensors, {}, traits, function=function, dtype=dtype)
        shape = np.broadcast_shapes(*[x.shape for x in tensors])  # type: ignore[arg-type]
        (result,) = self.shared(
            lambda *values: [function(*values)], tensors, [(shape, dtype)], bounded=traits.bounded
        )
        return result

    def conform(self, x: Operand, shape: Sequence[Dim]) -> Computed:
        """`x` under other formulas, or numbers, for its lengths. A guard holds samples to their being equal."""
        x = self.tensor(x)
        if x.shape == tuple(shape):
            return x
        return self.apply(_conformed, x, shape)

    def converted(self, x: Operand, spec: Spec) -> Computed:
        """`x` with the shape, the offset and the padding that `spec` promises. `bounded` is taken on trust."""
        x = self.tensor(x)
        if spec.shared or x.spec is spec:
            assert x.shared == spec.shared
            return x
        return replace(self.apply(_converted, x, spec), spec=spec, holds_batch=x.holds_batch)

    def each_sample(
        self,
        function: Callable[..., Sequence[Tensor]],
        operands: Sequence[Operand],
        results: Sequence[ResultType],
    ) -> list[Computed]:
        """Any `function(*tensors)` for one sample at a time. It is declined if anything is ragged."""
        tensors = [self.tensor(operand) for operand in operands]
        own = [x for x in tensors if not x.shared]
        shared = [x for x in tensors if x.shared]

        def on_rows(batches: list[Tensor], shapes: object, *weights: Tensor) -> list[Tensor]:
            def on_one(*rows: Tensor) -> Sequence[Tensor]:
                own_values = iter(rows)
                shared_values = iter(weights)
                values = []
                for x in tensors:
                    source = shared_values if x.shared else own_values
                    values.append(next(source))
                return function(*values)

            return self.arrays.map_rows(on_one, batches)

        shapes = [shape for shape, _ in results]
        dtypes = [dtype for _, dtype in results]
        if not own or not results or any(isinstance(length, Expr) for length in chain(*shapes)):
            raise Unsupported
        return self.apply_several(rules.each_position, dtypes, own, 0, shapes, *shared, function=on_rows)


def _operands_in(arguments: object) -> list[Operand]:
    return [leaf for leaf in leaves_of(arguments) if isinstance(leaf, Operand)]


def _with_operands(arguments: Tree, values: Sequence[Value]) -> Tree:
    """The arguments with the rule's view of each operand in its place."""
    remaining = iter(values)

    def replaced(leaf: object) -> object:
        if isinstance(leaf, Operand):
            return next(remaining)
        return leaf

    return map_arguments(replaced, arguments)


def _is_huge(argument: object) -> bool:
    """NaN counts too."""
    return isinstance(argument, float) and not abs(argument) < _HUGE


def _holds_batch(result: Computed, operands: Sequence[Computed], *, merges: bool) -> bool:
    """Whether the batch axis is merged into the result's first axis. `merges` is for a reshape, which can do that."""
    if not result.rank or any(length is BATCH for length in result.shape):
        return False
    for x in operands:
        if merges and x.rank and (x.holds_batch or x.shape[0] is BATCH):
            return True
        if x.holds_batch and x.shape[0] == result.shape[0]:
            return True
    return False


def _from_numbers(
    call: OpCall, numbers: Sequence[Number], shape: Sequence[int], elements: ElementType
) -> Value:
    """The shape is no batch's, even if it begins with 1."""
    return replace(rules.from_numbers(call, numbers, shape, elements), shape=tuple(shape))


def _conformed(call: OpCall, x: Value, shape: Sequence[Dim]) -> Value:
    call.tape.require(x.rank == len(shape))
    return call.tape.conform(x, shape)


def _converted(call: OpCall, x: Value, spec: Spec) -> Value:
    tape = call.tape
    x = _conformed(call, x, spec.shape)
    x = tape.view(x, tape.tensor(x, spec.axis_offset), spec.shape, spec.axis_offset)
    if spec.padding is PaddingContent.ZEROS:
        return tape.zeroed(x)
    return x
