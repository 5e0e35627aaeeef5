"""Variables, tables, random numbers and assertions. Their steps run in the order in which the model made them."""

import numpy as np
import tensorflow as tf

from anybatch._exact import rules, spec_of, traced
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._raw_ops import RawOp
from anybatch.tensorflow._exact._walk import (
    STRUCTURAL,
    Computed,
    GraphOp,
    Known,
    Operand,
    Resource,
    Tensor,
    reads,
    run_once,
    skip_identities,
    with_resources,
)


def _are_shared(operation: GraphOp) -> bool:
    return all(isinstance(x, Resource) or x.shared for x in operation.inputs)


@reads(
    "ReadVariableOp VariableShape RngReadAndSkip RngSkip LookupTableSizeV2 ResourceGatherNd "
    "ResourceScatterUpdate ResourceScatterAdd ResourceStridedSliceAssign",
    STRUCTURAL,
)
def on_shared(operation: GraphOp) -> list[Computed]:
    operation.require(_are_shared(operation))
    return run_once(operation)


@reads("ResourceGather", STRUCTURAL)
def read_rows(operation: GraphOp) -> Computed | list[Computed]:
    """The gradient of the table stays sparse."""
    if _are_shared(operation):
        return run_once(operation)
    operation.require(operation.attribute("batch_dims") == 0)
    index = operation.tensor(1)
    gather = with_resources(operation, RawOp(operation.op).first)
    row = operation.op.outputs[0].shape[index.rank :]
    operation.require(row.is_fully_defined())
    # The rule takes the shape of a row from its table.
    (table,) = operation.builder.shared(lambda: [None], [], [([1, *row], operation.dtype)], bounded=True)
    return operation.builder.apply(
        rules.embedding, index, table, function=lambda index, _: gather(index), dtype=operation.dtype
    )


@reads("LookupTableFindV2", STRUCTURAL)
def look_up(operation: GraphOp) -> Computed | list[Computed]:
    if _are_shared(operation):
        return run_once(operation)
    keys = operation.tensor(1)
    default = operation.tensor(2)
    operation.require(default.shared and not default.rank)
    find = with_resources(operation, RawOp(operation.op).first)

    def run(keys: Tensor, default: Tensor) -> Tensor:
        return tf.ensure_shape(find(keys, default), keys.shape)

    return operation.builder.pointwise("lookup", run, [keys, default], operation.dtype)


@reads("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", STRUCTURAL)
def assign(operation: GraphOp) -> list[Computed]:
    builder = operation.builder
    variable = operation.inputs[0]
    value = operation.tensor(1)
    if variable.is_metric:
        return _accumulate(operation, variable)
    if not value.shared:
        raise traced.NoRule(f"{builder.place} writes one sample's values into a variable")
    if not value.pooled:
        return run_once(operation)
    write = RawOp(operation.op)
    is_replacement = operation.op.type == "AssignVariableOp"

    def update(frame: traced.RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        (new,) = tensors
        # A batch of filler rows alone has no statistics.
        if frame.real is not None:
            old = (
                tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=new.dtype) if is_replacement else 0
            )
            new = ARRAYS.where(tf.reduce_any(frame.real), new, old)
        return write(variable.handle, new)

    return builder.step(update, [value], [], effect=True)


def _amount_added(operation: GraphOp) -> Operand:
    """Keras 3 writes `total += amount` as a read, an addition and an assignment."""
    if operation.op.type == "AssignAddVariableOp":
        return operation.tensor(1)
    addition = skip_identities(operation.op.inputs[1]).op
    operation.require(operation.op.type == "AssignVariableOp" and addition.type == "AddV2")
    old, amount = addition.inputs
    read = skip_identities(old).op
    operation.require(read.type == "ReadVariableOp" and read.inputs[0] is operation.op.inputs[0])
    item: Operand = operation.walk.items[amount.name]
    return item


def _accumulate(operation: GraphOp, variable: Resource) -> list[Computed]:
    builder = operation.builder
    amount = builder.tensor(_amount_added(operation))
    operation.require(not amount.spec.formulas)
    amounts = builder.converted(amount, spec_of(amount.shape, amount.spec.elements, axis_offset=1))

    def add(frame: traced.RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        total = builder.kernels.sum_of_samples(tensors[0], frame)
        tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=total)
        return []

    return builder.step(add, [amounts], [], effect=True)


@reads(
    "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal "
    "StatelessRandomUniform StatelessRandomUniformInt StatelessRandomNormal StatelessTruncatedNormal "
    "StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2",
    STRUCTURAL,
)
def draw(operation: GraphOp) -> Computed | list[Computed]:
    raw_op = RawOp(operation.op)

    def run(shape: Tensor, *arguments: Tensor) -> list[Tensor]:
        # Under a global seed, each trace numbers its operations from the start, and two calls would draw alike.
        if "seed2" in raw_op.attributes:
            seed, seed2 = tf.compat.v1.random.get_seed(None)
            if seed is not None:
                return raw_op(shape, *arguments, seed=seed, seed2=seed2)
        return raw_op(shape, *arguments)

    def for_batch(shape: list[traced.Length], dtype: tf.DType, device: object, *arguments: Tensor) -> Tensor:
        return run(tf.stack(shape), *arguments)[0]

    builder = operation.builder
    shape = operation.lengths(0)
    if _are_shared(operation):
        return builder.shared(run, operation.inputs, [(operation.integers(0), operation.dtype)])
    return builder.apply(rules.draw, shape, *operation.inputs[1:], function=for_batch, dtype=operation.dtype)


@reads("Assert", STRUCTURAL)
def assertion(operation: GraphOp) -> list[Computed]:
    return require_condition(operation, operation.inputs[0], operation.op)


def require_condition(operation: GraphOp, condition: Operand, assertion: tf.Operation) -> list[Computed]:
    """A condition on sizes becomes a guard. Any other is checked when the model runs, for all samples at once."""
    if isinstance(condition, Known):
        operation.require(operation.builder.holds(np.not_equal, *condition.lengths(), 0))
        return []
    texts = []
    for tensor in assertion.inputs[1:]:
        if tensor.op.type == "Const" and tensor.dtype == tf.string:
            texts.append(tf.get_static_value(tensor))

    def run(frame: traced.RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        tf.raw_ops.Assert(condition=tf.reduce_all(tensors[0]), data=texts or [assertion.name])
        return []

    return operation.builder.step(run, [condition], [], effect=True)
