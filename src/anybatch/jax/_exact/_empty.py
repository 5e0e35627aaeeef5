"""Calling the model on an empty sample, for rows that may be fillers too.

A filler's result gets a gradient of zero, and zero times an infinite derivative is NaN, as for the norm of an empty
sum. So whatever this call passes back to the weights is cleared of NaN.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad

from anybatch._core import Array
from anybatch._exact import arguments, traced
from anybatch.jax._exact._arrays import KERNELS


def run_on_empty(
    closed: ClosedJaxpr, count: int, given: arguments.Arguments, is_empty: Array | jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """The first `count` results of a trace for one empty sample, stacked, and the rows for which they hold."""
    rows = jnp.asarray(is_empty)
    unpadded = [x for x, table in zip(given.batches, given.tables) if table is None]

    def on_row(*values: jax.Array) -> list[jax.Array]:
        remaining = iter(values)
        sample = []
        for x, table in zip(given.batches, given.tables):
            sample.append(next(remaining)[None] if table is None else jnp.zeros((1, 0), x.dtype))
        constants = [_with_finite_gradient(x) for x in closed.consts]
        shared = [_with_finite_gradient(x) for x in given.shared]
        results: list[jax.Array] = jax.core.eval_jaxpr(closed.jaxpr, constants, *sample, *shared)
        return results[:count]

    def on_all_rows() -> tuple[list[jax.Array], jax.Array]:
        # The weights' gradient is a sum over the rows, so those that give NaN must run as copies of one that does not.
        accepted = traced.rows_without_nan(KERNELS, jax.vmap(on_row)(*unpadded), rows)
        is_source = accepted & (jnp.cumsum(accepted) == 1)
        return jax.vmap(on_row)(*_as_copies(unpadded, accepted, is_source)), accepted

    with jax.debug_nans(False), jax.debug_infs(False):
        if not unpadded:
            return [jnp.asarray(x)[None] for x in on_row()], rows
        if not isinstance(rows, jax.core.Tracer):
            return on_all_rows()
        # The unpadded inputs may be much work, which most batches can skip.
        types = jax.make_jaxpr(on_all_rows)().out_avals[:count]

        def on_no_row() -> tuple[list[jax.Array], jax.Array]:
            return [ad.zeros_like_aval(aval) for aval in types], rows

        results: tuple[list[jax.Array], jax.Array] = lax.cond(
            rows.any(), jax.checkpoint(on_all_rows), on_no_row
        )
        return results


def _as_copies(batches: Sequence[jax.Array], accepted: jax.Array, is_source: jax.Array) -> list[jax.Array]:
    copies = []
    for x in batches:
        x = _with_finite_gradient(x)
        copies.append(KERNELS.with_copies(x, accepted, is_source, KERNELS.arrays.asarray(1, x.dtype)))
    return copies


def _with_finite_gradient(x: jax.Array) -> jax.Array:
    """The identity. Unlike a `custom_vjp`, a linear solve has a transpose of our choice and forward derivatives too."""
    if not isinstance(x, jax.core.Tracer) or not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return lax.custom_linear_solve(
        lambda value: value,
        x,
        solve=lambda _, value: value,
        transpose_solve=lambda _, gradient: jnp.where(jnp.isfinite(gradient), gradient, 0),
    )
