"""Keeping running statistics as they are when a batch has only filler rows, as one process of a job may get.

In a jaxpr, BatchNorm updates them by plain arithmetic:

    new = momentum * old + (1 - momentum) * mean_of_batch

The mean of no samples is 0, which would pull `new` towards zero, while a loop over no samples changes nothing. Flax
linen and Equinox return `new` as an ordinary output, so the update is recognised by its form: a scaled
statistic of the batch, plus a tensor that is no such statistic. Where the batch has no real row, its result is `old`.
An Equinox `State` also holds a first-step flag or a counter, so all of it is kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from anybatch._exact import traced


class RunningAverages:
    """Follows the equations of one trace."""

    def __init__(self) -> None:
        self._factors: dict[traced.Operand, tuple[traced.Operand, traced.Computed]] = {}
        """For each product of a scalar and a shared tensor, those two."""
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
            scalar, tensor = sorted(operands, key=lambda x: x.rank)
            if not scalar.rank and tensor.rank and isinstance(tensor, traced.Computed):
                self._factors[result] = (scalar, tensor)
        elif (
            name == "add"
            and isinstance(result, traced.Computed)
            and result.pooled
            and not self._spans_devices
        ):
            old = self._old_value(builder, operands, result)
            if old is not None:
                (kept,) = builder.step(_unless_batch_is_empty, [result, old], [result.spec])
                return replace(kept, pooled=True)
        return result

    def kept(self, builder: traced.Builder, new: traced.Operand, old: traced.Operand) -> traced.Operand:
        """For a part of the state of a model with batch statistics: `new`, or `old` if the batch has no real row."""
        is_alike = new.shared and old.shared and new.shape == old.shape
        if self._spans_devices or not builder.pooled_places or not is_alike or new is old:
            return new
        new = builder.tensor(new)
        (result,) = builder.step(_unless_batch_is_empty, [new, builder.tensor(old)], [new.spec])
        return replace(result, pooled=new.pooled)

    def _old_value(
        self, builder: traced.Builder, terms: Sequence[traced.Operand], new: traced.Computed
    ) -> traced.Computed | None:
        """None unless this sum updates a running average."""
        for update, decayed in permutations(terms):
            is_decayed = (
                isinstance(decayed, traced.Computed) and not decayed.pooled and decayed.shape == new.shape
            )
            if not is_decayed or update not in self._factors:
                continue
            if decayed in self._factors:
                return self._factors[decayed][1]
            # If `old` is a NumPy array, the jaxpr has only its product with the momentum.
            rate, _ = self._factors[update]
            if isinstance(rate, traced.Known) and 0 < rate.numbers.item() < 1:
                momentum = traced.Known(1 - rate.numbers.item(), new.dtype)
                return builder.pointwise("div", jnp.divide, [decayed, momentum])
        return None


def _unless_batch_is_empty(frame: traced.RunFrame, tensors: list[jax.Array]) -> list[jax.Array]:
    new, old = tensors
    if frame.real is None:
        return [new]
    if old.dtype != new.dtype:
        # A random key has no `astype`, and needs none.
        old = old.astype(new.dtype)
    return [jnp.where(jnp.any(frame.real), new, old)]
