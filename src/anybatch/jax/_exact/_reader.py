"""Tracing a function of a batch, with formulas for its lengths.

A batch of clips `[8, 400, 80]` is traced as `[batch, t, f]`. The jaxpr then says, in its own shapes, how each length
follows from the sizes, such as `(t + 1) // 2` after a strided convolution.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, subjaxprs

from anybatch._core import BatchError, Path, Tree
from anybatch._exact import BATCH, arguments, traced
from anybatch.jax._exact import _operations  # noqa: F401
from anybatch.jax._exact._arrays import KERNELS
from anybatch.jax._exact._lengths import SymbolicLength, TraceLengths
from anybatch.jax._exact._state import StateWrites, is_output_array
from anybatch.jax._exact._walk import JaxprWalk

_CUSTOM_DERIVATIVE_ORDER = 2
_ARRAY = object()
"""Stands for an array in the template of an output."""


class JaxReader(traced.TraceReader):
    """Each call is traced anew, as by any other transform.

    `keeps_traces` is for `predict`, during which the model does not change and no gradient is taken.
    """

    kernels = KERNELS
    traces_each_shape = True
    keeps_shared_outputs = True
    shortest = 0

    def __init__(self, function: Callable[..., Tree], *, keeps_traces: bool = False) -> None:
        self.function = function
        self._keeps_traces = keeps_traces
        self.before_write: Callable[[jax.Array], jax.Array] = lambda value: value
        """Applied to each value that goes into the model's state."""

    def read(
        self,
        builder: traced.Builder,
        given: arguments.Arguments,
        batches: list[traced.Computed],
        shared: list[traced.Computed],
    ) -> traced.LoweredTrace:
        lengths = TraceLengths(builder.guards)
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
        derivatives = None if self._keeps_traces else _CUSTOM_DERIVATIVE_ORDER
        walk = JaxprWalk(builder, lengths, derivatives)
        results = list(walk.read_jaxpr(jaxpr, [*batches, *shared]))
        count = len(structure.paths)
        writers = writes.writers
        end = count + len(writers)
        for position, old in zip(writes.earlier, results[end:]):
            results[position] = walk.running_averages.kept(builder, results[position], old)

        def write_state(values: Sequence[jax.Array]) -> None:
            for write, value in zip(writers, values):
                write(self.before_write(value))

        return traced.LoweredTrace(results[:count], structure, results[count:end], write_state)

    def _trace(
        self, given: arguments.Arguments, types: list[jax.ShapeDtypeStruct], writes: StateWrites
    ) -> tuple[ClosedJaxpr, traced.OutputStructure]:
        """The jaxpr takes the batches and the shared arrays, and gives the outputs and the state."""
        structures = []

        def model(batches: list[jax.Array], shared: list[jax.Array]) -> list[jax.Array]:
            tensors, structure = self.flatten(writes.call(self.function, *given.holding(batches, shared)))
            structures.append(structure)
            return [*tensors, *writes.values, *writes.earlier.values()]

        with writes.around_trace():
            jaxpr = jax.make_jaxpr(model)(types, [jax.typeof(tensor) for tensor in given.shared])
        return jaxpr, structures[0]

    def call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Tree:
        return self.function(*args, **kwargs)

    def takes_batch_statistics(self, given: arguments.Arguments) -> bool:
        """A sum that keeps some axes is a statistic if it takes more elements from three samples than from two."""
        total_lengths = sum(table.sum(1) for table in given.tables if table is not None)
        row = int(np.argmax(total_lengths))
        sums = []
        for count in (2, 3):
            types = []
            for tensor, table in zip(given.batches, given.tables):
                shape = tensor.shape[1:] if table is None else table[row].tolist()
                types.append(jax.ShapeDtypeStruct((count, *shape), tensor.dtype))
            try:
                closed, _ = self._trace(given, types, StateWrites())
            except Exception:
                # Python that reads values cannot be traced at all, and code for one sample not for two.
                return self._writes_statistics(given, row)
            sums.append(list(_summed_counts(closed.jaxpr)))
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

    def compiled(self, function: traced.BatchFunction) -> traced.BatchFunction:
        """As `jax.jit`, but the weights that it closes over are arguments, so that no program holds a copy."""
        programs: dict[Hashable, Callable[..., list[jax.Array]]] = {}

        def run(*args: list[jax.Array]) -> list[jax.Array]:
            leaves = jax.tree.leaves(args)
            key = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
            if key not in programs:
                closed = jax.make_jaxpr(function)(*args)
                program = jax.jit(partial(jax.core.eval_jaxpr, closed.jaxpr))
                programs[key] = partial(program, closed.consts)
            return list(programs[key](*leaves))

        return run

    def flatten(self, output: Tree) -> tuple[list[jax.Array], traced.OutputStructure]:
        entries, tree = jax.tree.flatten_with_path(output)
        tensors = []
        paths = []
        template = []
        for keys, leaf in entries:
            if not is_output_array(leaf):
                template.append(leaf)
                continue
            template.append(_ARRAY)
            paths.append(_path(keys))
            if isinstance(leaf, SymbolicLength):
                tensors.append(leaf.dimension_as_value())
            else:
                tensors.append(KERNELS.arrays.asarray(leaf))

        def rebuild(values: Sequence[jax.Array]) -> Tree:
            remaining = iter(values)
            return jax.tree.unflatten(
                tree, [next(remaining) if leaf is _ARRAY else leaf for leaf in template]
            )

        others = [leaf for leaf in template if leaf is not _ARRAY]
        return tensors, traced.OutputStructure(paths, rebuild, others)


def _path(keys: jax.tree_util.KeyPath) -> Path:
    """JAX has a class for each kind of step: a dict's key, a sequence's index, and an attribute's name."""
    steps = []
    for key in keys:
        if hasattr(key, "key"):
            steps.append(key.key)
        elif hasattr(key, "idx"):
            steps.append(key.idx)
        else:
            steps.append(key.name)
    return tuple(steps)


def _summed_counts(jaxpr: Jaxpr) -> Iterator[int]:
    """For each sum that keeps some axes, how many elements go into one of its results."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("reduce_sum", "psum") and equation.outvars[0].aval.shape:
            yield equation.invars[0].aval.size // max(equation.outvars[0].aval.size, 1)
    for inner in subjaxprs(jaxpr):
        yield from _summed_counts(inner)
