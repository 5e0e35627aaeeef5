"""Making one output of those that a submodule gave for several groups of samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Path
from anybatch._exact import Dim, Expr, Padding, Rows, Task, Variable, respec
from anybatch.torch._exact._aliases import Family, alias_of, may_overlap, may_share, stand_in
from anybatch.torch._exact._backend import Traits, address_of, differentiably
from anybatch.torch._exact._kernels import fit, on_device
from anybatch.torch._exact._nested import alike, map_nested, refill, walk
from anybatch.torch._exact._samples import stacked
from anybatch.torch._exact._shared import SharedTensors
from anybatch.torch._exact._size_stand_ins import Size, expose
from anybatch.torch._exact._trace import Trace


class _Result(NamedTuple):
    variable: Variable
    families: list[Family]
    overlaps: bool


class Branch:
    """What a submodule returned for some samples, without stand-ins."""

    def __init__(self, output: Any, trace: Trace, shared: SharedTensors) -> None:
        self.rows = trace.rows
        self.structure = map_nested(lambda _: None, output)
        self.leaves: dict[Path, Any] = {}
        # Real tensors that the submodule made become stand-ins, which share memory only with each other.
        new_memories: dict[int, Family] = {}
        for path, leaf in walk(output):
            if isinstance(leaf, Tensor):
                alias = alias_of(leaf, trace)
                if alias is None and shared.born(leaf) >= trace.visits[-1].born:
                    families = [new_memories.setdefault(address_of(leaf), Family(shared.born(leaf)))]
                else:
                    families = shared.families(leaf)
                leaf = _Result(shared.variable(leaf), families, alias is not None and may_overlap(alias))
            self.leaves[path] = leaf.formula if isinstance(leaf, Size) else leaf

    def outline(self) -> list[Any]:
        """What must be equal among branches that become one."""
        outline: list[Any] = [type(self.structure)]
        for path, leaf in self.leaves.items():
            if isinstance(leaf, _Result):
                spec = leaf.variable.spec
                leaf = tuple(spec.elements), [length == 0 for length in spec.shape]
            elif type(leaf) is int or (isinstance(leaf, Expr) and not leaf.real):
                leaf = int
            outline.append((path, leaf))
        return outline


def merged(branches: list[Branch], trace: Trace, candidates: Sequence[Dim]) -> Any:
    """One output for the first branch and those like it. The trace narrows to their samples."""
    outline = branches[0].outline()
    branches = [branch for branch in branches if alike(branch.outline(), outline)]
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
            leaves.append(expose(formula(column), trace))
        elif isinstance(first, _Result):
            variables = [result.variable for result in column]
            shape = [formula(lengths) for lengths in zip(*(variable.spec.shape for variable in variables))]
            leaves.append(stand_in(trace, _Merge(trace, branches, variables, rows).queued(shape)))
            families = [family for result in column for family in result.families]
            may_share(leaves[-1], families, overlaps=any(result.overlaps for result in column))
        else:
            leaves.append(first)
    return refill(branches[0].structure, leaves)


class _Merge(Task):
    """One physical tensor from those of the branches."""

    def __init__(self, trace: Trace, branches: list[Branch], parts: list[Variable], rows: Rows) -> None:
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
            traits=Traits(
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
                tensor = stacked(self._trace, part, rows)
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
