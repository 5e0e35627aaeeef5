"""Making one output of those that a submodule gave for several groups of samples.

samples 0, 2    [1, C, t]
sample 1        [1, C, t + 1]    ->    [1, C, s] for all three, where s is a new symbol
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Path, Tree
from anybatch._exact import Dim, Expr, JoinTask, PaddingContent, Rows, Spec, Variable, respec
from anybatch.torch._exact._kernels import fit, on_device
from anybatch.torch._exact._nested import are_identical, leaves_with_paths, map_nested, with_leaves
from anybatch.torch._exact._reader import SharedTensors
from anybatch.torch._exact._stand_ins import (
    AliasSet,
    SizeStandIn,
    alias_of,
    make_stand_in,
    may_overlap,
    may_share,
    stacked_tensor,
    wrap_size,
)
from anybatch.torch._exact._tensor_traits import TorchTraits, address_of, differentiably, traits_of
from anybatch.torch._exact._tracing import TorchTrace, union_of_rows


class _BranchTensor(NamedTuple):
    variable: Variable
    alias_sets: list[AliasSet]
    overlaps: bool


class BranchOutput:
    """What a submodule returned for some samples. It holds no stand-ins, which would look retained by the model."""

    def __init__(self, output: Tree, trace: TorchTrace, shared: SharedTensors) -> None:
        self.rows = trace.rows
        self.structure = map_nested(lambda _: None, output)
        self.leaves: dict[Path, Tree] = {}
        # Real tensors that the submodule made become stand-ins, which share memory only with each other.
        new_sets: dict[int, AliasSet] = {}
        for path, leaf in leaves_with_paths(output):
            if isinstance(leaf, Tensor):
                alias = alias_of(leaf, trace)
                if alias is None and shared.created_at(leaf) >= trace.module_stack[-1].created_at:
                    alias_sets = [new_sets.setdefault(address_of(leaf), AliasSet(shared.created_at(leaf)))]
                else:
                    alias_sets = shared.alias_sets(leaf)
                overlaps = alias is not None and may_overlap(alias)
                leaf = _BranchTensor(shared.variable(leaf), alias_sets, overlaps)
            elif isinstance(leaf, SizeStandIn):
                leaf = leaf.formula
            self.leaves[path] = leaf

    def signature(self) -> list[object]:
        """What must be equal among branches that become one."""
        signature: list[object] = [type(self.structure)]
        for path, leaf in self.leaves.items():
            if isinstance(leaf, _BranchTensor):
                spec = leaf.variable.spec
                leaf = tuple(spec.elements), [length == 0 for length in spec.shape]
            elif type(leaf) is int or (isinstance(leaf, Expr) and not leaf.real):
                leaf = int
            signature.append((path, leaf))
        return signature


def merge_branches(branches: list[BranchOutput], trace: TorchTrace, candidates: Sequence[Dim]) -> Tree:
    """One output for the first branch and those that are compatible with it. The trace narrows to their samples."""
    signature = branches[0].signature()
    branches = [branch for branch in branches if are_identical(branch.signature(), signature)]
    groups = [branch.rows for branch in branches]
    rows = union_of_rows(groups)
    trace.narrow([row in rows for row in trace.rows], None)

    leaves = []
    for path, first in branches[0].leaves.items():
        column = [branch.leaves[path] for branch in branches]
        if type(first) is int or isinstance(first, Expr):
            leaves.append(wrap_size(_merge_lengths(column, groups, trace, candidates), trace))
        elif isinstance(first, _BranchTensor):
            leaves.append(_merge_tensors(column, groups, trace, candidates))
        else:
            leaves.append(first)
    return with_leaves(branches[0].structure, leaves)


def _merge_lengths(
    lengths: Sequence[Dim], groups: list[Rows], trace: TorchTrace, candidates: Sequence[Dim]
) -> Dim:
    """One formula that gives each group's samples the length of their own branch."""
    first = lengths[0]
    if all(length == first for length in lengths):
        if not isinstance(first, Expr) and int in map(type, lengths):
            # `BATCH` equals 1, but marks the batch axis only if every branch has it.
            return int(first)
        return first
    values: dict[int, int] = {}
    for group, length in zip(groups, lengths):
        values.update(zip(group, trace.table.of(group).of_each(length)))
    rows = union_of_rows(groups)
    return trace.table.formula_for([values[row] for row in rows], rows, candidates)


def _merge_tensors(
    tensors: Sequence[_BranchTensor], groups: list[Rows], trace: TorchTrace, candidates: Sequence[Dim]
) -> Tensor:
    variables = [tensor.variable for tensor in tensors]
    shape = []
    for lengths in zip(*(variable.spec.shape for variable in variables)):
        shape.append(_merge_lengths(lengths, groups, trace, candidates))
    result = Variable(_merge_specs([variable.spec for variable in variables], shape))
    origins = [variable.origin for variable in variables]
    if None not in origins:
        result.origin = frozenset().union(*origins)
    trace.graph.waiting.append(_MergeTask(trace, variables, groups, result))

    stand_in = make_stand_in(trace, result)
    for tensor in tensors:
        may_share(stand_in, tensor.alias_sets, overlaps=tensor.overlaps)
    return stand_in


def _merge_specs(specs: list[Spec], shape: list[Dim]) -> Spec:
    may_be_infinite = any(spec.padding is PaddingContent.ANYTHING for spec in specs)
    traits = TorchTraits(
        requires_grad=any(traits_of(spec).requires_grad for spec in specs),
        contiguous=all(traits_of(spec).contiguous for spec in specs),
    )
    return respec(
        specs[0],
        shape=shape,
        axis_offset=1,
        shared=False,
        padding=PaddingContent.ANYTHING if may_be_infinite else PaddingContent.FINITE,
        bounded=all(spec.bounded for spec in specs),
        traits=traits,
    )


class _MergeTask(JoinTask):
    """Pads the branches' tensors to one shape, and concatenates them in the order of the batch."""

    def __init__(
        self, trace: TorchTrace, parts: list[Variable], groups: list[Rows], result: Variable
    ) -> None:
        self._trace = trace
        self._parts = parts
        self._groups = groups
        self.operands = [part.cell for part in parts]
        self.results = [result.cell]

    def run(self) -> None:
        (cell,) = self.results
        rows = union_of_rows(self._groups)
        sizes = self._trace.table.of(rows)
        tensors = []
        with differentiably():
            for part, group in zip(self._parts, self._groups):
                tensor = stacked_tensor(self._trace, part, group)
                for axis, length in enumerate(cell.spec.shape, start=1):
                    tensor = fit(tensor, axis, sizes.padded(length))
                tensors.append(tensor)
            merged = torch.cat(tensors)
            order = np.argsort(np.concatenate(self._groups))
            if (order != np.arange(len(order))).any():
                merged = merged[on_device(order, merged.device)]
        cell.tensor = merged
        cell.rows = rows
