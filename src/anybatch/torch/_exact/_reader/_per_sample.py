"""Calling a function on each sample's own real tensors, and making stand-ins of what it returns."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor, nn

from anybatch._core import Tree
from anybatch._exact import BATCH, Dim, Variable, batch_axis
from anybatch.torch._edits import version_of
from anybatch.torch._exact._batch_axis import BatchAxes, may_have_batch_axis, probe_batch_axes
from anybatch.torch._exact._nested import (
    Arguments,
    are_identical,
    flatten,
    leaves_with_paths,
    tensor_leaves,
    with_leaves,
)
from anybatch.torch._exact._reader._shared import SharedTensors
from anybatch.torch._exact._stand_ins import (
    AliasSet,
    ResolvedSize,
    SampleList,
    SizeStandIn,
    alias_of,
    from_samples,
    make_stand_in,
    may_share,
    samples_of,
    shape_for,
    wrap_size,
)
from anybatch.torch._exact._tensor_traits import address_of, is_plain, written_operands
from anybatch.torch._exact._tracing import TorchTrace

_MOST_SYMBOLS = 64
"""In an output with more leaves than this, integers that differ split the batch rather than become symbols."""


class PerSampleCalls:
    """One call of a function for each of the current samples."""

    def __init__(self, trace: TorchTrace, shared: SharedTensors, arguments: Arguments) -> None:
        self._trace = trace
        self._shared = shared
        self._arguments = arguments
        self._leaves = flatten(arguments)
        self.rows = trace.rows
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.variables: list[Variable | None] = []
        """For each tensor, its variable, or None if it is real."""
        for tensor in self.tensors:
            is_real = alias_of(tensor, trace) is None
            self.variables.append(None if is_real else shared.variable(tensor))
        self.stand_in_variables = [variable for variable in self.variables if variable is not None]
        trace.force(self.stand_in_variables)
        self.outputs: list[Tree] = []
        self.operands: list[list[Tensor]] = []
        """For each sample, the tensors that the function got."""
        self.written: set[int] = set()
        """The indices of the tensors that the function overwrote."""

    def arguments(self, index: int) -> Arguments:
        """The real arguments for the sample at this index of `rows`."""
        tensors = iter(self.operands[index])
        leaves = []
        for leaf in self._leaves:
            if isinstance(leaf, Tensor):
                leaf = next(tensors)
            elif isinstance(leaf, SizeStandIn):
                leaf = self._trace.table.of(self.rows).values(leaf.formula)[index].item()
            elif isinstance(leaf, ResolvedSize):
                leaf = leaf.value
            elif type(leaf) is SampleList:
                leaf = [leaf.entries[self.rows[index]]]
            leaves.append(leaf)
        arguments: Arguments = with_leaves(self._arguments, leaves)
        return arguments

    def loop(self, function: Callable[..., Tree], after_each: Callable[[], None] = lambda: None) -> None:
        """Call the function for each sample, and fill `operands`, `outputs` and `written`."""
        trace = self._trace
        trace.graph.estimate.own_calls += len(self.rows)
        self.operands = [[] for _ in self.rows]
        for tensor, variable in zip(self.tensors, self.variables):
            if variable is None:
                samples = [tensor] * len(self.rows)
            else:
                samples = samples_of(trace, variable, self.rows)
            for operands, sample in zip(self.operands, samples):
                operands.append(sample)

        with trace.without_model_hooks():
            for index, operands in enumerate(self.operands):
                args, kwargs = self.arguments(index)
                versions = [version_of(tensor) for tensor in operands]
                with trace.working_on(self.rows[index]):
                    self.outputs.append(function(*args, **kwargs))
                self.written.update(written_operands(operands, versions))
                after_each()

    def batch_axes(self, function: Callable[..., Tree], module: nn.Module | None = None) -> BatchAxes | None:
        """Probe the function for the batch axes of its results, unless they can have none."""
        input_axes = []
        for variable in self.variables:
            input_axes.append(None if variable is None else batch_axis(variable.spec.shape))
        takes_batch_axis = any(axis is not None for axis in input_axes)
        takes_batch_length = any(leaf is BATCH for leaf in self._leaves)
        if not (takes_batch_axis or takes_batch_length) or not may_have_batch_axis(self.outputs):
            return None
        device = self._trace.backend.device
        return probe_batch_axes(function, self.arguments(0), input_axes, self.outputs[0], device, module)

    def candidates(self) -> list[Dim]:
        """The formulas that a result's lengths are most likely to follow."""
        formulas: list[Dim] = []
        for variable in self.stand_in_variables:
            formulas += variable.spec.formulas
        for leaf in self._leaves:
            if isinstance(leaf, SizeStandIn) and not leaf.formula.real:
                formulas.append(leaf.formula)
        return formulas + self._trace.input_symbols

    def narrow_to_compatible(self, reason: str | None, *, integers_are_sizes: bool) -> None:
        """Narrow the trace to the samples whose outputs make one batch with the first sample's."""
        signatures = [_signature(output, integers_are_sizes) for output in self.outputs]
        self._narrow([are_identical(signature, signatures[0]) for signature in signatures], reason)
        # Whether a tensor is empty is a question about sizes, so this is no fallback to report.
        empty_axes = [_empty_axes(output) for output in self.outputs]
        self._narrow([axes == empty_axes[0] for axes in empty_axes], None)

    def _narrow(self, keep: list[bool], reason: str | None) -> None:
        self._trace.narrow(keep, reason)
        kept = [index for index, row in enumerate(self.rows) if row in self._trace.rows]
        self.outputs = [self.outputs[index] for index in kept]
        self.operands = [self.operands[index] for index in kept]
        self.rows = self._trace.rows

    def result(self, axes: BatchAxes | None) -> Tree:
        """The first output, with stand-ins for its tensors and for the integers that differ between samples."""
        trace = self._trace
        candidates = self.candidates()
        sets_by_address: dict[int, list[AliasSet]] = {}
        leaves = []
        columns = zip(*map(flatten, self.outputs))
        for (path, first), column in zip(leaves_with_paths(self.outputs[0]), columns):
            if type(first) is int and len(set(column)) > 1:
                formula = trace.table.formula_for(list(column), self.rows, candidates)
                leaves.append(wrap_size(formula, trace))
            elif isinstance(first, Tensor):
                tensor = self._returned_argument(column)
                if tensor is None:
                    axis = None if axes is None else axes.get(path)
                    tensor = self._stand_in_for(column, axis, candidates)
                    self._share_memory(tensor, column, sets_by_address)
                leaves.append(tensor)
            else:
                leaves.append(first)
        return with_leaves(self.outputs[0], leaves)

    def _stand_in_for(self, column: Sequence[Tensor], axis: int | None, candidates: list[Dim]) -> Tensor:
        """One stand-in for each sample's result, whose batch axis is `axis`."""
        trace = self._trace
        if not all(map(is_plain, column)):
            trace.fall_back_model(f"makes a {type(column[0]).__name__} that is more than dense values")
        shape = shape_for(trace, [tensor.shape for tensor in column], self.rows, candidates)
        if axis is not None and shape[axis] == 1:
            shape[axis] = BATCH
        return make_stand_in(trace, from_samples(trace, column, self.rows, shape))

    def _returned_argument(self, column: Sequence[Tensor]) -> Tensor | None:
        """The argument that the function gave back for every sample, if it did."""
        for index, tensor in enumerate(self.tensors):
            if all(result is operands[index] for result, operands in zip(column, self.operands)):
                return tensor
        return None

    def _share_memory(
        self, stand_in: Tensor, column: Sequence[Tensor], sets_by_address: dict[int, list[AliasSet]]
    ) -> None:
        """Record that a result is a view of an argument, or of an earlier result, if it is for some sample."""
        alias_sets = []
        for result, operands in zip(column, self.operands):
            address = address_of(result)
            if not address:
                continue
            for tensor, operand in zip(self.tensors, operands):
                if address == address_of(operand):
                    alias_sets += self._shared.alias_sets(tensor)
            alias_sets += sets_by_address.get(address, [])
        alias_sets += self._shared.alias_sets(stand_in)
        may_share(stand_in, alias_sets, overlaps=any(0 in result.stride() for result in column))
        for result in column:
            sets_by_address[address_of(result)] = list(dict.fromkeys(alias_sets))


def _signature(output: Tree, integers_are_sizes: bool) -> list[object]:
    """What must be equal among outputs that become one."""
    found = list(leaves_with_paths(output))
    signature: list[object] = [type(output)]
    for path, leaf in found:
        kind: Hashable = leaf
        if isinstance(leaf, Tensor):
            kind = (leaf.ndim, leaf.dtype, leaf.device)
        elif type(leaf) is int and integers_are_sizes and len(found) <= _MOST_SYMBOLS:
            kind = int
        signature.append((path, kind))
    return signature


def _empty_axes(output: Tree) -> list[list[bool]]:
    empty_axes = []
    for tensor in tensor_leaves(output):
        empty_axes.append([length == 0 for length in tensor.shape])
    return empty_axes
