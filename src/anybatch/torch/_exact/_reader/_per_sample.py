"""Calling a function on each sample's own real tensors, and making stand-ins of what it returns."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from anybatch._exact import BATCH, Dim, Variable, batch_axis
from anybatch.torch._edits import version_of
from anybatch.torch._exact._batch_axis import BatchAxes, may_have_batch_axis, probe_batch_axes
from anybatch.torch._exact._nested import are_identical, flatten, leaves_with_paths, with_leaves
from anybatch.torch._exact._reader._shared import SharedTensors
from anybatch.torch._exact._stand_ins import (
    AliasSet,
    ResolvedSize,
    SampleList,
    SymbolicSize,
    alias_of,
    from_samples,
    make_stand_in,
    may_share,
    samples_of,
    shape_for,
    wrap_size,
)
from anybatch.torch._exact._tensor_traits import address_of, is_plain
from anybatch.torch._exact._tracing import TorchTrace

_MOST_SYMBOLS = 64


class PerSampleCalls:
    """One call of a function for each of the current samples."""

    def __init__(self, trace: TorchTrace, shared: SharedTensors, arguments: tuple[Any, Any]) -> None:
        self._trace, self._shared, self._arguments = trace, shared, arguments
        self.rows = trace.rows
        self._leaves = flatten(arguments)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.variables: list[Variable | None] = []
        """For each tensor, its variable, or None if it is real."""
        for tensor in self.tensors:
            self.variables.append(None if alias_of(tensor, trace) is None else shared.variable(tensor))
        trace.force(filter(None, self.variables))
        self.outputs: list[Any] = []
        self.operands: list[list[Tensor]] = []
        """For each sample, the tensors that the function got."""
        self.written: set[int] = set()

    def arguments(self, index: int) -> Any:
        """`(args, kwargs)` for one of the samples."""
        tensors, leaves = iter(self.operands[index]), []
        for leaf in self._leaves:
            if isinstance(leaf, Tensor):
                leaf = next(tensors)
            elif isinstance(leaf, SymbolicSize):
                leaf = self._trace.table.of(self.rows).values(leaf.formula)[index].item()
            elif isinstance(leaf, ResolvedSize):
                leaf = leaf.value
            elif type(leaf) is SampleList:
                leaf = [leaf.entries[self.rows[index]]]
            leaves.append(leaf)
        return with_leaves(self._arguments, leaves)

    def loop(self, function: Callable[..., Any], after_each: Callable[[], None] = lambda: None) -> None:
        self._trace.graph.estimate.own_calls += len(self.rows)
        columns = []
        for tensor, variable in zip(self.tensors, self.variables):
            if variable is None:
                columns.append([tensor] * len(self.rows))
            else:
                columns.append(samples_of(self._trace, variable, self.rows))
        self.operands = [[column[index] for column in columns] for index in range(len(self.rows))]
        with self._trace.without_model_hooks():
            for index, operands in enumerate(self.operands):
                args, kwargs = self.arguments(index)
                versions = [version_of(tensor) for tensor in operands]
                with self._trace.working_on(self.rows[index]):
                    self.outputs.append(function(*args, **kwargs))
                self.written.update(at for at, x in enumerate(operands) if version_of(x) != versions[at])
                after_each()

    def batch_axes(self, function: Callable[..., Any], module: nn.Module | None = None) -> BatchAxes | None:
        """Ask the function for its results' batch axes, unless there can be none."""
        axes = [None if variable is None else batch_axis(variable.spec.shape) for variable in self.variables]
        has_batch_length = any(axis is not None for axis in axes) or any(
            leaf is BATCH for leaf in self._leaves
        )
        if not (has_batch_length and may_have_batch_axis(self.outputs)):
            return None
        return probe_batch_axes(
            function, self.arguments(0), axes, self.outputs[0], self._trace.backend.device, module
        )

    def candidates(self) -> list[Dim]:
        """The formulas that a result's lengths are most likely to follow."""
        found: list[Dim] = []
        for variable in filter(None, self.variables):
            found += variable.spec.formulas
        found += [
            leaf.formula for leaf in self._leaves if isinstance(leaf, SymbolicSize) and not leaf.formula.real
        ]
        return found + self._trace.input_symbols

    def narrow_to_compatible(self, reason: str | None, *, integers_are_sizes: bool) -> None:
        """Narrow the trace to the samples whose outputs make one batch with the first's."""
        signatures = [_signature(output, integers_are_sizes) for output in self.outputs]
        keep = [are_identical(signature, signatures[0]) for signature in signatures]
        self._trace.narrow(keep, reason)
        # Going apart over an empty tensor is a branch on sizes.
        empties = [_empty_axes(output) for output in self.outputs]
        keep = [row in self._trace.rows for row in self.rows]
        self._trace.narrow([each == empties[0] for each, kept in zip(empties, keep) if kept], None)
        kept = [index for index, row in enumerate(self.rows) if row in self._trace.rows]
        self.outputs = [self.outputs[index] for index in kept]
        self.operands = [self.operands[index] for index in kept]
        self.rows = self._trace.rows

    def result(self, axes: BatchAxes | None) -> Any:
        """The first output, with stand-ins for its tensors and for integers that differ."""
        trace, candidates, leaves = self._trace, self.candidates(), []
        memories: dict[int, list[AliasSet]] = {}
        for (path, first), *column in zip(leaves_with_paths(self.outputs[0]), *map(flatten, self.outputs)):
            if type(first) is int and len(set(column)) > 1:
                leaves.append(wrap_size(trace.table.formula_for(column, self.rows, candidates), trace))
            elif not isinstance(first, Tensor):
                leaves.append(first)
            elif (same := self._returned(column)) is not None:
                leaves.append(same)
            else:
                if not all(map(is_plain, column)):
                    trace.fall_back_model(f"makes a {type(first).__name__} that is more than dense values")
                shape = shape_for(trace, [x.shape for x in column], self.rows, candidates)
                axis = None if axes is None else axes.get(path)
                if axis is not None and shape[axis] == 1:
                    shape[axis] = BATCH
                leaves.append(make_stand_in(trace, from_samples(trace, column, self.rows, shape)))
                self._share_memory(leaves[-1], column, memories)
        return with_leaves(self.outputs[0], leaves)

    def _returned(self, column: list[Tensor]) -> Tensor | None:
        """The argument that the function gave back for every sample."""
        for at, tensor in enumerate(self.tensors):
            if all(result is operands[at] for result, operands in zip(column, self.operands)):
                return tensor
        return None

    def _share_memory(
        self, result: Tensor, column: list[Tensor], memories: dict[int, list[AliasSet]]
    ) -> None:
        """A result may be a view of an argument, or of another result."""
        alias_sets = []
        for own, operands in zip(column, self.operands):
            address = address_of(own)
            for tensor, operand in zip(self.tensors, operands):
                if address and address == address_of(operand):
                    alias_sets += self._shared.alias_sets(tensor)
            alias_sets += memories.get(address, []) if address else []
        alias_sets += self._shared.alias_sets(result)
        may_share(result, alias_sets, overlaps=any(0 in own.stride() for own in column))
        for own in column:
            memories[address_of(own)] = list(dict.fromkeys(alias_sets))


def _signature(output: Any, integers_are_sizes: bool) -> list[Any]:
    """What must be equal among outputs that become one."""
    found = list(leaves_with_paths(output))
    signature: list[Any] = [type(output)]
    for path, leaf in found:
        kind: Hashable = leaf
        if isinstance(leaf, Tensor):
            kind = (leaf.ndim, leaf.dtype, leaf.device)
        elif type(leaf) is int and integers_are_sizes and len(found) <= _MOST_SYMBOLS:
            kind = int
        signature.append((path, kind))
    return signature


def _empty_axes(output: Any) -> list[list[bool]]:
    return [[not length for length in leaf.shape] for leaf in flatten(output) if isinstance(leaf, Tensor)]
