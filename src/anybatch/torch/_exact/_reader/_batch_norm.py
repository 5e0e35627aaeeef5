"""Keeping BatchNorm's statistics those of the whole batch, when the model's Python runs for groups of samples in turn.

Every run passes the same BatchNorm layers in the same order, so the n-th call in each run is the same `SyncPoint`:

- If the whole batch reached it at once, later runs take their rows of that result. They also take the noise that
  went into it, so that both belong to one draw. That is why random operations are sync points too.
- Otherwise each run leaves its samples at the point. Operations are deferred anyway, so all runs can arrive before
  the statistics are needed. If they cannot, the call raises a `BatchError`.

    run for samples 0, 2     conv -> [point 0: holds 0, 2] -> relu ...
    run for sample 1         conv -> [point 0: holds 1]    -> relu ...     the graph then normalises all three at once
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import JoinTask, PaddingContent, Variable, respec
from anybatch.torch._exact._stand_ins import ALIAS, from_samples, samples_of
from anybatch.torch._exact._tensor_traits import TorchTraits, address_of, differentiably, is_close, traits_of
from anybatch.torch._exact._tracing import TorchTrace, batch_norm_error


@dataclass(eq=False)
class SyncPoint:
    """A BatchNorm in training or a random operation, which all runs of the Python must share."""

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
    """The sync points of one call, in the order in which each run passes them."""

    def __init__(self, trace: TorchTrace) -> None:
        self._trace = trace
        self._points: list[SyncPoint] = []

    def no_more_runs(self) -> None:
        """Drop the results that were kept for other runs, so that programs may free or overwrite them."""
        for point in self._points:
            point.whole = point.input = None

    def close(self) -> None:
        """Break the cycle of points and their parts, so that the batch need not wait for the garbage collector."""
        for point in self._points:
            point.parts.clear()
        self._points.clear()

    def was_counted(self) -> bool:
        """Whether an earlier run has reached the next BatchNorm, and so has incremented its count of batches."""
        return self.has_batch_norm_after(self._trace.sync_index)

    def has_batch_norm_after(self, index: int) -> bool:
        return any(not point.is_noise for point in self._points[index:])

    def has_updated_statistics(self, tensors: list[Tensor]) -> bool:
        """Whether an earlier run has updated one of these tensors, at a point that this run has yet to reach."""
        updated: set[int] = set()
        for point in self._points[self._trace.sync_index :]:
            updated.update(point.statistics)
        if not updated:
            return False
        return any(ALIAS not in tensor.__dict__ and address_of(tensor) in updated for tensor in tensors)

    def expect_same_input(self, point: SyncPoint, x: Variable) -> None:
        assert point.input is not None
        self._trace.graph.waiting.append(_SameInputCheck(self._trace, point.input, x))

    def earlier_noise(self, key: Hashable) -> list[Variable] | None:
        """The results that an earlier run drew for the whole batch here, if a BatchNorm needs them reused."""
        trace = self._trace
        if not trace.has_batch_norm or trace.sync_index >= len(self._points):
            return None
        point = self._points[trace.sync_index]
        if point.key != key:
            return None
        trace.sync_index += 1
        return point.whole

    def add_noise(self, key: Hashable, results: list[Variable]) -> None:
        trace = self._trace
        if trace.rows == trace.table.rows and trace.sync_index == len(self._points):
            self._points.append(SyncPoint(key, is_noise=True, whole=results))
            trace.sync_index += 1

    def next_batch_norm(self, key: Hashable) -> SyncPoint:
        """Advance this run to its next BatchNorm, which `key` identifies."""
        trace, points = self._trace, self._points
        if not trace.has_batch_norm:
            self._drop_incomplete_noise()
        trace.has_batch_norm = True
        trace.pinned = True
        while trace.sync_index < len(points) and points[trace.sync_index].is_noise:
            trace.sync_index += 1
        if trace.sync_index == len(points):
            points.append(SyncPoint(key))
        point = points[trace.sync_index]
        trace.sync_index += 1
        if point.key != key:
            trace.stop(batch_norm_error("sends different samples through different BatchNorm layers"))
        return point

    def _drop_incomplete_noise(self) -> None:
        """Before the first BatchNorm nothing is pinned, so noise for the whole batch has narrowed with the trace."""
        trace = self._trace
        if trace.rows == trace.table.rows:
            del self._points[trace.sync_index :]
        else:
            self._points.clear()
        trace.sync_index = len(self._points)
        for module_run in trace.module_stack:
            module_run.sync_index = min(module_run.sync_index, trace.sync_index)

    def add_partial(self, point: SyncPoint, x: Variable, arguments: tuple[Tree, ...]) -> Variable:
        """The result for the current samples. `arguments` are those of `F.batch_norm` after the input."""
        part = _PartialBatchNorm(self._trace, point, x, arguments)
        point.parts.append(part)
        self._trace.graph.waiting.append(part)
        return part.make_result()


class _SameInputCheck(JoinTask):
    """A later run may take its rows of the whole batch's result only if it comes with the same input."""

    effect = True

    def __init__(self, trace: TorchTrace, first: Variable, again: Variable) -> None:
        self._trace = trace
        self._first = first
        self._again = again
        self._rows = trace.rows
        self.operands = [first.cell, again.cell]
        self.results = []

    def run(self) -> None:
        first = samples_of(self._trace, self._first, self._rows)
        again = samples_of(self._trace, self._again, self._rows)
        if not all(map(is_close, again, first)):
            reason = "computes other values when it runs again, as after a random choice in Python"
            self._trace.stop(batch_norm_error(reason))


class _PartialBatchNorm(JoinTask):
    """The samples that one run has left at a sync point. The first part to be computed normalises all parts."""

    effect = True

    def __init__(self, trace: TorchTrace, point: SyncPoint, x: Variable, arguments: tuple[Tree, ...]) -> None:
        self._trace = trace
        self._point = point
        self._arguments = arguments
        self._gradients = torch.is_grad_enabled()
        self.x = x
        self.rows = trace.rows
        self.operands = [x.cell]

    def make_result(self) -> Variable:
        traits = traits_of(self.x.spec)
        weights = [argument for argument in self._arguments if isinstance(argument, Tensor)]
        needs_gradient = traits.requires_grad or any(weight.requires_grad for weight in weights)
        traits = TorchTraits(self._gradients and needs_gradient, contiguous=False)
        result = Variable(
            respec(
                self.x.spec,
                shared=False,
                axis_offset=1,
                padding=PaddingContent.ZEROS,
                bounded=True,
                traits=traits,
            )
        )
        self.results = [result.cell]
        return result

    def is_ready(self) -> bool:
        """Whether the input has been computed for every sample of the batch."""
        present: set[int] = set()
        for part in self._computed_parts():
            present.update(part.rows)
        return len(present) == len(self._trace.table.rows)

    def _computed_parts(self) -> list["_PartialBatchNorm"]:
        return [part for part in self._point.parts if part.x.cell.tensor is not None]

    def run(self) -> None:
        if not self._point.normalised:
            self._normalise()
        (cell,) = self.results
        samples = [self._point.normalised[row] for row in self.rows]
        cell.tensor = from_samples(self._trace, samples, self.rows, cell.spec.shape).cell.tensor
        cell.rows = self.rows

    def _normalise(self) -> None:
        """Lay the real elements of all samples end to end, and let PyTorch's own function normalise them."""
        samples: dict[int, Tensor] = {}
        for part in self._computed_parts():
            samples.update(zip(part.rows, samples_of(self._trace, part.x, part.rows)))
        with differentiably(), torch.set_grad_enabled(self._gradients):
            channels_first = [sample.transpose(0, 1) for sample in samples.values()]
            lines = [sample.flatten(1) for sample in channels_first]
            result = F.batch_norm(torch.cat(lines, 1)[None], *self._arguments)[0]
            pieces = result.split([line.shape[1] for line in lines], 1)
            for row, piece, sample in zip(samples, pieces, channels_first):
                self._point.normalised[row] = piece.reshape(sample.shape).transpose(0, 1)
