"""Calls and branches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import Expr, Unsupported, traced
from anybatch.tensorflow._exact._internals import function_graph, function_graphs, must_compile
from anybatch.tensorflow._exact._operations._state import require_condition
from anybatch.tensorflow._exact._walk import STRUCTURAL, GraphOp, Known, Operand, Tensor, TensorList, reads

_TRIVIAL_OPS = {"Placeholder", "Const", "Identity", "NoOp"}


@reads("PartitionedCall StatefulPartitionedCall", STRUCTURAL)
def call(operation: GraphOp) -> list[Any]:
    walk = operation.walk.nested(compiled=must_compile(operation.op))
    return walk.call(function_graph(operation.op, "f"), operation.inputs)


@reads("If StatelessIf", STRUCTURAL)
def branch(operation: GraphOp) -> list[Any]:
    builder = operation.builder
    condition, *inputs = operation.inputs
    graphs = [function_graph(operation.op, name) for name in ("then_branch", "else_branch")]
    operation.require(condition.dtype == tf.bool and not condition.rank)
    assertion = _guarded_assertion(operation, *graphs)
    if assertion is not None:
        require_condition(operation, condition, assertion)
        return operation.walk.nested().call(graphs[0], inputs)
    if isinstance(condition, Known):
        return _branch_on_sizes(operation, Known(1 - condition.numbers.item(), tf.int32), graphs)
    index = builder.pointwise("where", lambda condition: tf.where(condition, 0, 1), [condition], tf.int32)
    return _switch(operation, index, graphs)


def _guarded_assertion(operation: GraphOp, then_graph: tf.Graph, else_graph: tf.Graph) -> tf.Operation | None:
    """`tf.debugging` writes `if not condition: Assert(condition)`, to compute the message only on failure."""
    then_ops = [op for op in then_graph.get_operations() if op.type not in _TRIVIAL_OPS]
    else_ops = [op for op in else_graph.get_operations() if op.type not in _TRIVIAL_OPS]
    if then_ops or [op.type for op in else_ops] != ["Assert"]:
        return None
    (assertion,) = else_ops
    if not _is_the_condition(operation, assertion.inputs[0]):
        return None
    return assertion


def _is_the_condition(operation: GraphOp, tensor: Tensor) -> bool:
    """Whether a tensor of a branch is the condition."""
    for inner, outer in zip(tensor.graph.inputs, operation.inputs[1:]):
        if inner is tensor:
            return outer is operation.inputs[0]
    return False


@reads("Case StatelessCase", STRUCTURAL)
def case(operation: GraphOp) -> list[Any]:
    graphs = function_graphs(operation.op, "branches")
    last = len(graphs) - 1

    def clamp(index: Tensor) -> Tensor:
        """Any index that is out of range takes the last branch."""
        return tf.where((index < 0) | (index > last), last, index)

    return _switch(operation, operation.builder.pointwise("where", clamp, operation.inputs[:1]), graphs)


def _branch_on_sizes(operation: GraphOp, index: Known, graphs: Sequence[tf.Graph]) -> list[Any]:
    """Sizes on the host split the batch by a guard. Traced ones cannot, so both branches run if they fit each other."""
    builder = operation.builder
    (number,) = index.lengths()
    if isinstance(number, Expr) and operation.walk.sizes_are_traced:
        conditions = dict(builder.guards.conditions)
        place = builder.place
        try:
            return _switch(operation, index, graphs)
        except (Unsupported, traced.NoRule):
            builder.guards.conditions = conditions
            builder.place = place
    then_graph, else_graph = graphs
    chosen = else_graph if builder.holds(np.not_equal, number, 0) else then_graph
    return operation.walk.nested().call(chosen, operation.inputs[1:])


def _switch(operation: GraphOp, index: Operand, graphs: Sequence[tf.Graph]) -> list[Any]:
    inputs = operation.inputs[1:]

    def read(graph: tf.Graph, builder: traced.Builder, operands: list[Operand]) -> list[Operand]:
        remaining = iter(operands)
        items = [next(remaining) if isinstance(x, Operand) else x for x in inputs]
        operation.require(not any(isinstance(x, TensorList) for x in items))
        results = operation.walk.nested(builder).call(graph, items)
        operation.require(all(isinstance(x, Operand) for x in results))
        return results

    operands = [x for x in inputs if isinstance(x, Operand)]
    return traced.switch(operation.builder, index, [partial(read, graph) for graph in graphs], operands)
