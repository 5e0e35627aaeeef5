"""Tracing a function of a batch, with formulas for its lengths."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, subjaxprs

from anybatch._core import BatchError, Path
from anybatch._exact import BATCH, arguments, traced
from anybatch.jax._exact import _operations  # noqa: F401
from anybatch.jax._exact._arrays import KERNELS
from anybatch.jax._exact._size import Lengths, Size
from anybatch.jax._exact._state import StateWrites
from anybatch.jax._exact._walk import Walk

_DERIVATIVES = 2


class JaxReader(traced.Reader):
    """Each call is traced anew, as by any other transform.

    `keeps_traces` is for `predict`, during which the model does not change and no gradient is taken.
    """

    kernels = KERNELS
    traces_each_shape = True
    keeps_shared_outputs = True
    shortest = 0

    def __init__(self, function: Callable[..., Any], *, keeps_traces: bool = False) -> None:
        self.function = function
        self._keeps_traces = keeps_traces
        self.before_write: Callable[[Any], Any] = lambda value: value
        """Applied to each value that goes into the model's state."""

    def read(
        self,
        builder: traced.Builder,
        given: arguments.Arguments,
        batches: list[traced.Computed],
        shared: list[traced.Computed],
    ) -> traced.Reading:
        lengths = Lengths(builder.guards)
        writes = StateWrites()
        types = []
        for x, tensor in zip(batches, given.batches):
            if getattr(tensor, "_keras_mask", None) is not None:
                raise BatchError(
                    "An input carries a Keras mask, which a trace loses. Make the mask inside the model."
                )
            shape = [lengths.wrap(traced.SAMPLES if length is BATCH else length) for length in x.shape]
            types.append(jax.typeof(tensor).update(shape=tuple(shape)))
        jaxpr, structure = self._trace(given, types, writes)
        if self._keeps_traces and writes.has_statistics:
            raise BatchError("The model would move its running statistics. Put it in evaluation mode first.")
        results = Walk(builder, lengths, 0 if self._keeps_traces else _DERIVATIVES).closed(
            jaxpr, [*batches, *shared]
        )
        count = len(structure.paths)
        writers = writes.writers

        def write_state(values: Sequence[Any]) -> None:
            for write, value in zip(writers, values):
                write(self.before_write(value))

        return traced.Reading(results[:count], structure, results[count:], write_state)

    def _trace(
        self, given: arguments.Arguments, types: list[Any], writes: StateWrites
    ) -> tuple[ClosedJaxpr, traced.Structure]:
        """The jaxpr takes the batches and the shared arrays, and gives the outputs and the state."""
        structures = []

        def model(own: list[Any], common: list[Any]) -> list[Any]:
            tensors, structure = self.flatten(writes.call(self.function, *given.holding(own, common)))
            structures.append(structure)
            return tensors + writes.values

        with writes.around_trace():
            jaxpr = jax.make_jaxpr(model)(types, [jax.typeof(tensor) for tensor in given.shared])
        return jaxpr, structures[0]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(*args, **kwargs)

    def takes_batch_statistics(self, given: arguments.Arguments) -> bool:
        """A sum that keeps some axes is a statistic if it takes more elements from three samples than from two."""
        row = int(np.argmax(sum(table.sum(1) for table in given.tables if table is not None)))
        sums = []
        for count in (2, 3):
            types = []
            for tensor, table in zip(given.batches, given.tables):
                shape = tensor.shape[1:] if table is None else table[row].tolist()
                types.append(jax.ShapeDtypeStruct((count, *shape), tensor.dtype))
            try:
                sums.append(list(_summed_counts(self._trace(given, types, StateWrites())[0].jaxpr)))
            except Exception:
                # Python that reads values cannot be traced at all, and code for one sample not for two.
                return self._writes_statistics(given, row)
        return sums[0] != sums[1]

    def _writes_statistics(self, given: arguments.Arguments, row: int) -> bool:
        """Whether a plain call on one sample moves running statistics. The model keeps its own."""
        sample = []
        for tensor, table in zip(given.batches, given.tables):
            lengths = [] if table is None else table[row].tolist()
            sample.append(tensor[(slice(row, row + 1), *map(slice, lengths))])
        writes = StateWrites()
        try:
            with writes.around_trace():
                output = writes.call(self.function, *given.holding(sample, given.shared))
        except Exception:
            # The plain calls will raise this too, and name the sample.
            return False
        return writes.has_statistics or any("batch_stats" in path for path in self.flatten(output)[1].paths)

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
        tensors = []
        paths = []
        template = []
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

        return tensors, traced.Structure(paths, rebuild, [leaf for leaf in template if leaf is not _ARRAY])


_ARRAY = object()


def _path(keys: Sequence[Any]) -> Path:
    steps = []
    for key in keys:
        name = next(name for name in ("key", "idx", "name") if hasattr(key, name))
        steps.append(getattr(key, name))
    return tuple(steps)


def _summed_counts(jaxpr: Jaxpr) -> Iterator[int]:
    """For each sum that keeps some axes, how many elements go into one of its results."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("reduce_sum", "psum") and equation.outvars[0].aval.shape:
            yield equation.invars[0].aval.size // max(equation.outvars[0].aval.size, 1)
    for inner in subjaxprs(jaxpr):
        yield from _summed_counts(inner)
