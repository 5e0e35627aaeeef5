"""Keeping BatchNorm's statistics those of the whole batch, when the model's Python runs for its parts in turn.

Every run passes the same BatchNorm layers in the same order, so the n-th call in each is the same `SyncPoint`:

- If the whole batch came at once, later runs take their rows of that result. They take the noise that went
  into it too, so that both belong to one draw.
- Otherwise each run leaves its samples at the site. Operations wait anyway, so all runs can have come before
  the statistics are needed. Where they cannot, the call is refused.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._exact import Padding, Rows, Task, Variable, respec
from anybatch.torch._exact._stand_ins import ALIAS, from_samples, samples_of
from anybatch.torch._exact._tensor_traits import TorchTraits, address_of, differentiably, is_close, traits_of
from anybatch.torch._exact._tracing import TorchTrace, batch_norm_error


@dataclass(eq=False)
class SyncPoint:
    key: Hashable
    is_noise: bool = False
    whole: list[Variable] | None = None
    """The results, if the whole batch came at once."""
    input: Variable | None = None
    statistics: list[int] = field(default_factory=list)
    """The addresses of the running statistics."""
    parts: list["_PartialBatchNorm"] = field(default_factory=list)
    normalised: dict[int, Tensor] = field(default_factory=dict)
    """Each sample's result, once the parts have run."""


class SyncPoints:
    def __init__(self, trace: TorchTrace) -> None:
        self._trace = trace
        self._sync_points: list[SyncPoint] = []

    def no_more_runs(self) -> None:
        """No result need be kept for another run, so programs may free or overwrite them."""
        for point in self._sync_points:
            point.whole = point.input = None

    def close(self) -> None:
        """Sites and their parts hold each other, and the batch should not wait for the garbage collector."""
        for point in self._sync_points:
            point.parts.clear()
        self._sync_points.clear()

    def was_counted(self) -> bool:
        """Whether an earlier run has come to the next BatchNorm, and so has moved its count of batches."""
        return self.has_batch_norm_after(self._trace.sync_index)

    def has_batch_norm_after(self, place: int) -> bool:
        return any(not point.is_noise for point in self._sync_points[place:])

    def has_moved(self, tensors: list[Tensor]) -> bool:
        """Whether an earlier run has moved one of these statistics, at a site that this run has yet to reach."""
        ahead = self._sync_points[self._trace.sync_index :]
        if not ahead:
            return False
        moved = {address for point in ahead for address in point.statistics}
        return bool(moved) and any(ALIAS not in x.__dict__ and address_of(x) in moved for x in tensors)

    def expect_same_input(self, point: SyncPoint, x: Variable) -> None:
        assert point.input is not None
        self._trace.graph.waiting.append(_SameInput(self._trace, point.input, x))

    def earlier_noise(self, key: Hashable) -> list[Variable] | None:
        trace = self._trace
        if (
            trace.has_batch_norm
            and trace.sync_index < len(self._sync_points)
            and self._sync_points[trace.sync_index].key == key
        ):
            trace.sync_index += 1
            return self._sync_points[trace.sync_index - 1].whole
        return None

    def add_noise(self, key: Hashable, results: list[Variable]) -> None:
        trace = self._trace
        if trace.rows == trace.table.rows and trace.sync_index == len(self._sync_points):
            self._sync_points.append(SyncPoint(key, is_noise=True, whole=results))
            trace.sync_index += 1

    def next_batch_norm(self, key: Hashable) -> SyncPoint:
        trace, sync_points = self._trace, self._sync_points
        if not trace.has_batch_norm:
            # Noise that was issued for the whole batch may have narrowed since.
            del sync_points[trace.sync_index if trace.rows == trace.table.rows else 0 :]
            trace.sync_index = len(sync_points)
            for module_run in trace.module_stack:
                module_run.sync_index = min(module_run.sync_index, trace.sync_index)
        trace.has_batch_norm = trace.pinned = True
        while trace.sync_index < len(sync_points) and sync_points[trace.sync_index].is_noise:
            trace.sync_index += 1
        if trace.sync_index == len(sync_points):
            sync_points.append(SyncPoint(key))
        point = sync_points[trace.sync_index]
        trace.sync_index += 1
        if point.key != key:
            trace.stop(batch_norm_error("sends different samples through different BatchNorm layers"))
        return point

    def leave_at(self, point: SyncPoint, x: Variable, arguments: tuple[Any, ...]) -> Variable:
        """The result for the current samples. `arguments` are those of `F.batch_norm` after the input."""
        part = _PartialBatchNorm(self._trace, point, x, arguments)
        point.parts.append(part)
        self._trace.graph.waiting.append(part)
        return part.take_result()


class _SameInput(Task):
    """A later run may take its rows of the whole batch's result only if it comes with the same input."""

    effect = True

    def __init__(self, trace: TorchTrace, first: Variable, again: Variable) -> None:
        self._trace, self._variables, self._rows = trace, (first, again), trace.rows
        self.operands, self.results = [first.cell, again.cell], []

    def run(self) -> None:
        first, again = (samples_of(self._trace, variable, self._rows) for variable in self._variables)
        if not all(map(is_close, again, first)):
            self._trace.stop(
                batch_norm_error(
                    "computes other values when it runs again, as after a random choice in Python"
                )
            )


class _PartialBatchNorm(Task):
    """Some samples at a site. The first part to run normalises all of them."""

    effect = True

    def __init__(self, trace: TorchTrace, point: SyncPoint, x: Variable, arguments: tuple[Any, ...]) -> None:
        self._trace, self._point, self._arguments = trace, point, arguments
        self.x, self.rows = x, trace.rows
        self._gradients = torch.is_grad_enabled()
        self.operands = [x.cell]

    def take_result(self) -> Variable:
        traits = traits_of(self.x.spec)
        weights = [argument for argument in self._arguments if isinstance(argument, Tensor)]
        needs_gradient = traits.requires_grad or any(weight.requires_grad for weight in weights)
        traits = TorchTraits(self._gradients and needs_gradient, contiguous=False)
        result = Variable(
            respec(self.x.spec, shared=False, lead=1, padding=Padding.ZEROS, bounded=True, traits=traits)
        )
        self.results = [result.cell]
        return result

    def is_ready(self) -> bool:
        parts = [part for part in self._point.parts if part.x.cell.tensor is not None]
        present = {row for part in parts for row in part.rows}
        return len(present) == len(self._trace.table.rows)

    def run(self) -> None:
        normalised, cell = self._point.normalised, self.results[0]
        if not normalised:
            self._normalise()
        variable = from_samples(
            self._trace, [normalised[row] for row in self.rows], self.rows, cell.spec.shape
        )
        cell.tensor, cell.rows = variable.cell.tensor, self.rows

    def _normalise(self) -> None:
        """Lay the real elements of all samples end to end, where PyTorch's own function takes their statistics."""
        samples: dict[int, Tensor] = {}
        for part in self._point.parts:
            if part.x.cell.tensor is not None:
                rows: Rows = part.rows
                samples.update(zip(rows, samples_of(self._trace, part.x, rows)))
        with differentiably(), torch.set_grad_enabled(self._gradients):
            turned = [sample.transpose(0, 1) for sample in samples.values()]
            lines = [sample.flatten(1) for sample in turned]
            result = F.batch_norm(torch.cat(lines, 1)[None], *self._arguments)[0]
            pieces = result.split([line.shape[1] for line in lines], 1)
            for row, piece, sample in zip(samples, pieces, turned):
                self._point.normalised[row] = piece.reshape(sample.shape).transpose(0, 1)
