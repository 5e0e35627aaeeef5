"""A walk over a traced graph, which hands each operation to its reader.

In the graph the batch axis and the ragged axes are `None`. The walk keeps an *item* for each of its tensors:

    Known        small, and decided by constants and sizes: a shape, an axis, `h // 2`
    Computed     any other tensor. It is shared if no sample has a part in it, as a weight is
    Resource     a variable or a table of the model
    TensorList   what a `tf.TensorArray` holds

Operations on `Known` items are worked out here, and those on shared items run as they are. Only the rest need a rule.
For `tf.reduce_sum(x * w, 1) / tf.cast(tf.shape(x)[1], tf.float32)`:

    ReadVariableOp(w)           shared, so it runs once
    Mul, Sum, RealDiv           each has a reader in `_operations`, which applies a rule
    Shape, StridedSlice, Cast   `Known`: the formula for each sample's length
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import BATCH, Dim, Expr, Unsupported, rules, traced
from anybatch.tensorflow._exact._folding import fold
from anybatch.tensorflow._exact._internals import called_graphs, gradient_override
from anybatch.tensorflow._exact._raw_ops import RawOp, trace

Computed = traced.Computed
Known = traced.Known
Operand = traced.Operand
Tensor = traced.Tensor

ROOT_SCOPE = "exact"
"""The name scope of a trace. A Keras model's own name need not be valid for the outermost one."""
PER_SAMPLE_SCOPE = "anybatch_each_sample"
"""From a name scope of this name on, a reduction over the batch axis is each sample's own."""

# These count as stateful, but a result that nothing reads need not be computed.
_ONLY_READ = ("ReadVariableOp", "ResourceGather", "VariableShape", "LookupTableFindV2")


@dataclass(frozen=True, eq=False)
class Resource:
    handle: Tensor
    is_metric: bool = False
    """Whether it belongs to a metric, to which each sample adds its own amount."""


@dataclass(frozen=True, eq=False)
class TensorList:
    length: Dim
    elements: Operand | None
    """Those that are written, which are the first, along a first axis. None while there are none."""


Item = Operand | Resource | TensorList


@dataclass(frozen=True)
class GraphOp:
    """One operation of the graph, as its reader sees it. `inputs` has an item for each of `op.inputs`.

    A method that cannot give what is asked raises `Unsupported`: the reader does not cover this use of the operation.
    """

    op: tf.Operation
    inputs: Sequence[Any]
    walk: GraphWalk

    @property
    def builder(self) -> traced.Builder:
        return self.walk.builder

    @property
    def dtype(self) -> tf.DType:
        return self.op.outputs[0].dtype

    def attribute(self, name: str, default: Any = None) -> Any:
        try:
            value = self.op.get_attr(name)
        except ValueError:
            return default
        return value.decode() if isinstance(value, bytes) else value

    def tensor(self, index: int) -> Computed:
        return self.builder.tensor(self.inputs[index])

    def known(self, index: int) -> Known:
        """An input that constants and sizes must decide."""
        item = self.inputs[index]
        if not isinstance(item, Known):
            raise Unsupported
        return item

    def lengths(self, index: int) -> list[Dim]:
        """The elements of a known input, as numbers or formulas."""
        return self.known(index).lengths()

    def integers(self, index: int) -> list[int]:
        """The elements of an input that is the same for all samples."""
        lengths = self.lengths(index)
        integers = [int(length) for length in lengths if not isinstance(length, Expr)]
        self.require(len(integers) == len(lengths))
        return integers

    def axes(self, index: int, rank: int) -> list[int]:
        axes = self.integers(index)
        self.require(all(-rank <= axis < rank for axis in axes))
        return [axis % rank for axis in axes]

    def require(self, condition: object) -> None:
        if not condition:
            raise Unsupported

    def at_least(self, a: Dim, b: Dim) -> bool:
        """Whether `a >= b` for the example. A guard keeps the trace to samples with the same answer."""
        return self.builder.holds(np.greater_equal, a - b, 0)

    def require_own_gradient(self) -> None:
        if gradient_override(self.op) is not None:
            raise traced.NoRule(f"no rule covers the gradient that replaces that of {self.builder.place}")

    def require_equal(self, a: Dim, b: Dim) -> None:
        self.require(self.builder.holds(np.equal, a - b, 0))

    def reshape(self, x: Operand, shape: Sequence[Dim]) -> Computed:
        """A reshape of a reshape starts from the first one's operand, so that elements do not move there and back."""
        x = self.builder.tensor(x)
        source = self.walk.reshape_sources.get(x.number, x)
        result = self.builder.apply(rules.reshape, source, shape)
        self.walk.reshape_sources[result.number] = source
        return result


OpReader = Callable[[GraphOp], Any]
"""Gives one item, or a list with one for each output."""

READERS: dict[str, OpReader] = {}
"""The readers of operations on tensors, of which at least one is a sample's own."""
STRUCTURAL: dict[str, OpReader] = {}
"""The readers that get their operation whatever its items are."""


def reads(types: str, table: dict[str, OpReader] = READERS) -> Callable[[OpReader], OpReader]:
    """Register a function as the reader of these types of operation, which are separated by spaces."""

    def register(read: OpReader) -> OpReader:
        for name in types.split():
            assert name not in table
            table[name] = read
        return read

    return register


class OpLabel:
    """What messages call an operation."""

    def __init__(self, op: tf.Operation) -> None:
        self._type = op.type
        self._name = op.name

    def __str__(self) -> str:
        name = self._name.removeprefix(f"{ROOT_SCOPE}/").removeprefix(f"{PER_SAMPLE_SCOPE}/")
        return f"{self._type} at {name!r}"


@dataclass(frozen=True)
class GraphWalk:
    builder: traced.Builder
    sizes_are_traced: bool = False
    unknown_symbols: frozenset[Expr] = frozenset()
    """The symbols whose examples are not even those of the padded input, since its shape is unknown."""
    compiled: bool = False
    """Whether the model had XLA compile this graph."""
    items: dict[str, Any] = field(default_factory=dict)
    """By the name of the tensor."""
    reshape_sources: dict[int, Computed] = field(default_factory=dict)
    """By the number of a reshape's result, the tensor that it was made from."""

    def nested(self, builder: traced.Builder | None = None, *, compiled: bool = False) -> GraphWalk:
        """A walk for a graph that this one calls."""
        inner = replace(self, compiled=self.compiled or compiled, items={})
        if builder is None:
            return inner
        return replace(inner, builder=builder, reshape_sources={})

    def call(self, graph: tf.Graph, inputs: Sequence[Item]) -> list[Any]:
        """The items of a function's outputs, from those of its inputs."""
        given = {tensor.name: item for tensor, item in zip(graph.inputs, inputs)}
        return self.read(graph, given, graph.outputs)

    def read(
        self, graph: tf.Graph, given: Mapping[str, Item], outputs: Sequence[Tensor], *, effects: bool = True
    ) -> list[Any]:
        """The items of some tensors. The operations that they need are read, and those that have an effect."""
        self.items.update(given)
        for op in needed_operations(graph, outputs, self.items, effects=effects):
            results = _as_list(self._read_operation(op))
            for tensor, item in zip(op.outputs, results):
                self.items[tensor.name] = self._as_inferred(item, tensor)
        return [self.items[tensor.name] for tensor in outputs]

    def _read_operation(self, op: tf.Operation) -> Any:
        builder = self.builder
        builder.place = place = OpLabel(op)
        if PER_SAMPLE_SCOPE in op.name:
            builder.pools = False
        inputs = [self.items.get(tensor.name) for tensor in op.inputs]
        operation = GraphOp(op, inputs, self)
        if op.type in STRUCTURAL:
            return STRUCTURAL[op.type](operation)
        operation.require_own_gradient()
        if not all(isinstance(item, (Computed, Known)) for item in inputs):
            raise traced.NoRule(f"no rule covers {place}")

        def read(operands: list[Operand]) -> list[Operand]:
            return _as_list(_lower(replace(operation, inputs=operands)))

        return traced.read_operation(builder, place, inputs, read)  # type: ignore[arg-type]

    def _as_inferred(self, item: Item, tensor: Tensor) -> Item:
        """The model's Python may have read each length that TensorFlow has inferred, so samples are held to it."""
        if not isinstance(item, Computed) or tensor.shape.rank is None:
            return item
        if tensor.shape.rank != item.rank:
            raise Unsupported
        shape = list(item.shape)
        for axis, length in enumerate(tensor.shape):
            if length is not None and length != shape[axis]:
                shape[axis] = length
        return self.builder.conform(item, shape)


def static_shape(tensor: Tensor) -> list[int | None]:
    """The lengths that the graph knows. Empty if it does not know the rank."""
    return list(tensor.shape) if tensor.shape.rank else []


def skip_identities(tensor: Tensor) -> Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _as_list(results: Any) -> list[Any]:
    return results if isinstance(results, list) else [results]


def needed_operations(
    graph: tf.Graph, outputs: Iterable[Tensor], given: Collection[str], *, effects: bool
) -> list[tf.Operation]:
    """In the order in which the model's Python made them, which is that of its reads and writes."""
    wanted = {tensor.name for tensor in outputs}
    needed = []
    for op in reversed(graph.get_operations()):
        is_wanted = any(tensor.name in wanted and tensor.name not in given for tensor in op.outputs)
        if is_wanted or (effects and has_effect(op)):
            needed.append(op)
            # The other inputs of an assertion only go into its message.
            inputs = op.inputs[:1] if op.type == "Assert" else op.inputs
            wanted.update(tensor.name for tensor in inputs)
    return needed[::-1]


def has_effect(op: tf.Operation) -> bool:
    if not op.op_def.is_stateful or op.type in _ONLY_READ or op.type.startswith("Random"):
        return False
    graphs = called_graphs(op)
    for graph in graphs:
        if any(map(has_effect, graph.get_operations())):
            return True
    return not graphs


def _lower(operation: GraphOp) -> Any:
    """Fold the operation, run it once, apply its reader, or run it for each sample: the first of these that works."""
    op = operation.op
    operands = operation.inputs
    if all(isinstance(x, Known) for x in operands):
        folded = fold(op, operands)
        if folded is not None:
            return folded
    if all(x.shared for x in operands):
        return run_once(operation)
    # A rule that has declined may have left guards and steps, which cost time and change no result.
    try:
        if op.type in READERS:
            return READERS[op.type](operation)
    except Unsupported:
        if not _can_run_by_sample(operation):
            raise
    if not _can_run_by_sample(operation):
        raise traced.NoRule(f"no rule covers {operation.builder.place}")
    return _run_by_sample(operation)


def run_once(operation: GraphOp) -> list[Computed]:
    """An operation on shared tensors and resources."""
    op = operation.op
    operands = [x for x in operation.inputs if not isinstance(x, Resource)]
    run = with_resources(operation, RawOp(op))
    results = list(zip(_result_shapes(operation), [tensor.dtype for tensor in op.outputs]))
    if any(dtype in (tf.resource, tf.variant) for _, dtype in results):
        raise traced.NoRule(f"no rule covers {operation.builder.place}")
    # The logarithm of a mask is -inf on purpose.
    bounded = False if op.type in ("Log", "Log1p") else None
    return operation.builder.shared(run, operands, results, effect=has_effect(op), bounded=bounded)


def with_resources(operation: GraphOp, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Bind the operation's resources into a function of all its inputs. The result takes only the tensors."""
    handles = [x.handle if isinstance(x, Resource) else None for x in operation.inputs]

    def run(*tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        return function(*[next(remaining) if handle is None else handle for handle in handles])

    return run


def _can_run_by_sample(operation: GraphOp) -> bool:
    if operation.op.op_def.is_stateful:
        return False
    for x in operation.inputs:
        if isinstance(x, Computed) and x.spec.formulas:
            return False
        if isinstance(x, Known) and any(isinstance(length, Expr) for length in x.lengths()):
            return False
    return True


def _run_by_sample(operation: GraphOp) -> list[Computed]:
    """Any pure operation, where all samples have the same shapes."""
    operands = []
    for x in operation.inputs:
        if isinstance(x, Known):
            x = Known(np.reshape(np.array(x.lengths()), x.shape), x.dtype)
        operands.append(x)
    results = []
    for tensor, lengths in zip(operation.op.outputs, _result_shapes(replace(operation, inputs=operands))):
        shape: list[Dim] = list(lengths)
        # The first axis that is unknown in the graph, and 1 for one sample, holds the samples.
        for axis, length in enumerate(static_shape(tensor)):
            if length is None and shape[axis] == 1:
                shape[axis] = BATCH
                break
        results.append((shape, tensor.dtype))
    return operation.builder.each_sample(RawOp(operation.op), operands, results)


def _result_shapes(operation: GraphOp) -> list[list[int]]:
    """For operands of constant shapes. An operation whose values decide the shape of a result has no rule."""
    results = operation.op.outputs
    if not all(tensor.shape.is_fully_defined() for tensor in results):
        computed = [x for x in operation.inputs if isinstance(x, Computed)]

        def run(*tensors: Tensor) -> list[Tensor]:
            remaining = iter(tensors)
            inputs = []
            for x in operation.inputs:
                if isinstance(x, Known):
                    inputs.append(tf.constant(x.numbers.tolist(), x.dtype, x.shape))
                else:
                    inputs.append(x.handle if isinstance(x, Resource) else next(remaining))
            return RawOp(operation.op)(*inputs)

        # A trace for these very shapes infers more than the model's trace could.
        specs = [tf.TensorSpec([*map(int, x.shape)], x.dtype) for x in computed]  # type: ignore[arg-type]
        results = trace(run, specs).outputs
    if not all(tensor.shape.is_fully_defined() for tensor in results):
        raise traced.NoRule(f"values decide the shape that {operation.builder.place} gives")
    return [tensor.shape.as_list() for tensor in results]
