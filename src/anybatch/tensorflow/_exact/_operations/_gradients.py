"""`tf.custom_gradient`, which a graph holds as an `IdentityN` of results and arguments with a gradient of its own.

The forward operations are read like any others. The backward function is traced too, and is put back on the results:

    y = x * sigmoid(x)                     dx = dy * (s + x * s * (1 - s)), where s = sigmoid(x)

On a batch that is right only if the function works on single elements. Any other has no rule, since the gradient of
the forward operations would be another than the model's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from anybatch._exact import rules, traced
from anybatch.tensorflow._exact._internals import gradient_function, gradient_override
from anybatch.tensorflow._exact._operations._pointwise import FINITE, POINTWISE
from anybatch.tensorflow._exact._raw_ops import RawOp, trace
from anybatch.tensorflow._exact._walk import (
    STRUCTURAL,
    Computed,
    GraphOp,
    Known,
    Tensor,
    needed_operations,
    reads,
)

_TRIVIAL_OPS = {"Placeholder", "Const", "Identity", "ZerosLike", "OnesLike"}


class _BackwardFunction:
    """The gradients of some arguments, from that of the result and from tensors of the forward pass."""

    def __init__(self, op: tf.Operation, wanted: Sequence[int]) -> None:
        def gradients(upstream: Tensor) -> list[Tensor | None]:
            found = gradient_function(op)(op, upstream, *[None] * (len(op.outputs) - 1))
            chosen = [found[index] for index in wanted]
            return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in chosen]

        with op.graph.as_default():
            function = trace(gradients, [tf.TensorSpec.from_tensor(op.outputs[0])])
        self._graph = graph = function.graph
        self._has_gradient = [result is not None for result in function.structured_outputs]
        self.operations = needed_operations(graph, graph.outputs, (), effects=False)
        self.captures = [(outer, inner) for outer, inner in graph.captures if inner.op in self.operations]
        """The tensors of the forward pass, and what stands for each."""

    def is_pointwise(self) -> bool:
        for op in self.operations:
            if op.type not in POINTWISE | _TRIVIAL_OPS or (op.type == "Const" and op.outputs[0].shape.rank):
                return False
        return True

    def keeps_zeros(self) -> bool:
        """Whether each gradient is surely zero where that of the result is: a product of it and finite factors."""
        multiples_of_upstream = {self._graph.inputs[0].name}
        for op in self.operations:
            if op.type not in FINITE | _TRIVIAL_OPS:
                return False
            if op.type in ("Mul", "Neg", "Identity") and any(
                x.name in multiples_of_upstream for x in op.inputs
            ):
                multiples_of_upstream.add(op.outputs[0].name)
        return all(x.name in multiples_of_upstream for x in self._graph.outputs)

    def __call__(self, upstream: Tensor, forward: Sequence[Tensor]) -> list[Tensor | None]:
        values = {inner.name: x for (_, inner), x in zip(self.captures, forward)}
        values[self._graph.inputs[0].name] = tf.convert_to_tensor(upstream)
        for op in self.operations:
            if op.type == "Const":
                values[op.outputs[0].name] = tf.constant(tf.get_static_value(op.outputs[0]))
            elif op.type != "Placeholder":
                results = RawOp(op)(*[values[x.name] for x in op.inputs])
                values.update({x.name: result for x, result in zip(op.outputs, results)})
        remaining = iter(self._graph.outputs)
        return [values[next(remaining).name] if has_gradient else None for has_gradient in self._has_gradient]


def _with_gradient(backward: _BackwardFunction, count: int) -> Callable[..., Tensor]:
    """A function of the result, `count` arguments, and what the backward function reads."""

    def run(result: Tensor, *others: Tensor) -> tuple[Tensor, Callable[..., object]]:
        def gradients(upstream: Tensor) -> list[Tensor | None]:
            captured = others[count:]
            return [None, *backward(upstream, captured), *[None] * len(captured)]

        return tf.identity(result), gradients

    function: Callable[..., Tensor] = tf.custom_gradient(run)
    return function


@reads("IdentityN", STRUCTURAL)
def identities(operation: GraphOp) -> list[Any]:
    op = operation.op
    builder = operation.builder
    if gradient_override(op) is None:
        return list(operation.inputs)
    place = builder.place
    no_rule = traced.NoRule(f"the custom gradient of {place} does not work on single elements of one result")
    # Only the results are used further on. The arguments pass through so that they can be given gradients.
    if any(tensor.consumers() for tensor in op.outputs[1:]):
        raise no_rule
    result, *arguments = operation.inputs
    wanted = []
    for index, x in enumerate(arguments, start=1):
        if isinstance(x, Computed) and x.category == "float":
            wanted.append(index)
    if not wanted or not op.outputs[0].dtype.is_floating:
        return [result]
    try:
        backward = _BackwardFunction(op, wanted)
    except Exception as error:
        raise no_rule from error
    if not all(tf.is_symbolic_tensor(outer) and outer.graph is op.graph for outer, _ in backward.captures):
        raise no_rule
    forward = operation.walk.read(op.graph, {}, [outer for outer, _ in backward.captures], effects=False)
    builder.place = place
    result = builder.tensor(result)
    operands = [result, *[operation.inputs[index] for index in wanted], *forward]
    if not all(isinstance(x, (Computed, Known)) for x in operands):
        raise no_rule
    function = _with_gradient(backward, len(wanted))
    if all(x.shared for x in operands):
        return builder.shared(lambda *tensors: [function(*tensors)], operands, [(result.shape, result.dtype)])
    have_same_shape = all(not x.shared and x.shape == result.shape for x in operands[: len(wanted) + 1])
    if not have_same_shape or not backward.is_pointwise():
        raise no_rule
    # A fill drops whatever gradient the function gives to the padding.
    traits = rules.Elementwise(safe=None if backward.keeps_zeros() else 1)
    return [builder.pointwise(traits, function, operands)]
