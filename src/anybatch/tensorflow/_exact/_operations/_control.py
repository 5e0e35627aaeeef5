"""Calls and branches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import Declined, Padding, Spec, respec, traced
from anybatch.tensorflow._exact._internals import function_graph, must_compile
from anybatch.tensorflow._exact._operations._state import check
from anybatch.tensorflow._exact._walk import STRUCTURAL, Computed, Known, Operation, Tensor, has_effect, reads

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
        is_true = builder.holds(np.not_equal, *condition.lengths(), 0)
        return operation.walk.inside().call(graphs[not is_true], inputs)
    if condition.shared:
        return _one_for_the_batch(operation, graphs)
    return _one_for_each_sample(operation, graphs)


def _is_same(operation: Operation, tensor: Tensor) -> bool:
    """Whether a tensor of a branch is the condition."""
    for inner, outer in zip(tensor.graph.inputs, operation.inputs[1:]):
        if inner is tensor:
            return outer is operation.inputs[0]
    return False


def _one_for_the_batch(operation: Operation, graphs: Sequence[Any]) -> list[Computed]:
    """The condition is a variable or a random draw, and only one branch runs."""
    builder, (condition, *inputs) = operation.builder, operation.inputs
    builders = [builder.nested(), builder.nested()]
    results = []
    for inner, graph in zip(builders, graphs):
        own = [inner.input_like(x) if isinstance(x, Computed) else x for x in inputs]
        results.append([inner.tensor(x) for x in _tensors(operation.walk.inside(inner).call(graph, own))])
    specs = [_common_spec(a.spec, b.spec) for a, b in zip(*results)]
    routines = []
    for inner, outputs in zip(builders, results):
        routines.append(inner.finish([inner.converted(x, spec) for x, spec in zip(outputs, specs)]))

    def run(frame: traced.RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        chosen, *operands = tensors
        first, second = routines
        outputs = tf.cond(
            chosen, lambda: first.run(frame.sizes, operands), lambda: second.run(frame.sizes, operands)
        )
        return [] if not specs else tf.nest.flatten(outputs)

    operands = [condition, *[x for x in inputs if isinstance(x, Computed)]]
    outputs = builder.step(run, operands, specs, effect=has_effect(operation.op))
    for index, pair in enumerate(zip(*results)):
        is_pooled = specs[index].shared and any(x.pooled for x in pair)
        outputs[index] = replace(
            outputs[index], pooled=is_pooled, holds_batch=any(x.holds_batch for x in pair)
        )
    return outputs


def _tensors(items: list[Any]) -> list[Any]:
    if not all(isinstance(item, (Computed, Known)) for item in items):
        raise Declined
    return items


def _common_spec(a: Spec, b: Spec) -> Spec:
    bounded = a.bounded and b.bounded
    if a.shared and b.shared:
        if a.shape != b.shape:
            raise Declined
        return respec(a, bounded=bounded)
    own = b if a.shared else a
    padding = Padding.ANYTHING if Padding.ANYTHING in (a.padding, b.padding) else Padding.FINITE
    return respec(own, padding=padding, bounded=bounded)


def _one_for_each_sample(operation: Operation, graphs: Sequence[Any]) -> list[Computed]:
    """Both branches run for all samples, and each sample takes its own.

    A branch may be infinite for the samples that it is not meant for. Their gradient is cut off at its inputs, but
    it could not be cut off at a weight.
    """
    builder, (condition, *inputs) = operation.builder, operation.inputs
    place, pooled = builder.place, len(builder.pooled_places)
    has_weights = any(not isinstance(x, Known) and getattr(x, "shared", True) for x in inputs)
    if has_effect(operation.op) or has_weights:
        raise traced.NoRule(f"a sample's values choose a branch of {place} that has weights or effects")
    results = []
    for graph, gate in zip(graphs, (_kept_if, _kept_unless)):
        own = []
        for x in inputs:
            if isinstance(x, Computed) and x.category == "float":
                x = builder.pointwise("where", gate, [x, condition])
            own.append(x)
        results.append(_tensors(operation.walk.inside().call(graph, own)))
    builder.place = place
    operation.require(len(builder.pooled_places) == pooled)
    outputs = []
    for a, b in zip(*results):
        a = builder.tensor(a)
        outputs.append(
            builder.pointwise("where", tf.where, [condition, a, builder.conform(b, a.shape)], a.dtype)
        )
    return outputs


def _kept_if(x: Tensor, condition: Tensor) -> Tensor:
    return tf.where(condition, x, tf.stop_gradient(x))


def _kept_unless(x: Tensor, condition: Tensor) -> Tensor:
    return tf.where(condition, tf.stop_gradient(x), x)
