"""Keeping running statistics as they are when a batch has only filler rows, as one process of a job may get.

In a jaxpr, BatchNorm updates them by plain arithmetic:

    new = momentum * old + (1 - momentum) * mean_of_batch

The mean of no samples is 0, which would pull `new` towards zero, while a loop over no samples changes nothing. Flax
linen and Equinox return `new` as an ordinary output, so the update is recognised by its form: the sum of two scaled
tensors, of which just one is a statistic of the batch. Where the batch has no real row, its result is `old`.
If `old` is a NumPy array, its product is not in the jaxpr, and the update is not recognised.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from anybatch._exact import traced


class RunningAverages:
    """Follows the equations of one trace."""

    def __init__(self) -> None:
        self._unscaled: dict[traced.Operand, traced.Computed] = {}
        """For each product of a scalar and a shared tensor, that tensor."""
        self._spans_devices = False

    def follow(
        self,
        builder: traced.Builder,
        equation: JaxprEqn,
        operands: Sequence[traced.Operand],
        result: traced.Operand,
    ) -> traced.Operand:
        """What is to stand for the result of an equation on shared operands."""
        name = equation.primitive.name
        if name.startswith("psum"):
            # Statistics that are averaged over devices must move alike on all, though one has no real row.
            self._spans_devices |= not all(isinstance(axis, int) for axis in equation.params["axes"])
        elif name == "mul":
            tensors = [x for x in operands if x.rank]
            if len(tensors) == 1 and isinstance(tensors[0], traced.Computed):
                self._unscaled[result] = tensors[0]
        elif (
            name == "add"
            and isinstance(result, traced.Computed)
            and result.pooled
            and not self._spans_devices
        ):
            old = self._old_value(operands, result)
            if old is not None:
                (kept,) = builder.step(_unless_batch_is_empty, [result, old], [result.spec])
                return replace(kept, pooled=True)
        return result

    def _old_value(self, terms: Sequence[traced.Operand], new: traced.Computed) -> traced.Computed | None:
        if not all(term in self._unscaled for term in terms):
            return None
        for term in terms:
            tensor = self._unscaled[term]
            if not tensor.pooled and tensor.shape == new.shape:
                return tensor
        return None


def _unless_batch_is_empty(frame: traced.RunFrame, tensors: list[jax.Array]) -> list[jax.Array]:
    new, old = tensors
    if frame.real is None:
        return [new]
    return [jnp.where(jnp.any(frame.real), new, old.astype(new.dtype))]
