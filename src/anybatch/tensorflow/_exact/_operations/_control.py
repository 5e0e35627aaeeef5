"""Calls and branches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import Declined, Expr, traced
from anybatch.tensorflow._exact._internals import function_graph, function_graphs, must_compile
from anybatch.tensorflow._exact._operations._state import check
from anybatch.tensorflow._exact._walk import STRUCTURAL, Known, Operand, Operation, Tensor, TensorList, reads

_IDLE = {"Placeholder", "Const", "Identity", "NoOp"}


@reads("PartitionedCall StatefulPartitionedCall", STRUCTURAL)
def call(operation: Operation) -> list[Any]:
    walk = operation.walk.inside(compiled=must_compile(operation.op))
    return walk.call(function_graph(operation.op, "f"), operation.inputs)


@reads("If StatelessIf", STRUCTURAL)
def branch(operation: Operation) -> list[Any]:
    builder, (condition, *inputs) = operation.builder, operation.inputs
    graphs = [function_graph(operation.op, name) for name in ("then_branch", "else_branch")]
    operation.require(condition.dtype == tf.bool and not condition.rank)
    busy = [[op for op in graph.get_operations() if op.type not in _IDLE] for graph in graphs]
    if (
        not busy[0]
        and [op.type for op in busy[1]] == ["Assert"]
        and _is_same(operation, busy[1][0].inputs[0])
    ):
        # `tf.debugging` computes its message only if the assertion fails.
        check(operation, condition, busy[1][0])
        return operation.walk.inside().call(graphs[0], inputs)
    if isinstance(condition, Known):
        return _branch_on_sizes(operation, Known(1 - condition.numbers.item(), tf.int32), graphs)
    index = builder.pointwise("where", lambda condition: tf.where(condition, 0, 1), [condition], tf.int32)
    return _switch(operation, index, graphs)


def _is_same(operation: Operation, tensor: Tensor) -> bool:
    """Whether a tensor of a branch is the condition."""
    for inner, outer in zip(tensor.graph.inputs, operation.inputs[1:]):
        if inner is tensor:
            return outer is operation.inputs[0]
    return False


@reads("Case StatelessCase", STRUCTURAL)
def case(operation: Operation) -> list[Any]:
    graphs = function_graphs(operation.op, "branches")
    last = len(graphs) - 1

    def within(index: Tensor) -> Tensor:
        return tf.where((index < 0) | (index > last), last, index)

    return _switch(operation, operation.builder.pointwise("where", within, operation.inputs[:1]), graphs)


def _branch_on_sizes(operation: Operation, index: Known, graphs: Sequence[Any]) -> list[Any]:
    """Sizes on the host split the batch by a guard. Traced ones cannot, so both branches run if they fit each other."""
    builder = operation.builder
    (number,) = index.lengths()
    if isinstance(number, Expr) and operation.walk.sizes_are_traced:
        conditions, place = dict(builder.guards.conditions), builder.place
        try:
            return _switch(operation, index, graphs)
        except (Declined, traced.NoRule):
            builder.guards.conditions, builder.place = conditions, place
    chosen = graphs[builder.holds(np.not_equal, number, 0)]
    return operation.walk.inside().call(chosen, operation.inputs[1:])


def _switch(operation: Operation, index: Operand, graphs: Sequence[Any]) -> list[Any]:
    inputs = operation.inputs[1:]

    def read(graph: Any, builder: traced.Builder, operands: list[Operand]) -> list[Operand]:
        waiting = iter(operands)
        own = [next(waiting) if isinstance(x, Operand) else x for x in inputs]
        operation.require(not any(isinstance(x, TensorList) for x in own))
        results = operation.walk.inside(builder).call(graph, own)
        operation.require(all(isinstance(x, Operand) for x in results))
        return results

    operands = [x for x in inputs if isinstance(x, Operand)]
    return traced.switch(operation.builder, index, [partial(read, graph) for graph in graphs], operands)
