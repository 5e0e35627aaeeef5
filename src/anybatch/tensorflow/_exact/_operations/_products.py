"""Matrix products."""

import tensorflow as tf

from anybatch._exact import rules
from anybatch.tensorflow._exact._walk import Computed, GraphOp, Tensor, reads


def _transposed(operation: GraphOp, x: Computed) -> Computed:
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    if not x.shared:
        return operation.builder.apply(rules.permute, x, order)

    def transpose(tensor: Tensor) -> list[Tensor]:
        return [tf.transpose(tensor, order)]

    return operation.builder.shared(transpose, [x], [([x.shape[axis] for axis in order], x.dtype)])[0]


@reads("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(operation: GraphOp) -> Computed:
    builder = operation.builder
    a = operation.tensor(0)
    b = operation.tensor(1)
    operation.require(a.dtype == b.dtype == operation.dtype)
    for adjoint in ("adj_x", "adj_y"):
        operation.require(a.category != "complex" or not operation.attribute(adjoint))
    if operation.attribute("transpose_a") or operation.attribute("adj_x"):
        a = _transposed(operation, a)
    if operation.attribute("transpose_b") or operation.attribute("adj_y"):
        b = _transposed(operation, b)
    if not (b.shared and b.rank == 2):
        return builder.apply(rules.matmul, a, b)
    # `tensordot`, and so a dense layer, flattens the positions first. Where they were, they need not move.
    source = operation.walk.reshape_sources.get(a.number, a)
    if source.rank < 2 or source.shape[-1] != a.shape[-1]:
        source = a
    result = builder.apply(rules.matmul, source, b)
    if source is a:
        return result
    return operation.reshape(result, [*a.shape[:-1], b.shape[1]])


@reads("Einsum")
def einsum(operation: GraphOp) -> Computed:
    return operation.builder.apply(rules.einsum, operation.attribute("equation"), list(operation.inputs))
