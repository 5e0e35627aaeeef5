"""Tracing a function of a batch, with formulas for its lengths."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from anybatch._exact import BATCH, arguments, traced
from anybatch._paths import Path
from anybatch.jax._exact import _operations  # noqa: F401
from anybatch.jax._exact._arrays import KERNELS
from anybatch.jax._exact._size import Lengths, Size
from anybatch.jax._exact._state import StateWrites, trains_batch_norm
from anybatch.jax._exact._walk import Walk


class JaxReader(traced.Reader):
    """Each call is traced anew, as by any other transform.

    `keeps_traces` is for `predict`, during which the model does not change and no gradient is taken.
    """

    kernels = KERNELS
    traces_each_shape = True
    keeps_shared_outputs = True

    def __init__(self, function: Callable[..., Any], *, keeps_traces: bool = False) -> None:
        self.function = function
        self._keeps_traces = keeps_traces
        self._has_statistics = False
        self.before_write: Callable[[Any], Any] = lambda value: value
        """Applied to each value that goes into the model's state."""

    def read(
        self,
        builder: traced.Builder,
        given: arguments.Arguments,
        batches: list[traced.Computed],
        shared: list[traced.Computed],
    ) -> traced.Reading:
        lengths, writes = Lengths(builder.guards), StateWrites()
        structures = []

        def model(own: list[Any], common: list[Any]) -> list[Any]:
            tensors, structure = self.flatten(writes.call((self.function, *given.holding(own, common))))
            structures.append(structure)
            return tensors + writes.values

        types = []
        for x, tensor in zip(batches, given.batches):
            shape = [lengths.wrap(traced.SAMPLES if length is BATCH else length) for length in x.shape]
            types.append(jax.typeof(tensor).update(shape=tuple(shape)))
        with writes.around_trace():
            jaxpr = jax.make_jaxpr(model)(types, [jax.typeof(tensor) for tensor in given.shared])
        self._has_statistics = any(_sums_over_batch(jaxpr.jaxpr))
        results = Walk(builder, lengths, not self._keeps_traces).closed(jaxpr, [*batches, *shared])
        count, writers = len(structures[0].paths), writes.writers

        def write_state(values: Sequence[Any]) -> None:
            for write, value in zip(writers, values):
                write(self.before_write(value))

        return traced.Reading(results[:count], structures[0], results[count:], write_state)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(*args, **kwargs)

    def takes_batch_statistics(self, given: arguments.Arguments) -> bool:
        return self._has_statistics or trains_batch_norm(
            (self.function, *given.holding(given.batches, given.shared))
        )

    def key(self, given: arguments.Arguments) -> Hashable | None:
        return () if self._keeps_traces else None

    def compiled(self, function: traced.Batched) -> traced.Batched:
        """As `jax.jit`, but the weights that it closes over are arguments, so that no program holds a copy."""
        programs: dict[Hashable, Callable[..., Any]] = {}

        def run(*args: list[Any]) -> list[Any]:
            leaves = jax.tree.leaves(args)
            key = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
            if key not in programs:
                closed = jax.make_jaxpr(function)(*args)
                programs[key] = partial(jax.jit(partial(jax.core.eval_jaxpr, closed.jaxpr)), closed.consts)
            return list(programs[key](*leaves))

        return run

    def flatten(self, output: Any) -> tuple[list[Any], traced.Structure]:
        entries, tree = jax.tree.flatten_with_path(output)
        tensors, paths, template = [], [], []
        for keys, leaf in entries:
            is_array = isinstance(leaf, (jax.Array, np.ndarray, Size))
            template.append(_ARRAY if is_array else leaf)
            if is_array:
                tensors.append(
                    leaf.dimension_as_value() if isinstance(leaf, Size) else KERNELS.arrays.asarray(leaf)
                )
                paths.append(_path(keys))

        def rebuild(values: Sequence[Any]) -> Any:
            waiting = iter(values)
            return jax.tree.unflatten(tree, [next(waiting) if leaf is _ARRAY else leaf for leaf in template])

        return tensors, traced.Structure(paths, rebuild)


_ARRAY = object()


def _path(keys: Sequence[Any]) -> Path:
    steps = []
    for key in keys:
        name = next(name for name in ("key", "idx", "name") if hasattr(key, name))
        steps.append(getattr(key, name))
    return tuple(steps)


def _sums_over_batch(jaxpr: Jaxpr) -> Iterator[bool]:
    """For each sum, whether it takes the batch axis away and leaves others."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("reduce_sum", "psum") and equation.outvars[0].aval.shape:
            lengths = [
                equation.invars[0].aval.shape[axis]
                for axis in equation.params["axes"]
                if not isinstance(axis, str)
            ]
            yield any(
                isinstance(length, Size) and traced.counts_samples(length.formula) for length in lengths
            )
    for inner in subjaxprs(jaxpr):
        yield from _sums_over_batch(inner)
