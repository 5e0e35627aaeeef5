"""Making one output of those that a submodule gave for several groups of samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Path
from anybatch._exact import Dim, Expr, Padding, Rows, Task, Variable, respec
from anybatch.torch._exact._kernels import fit, on_device
from anybatch.torch._exact._nested import are_identical, leaves_with_paths, map_nested, with_leaves
from anybatch.torch._exact._reader import SharedTensors
from anybatch.torch._exact._stand_ins import (
    AliasSet,
    SymbolicSize,
    alias_of,
    make_stand_in,
    may_overlap,
    may_share,
    stacked_tensor,
    wrap_size,
)
from anybatch.torch._exact._tensor_traits import TorchTraits, address_of, differentiably
from anybatch.torch._exact._tracing import TorchTrace


class _BranchTensor(NamedTuple):
    variable: Variable
    alias_sets: list[AliasSet]
    overlaps: bool


class BranchOutput:
    """What a submodule returned for some samples, without stand-ins."""

    def __init__(self, output: Any, trace: TorchTrace, shared: SharedTensors) -> None:
        self.rows = trace.rows
        self.structure = map_nested(lambda _: None, output)
        self.leaves: dict[Path, Any] = {}
        # Real tensors that the submodule made become stand-ins, which share memory only with each other.
        new_memories: dict[int, AliasSet] = {}
        for path, leaf in leaves_with_paths(output):
            if isinstance(leaf, Tensor):
                alias = alias_of(leaf, trace)
                if alias is None and shared.created_at(leaf) >= trace.module_stack[-1].created_at:
                    alias_sets = [
                        new_memories.setdefault(address_of(leaf), AliasSet(shared.created_at(leaf)))
                    ]
                else:
                    alias_sets = shared.alias_sets(leaf)
                leaf = _BranchTensor(
                    shared.variable(leaf), alias_sets, alias is not None and may_overlap(alias)
                )
            self.leaves[path] = leaf.formula if isinstance(leaf, SymbolicSize) else leaf

    def signature(self) -> list[Any]:
        """What must be equal among branches that become one."""
        signature: list[Any] = [type(self.structure)]
        for path, leaf in self.leaves.items():
            if isinstance(leaf, _BranchTensor):
                spec = leaf.variable.spec
                leaf = tuple(spec.elements), [length == 0 for length in spec.shape]
            elif type(leaf) is int or (isinstance(leaf, Expr) and not leaf.real):
                leaf = int
            signature.append((path, leaf))
        return signature


def merge_branches(branches: list[BranchOutput], trace: TorchTrace, candidates: Sequence[Dim]) -> Any:
    """One output for the first branch and those like it. The trace narrows to their samples."""
    signature = branches[0].signature()
    branches = [branch for branch in branches if are_identical(branch.signature(), signature)]
    rows = tuple(sorted(row for branch in branches for row in branch.rows))
    trace.narrow([row in rows for row in trace.rows], None)

    def formula(lengths: Sequence[Dim]) -> Dim:
        first = lengths[0]
        if all(length == first for length in lengths):
            # A mark of the batch axis counts only if every branch has one.
            return first if isinstance(first, Expr) or int not in map(type, lengths) else int(first)
        values: dict[int, int] = {}
        for branch, length in zip(branches, lengths):
            values.update(zip(branch.rows, trace.table.of(branch.rows).of_each(length)))
        return trace.table.formula_for([values[row] for row in rows], rows, candidates)

    leaves = []
    for path, first in branches[0].leaves.items():
        column = [branch.leaves[path] for branch in branches]
        if type(first) is int or isinstance(first, Expr):
            leaves.append(wrap_size(formula(column), trace))
        elif isinstance(first, _BranchTensor):
            variables = [result.variable for result in column]
            shape = [formula(lengths) for lengths in zip(*(variable.spec.shape for variable in variables))]
            leaves.append(make_stand_in(trace, _Merge(trace, branches, variables, rows).queued(shape)))
            alias_sets = [alias_set for result in column for alias_set in result.alias_sets]
            may_share(leaves[-1], alias_sets, overlaps=any(result.overlaps for result in column))
        else:
            leaves.append(first)
    return with_leaves(branches[0].structure, leaves)


class _Merge(Task):
    """One physical tensor from those of the branches."""

    def __init__(
        self, trace: TorchTrace, branches: list[BranchOutput], parts: list[Variable], rows: Rows
    ) -> None:
        self._trace, self._parts, self._rows = trace, parts, rows
        self._groups = [branch.rows for branch in branches]
        self.operands = [part.cell for part in parts]

    def queued(self, shape: list[Dim]) -> Variable:
        specs: list[Any] = [part.spec for part in self._parts]
        is_spoiled = any(spec.padding is Padding.ANYTHING for spec in specs)
        spec = respec(
            specs[0],
            shape=shape,
            lead=1,
            shared=False,
            padding=Padding.ANYTHING if is_spoiled else Padding.FINITE,
            bounded=all(spec.bounded for spec in specs),
            traits=TorchTraits(
                any(s.traits.requires_grad for s in specs), all(s.traits.contiguous for s in specs)
            ),
        )
        result = Variable(spec)
        origins = [part.origin for part in self._parts]
        result.origin = None if None in origins else frozenset().union(*origins)
        self.results = [result.cell]
        self._trace.graph.waiting.append(self)
        return result

    def run(self) -> None:
        cell, sizes, tensors = self.results[0], self._trace.table.of(self._rows), []
        with differentiably():
            for part, rows in zip(self._parts, self._groups):
                tensor = stacked_tensor(self._trace, part, rows)
                for axis, length in enumerate(cell.spec.shape, start=1):
                    tensor = fit(tensor, axis, sizes.padded(length))
                tensors.append(tensor)
            order = np.argsort([row for rows in self._groups for row in rows])
            tensor = torch.cat(tensors)
            is_in_order = (order == np.arange(len(order))).all()
            cell.tensor, cell.rows = (
                tensor if is_in_order else tensor[on_device(order, tensor.device)],
                self._rows,
            )
