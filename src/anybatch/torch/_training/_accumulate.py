"""One optimiser step's gradient from micro-batches of any sizes, even if memory runs out.

A micro-batch that runs out of memory is split in two, and each half runs in its place. If that happens in the
backward pass, some gradients have been added to and others have not. A second set of gradients would guard
against this, but would cost memory in every step. So the sum is dropped, and the earlier micro-batches run again.
From then on the sum is copied to the host after each one, so that none runs a third time:

    A                     added
    B                     runs out of memory in its backward pass, so the sum is dropped
    A, B[:half], B[half:] added, and the sum is saved after each
"""

import logging
import math
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from operator import length_hint
from typing import Any

import torch
from torch import nn

from anybatch._backends import NativeArray, backend_of
from anybatch._collate import ALL_LISTS_WALKER, Layout
from anybatch._core import BatchError, Tree, first_few, format_path
from anybatch.torch._out_of_memory import in_trial_step, is_out_of_memory, other_cause_hint, release_memory
from anybatch.torch._training._backward import backward
from anybatch.torch._training._cut import TorchBatchSlicer
from anybatch.torch._training._ddp import DdpRanks
from anybatch.torch._training._gradients import GradientSum, SavedSum
from anybatch.torch._training._modules import SavedBuffers

_log = logging.getLogger("anybatch")
_MOST_SPLITS = 32

# How much of a micro-batch a message shows.
_MOST_FIELDS_SHOWN = 12
_MOST_INTEGERS_SHOWN = 4
_MOST_CHARACTERS_SHOWN = 80

LossFunction = Callable[[Tree], tuple[torch.Tensor, float | torch.Tensor]]
SplitFunction = Callable[[Tree], Iterable[Tree]]


def accumulate(
    model: nn.Module,
    batches: Iterable[Tree],
    loss_fn: LossFunction,
    *,
    scaler: torch.amp.GradScaler | None = None,
    layouts: Mapping[Any, Layout] | None = None,
    split: SplitFunction | None = None,
) -> torch.Tensor:
    """Add the gradient of the mean loss over all micro-batches, on all ranks, to the parameters.

    It stands for `loss.backward()`: zero the gradients before, and step the optimiser after. Every leaf tensor
    that the loss depends on gets its gradient, whether or not it belongs to the model.
    A micro-batch that runs out of memory is split and tried again, which may call `loss_fn` a second
    time on earlier ones. If a rank fails, every rank raises, and the gradients are as they were.

    The halves of a split micro-batch keep their padding, and batch normalisation sees them as smaller batches.
    Errors in which cuDNN or cuBLAS may mean a lack of memory, such as `CUBLAS_STATUS_NOT_INITIALIZED`, are retried
    in the same way.

    A micro-batch may hold tensors that come with a graph, such as an encoder's output. That graph is kept for
    the other micro-batches and for retries, which takes more memory. Compute anything else that needs a gradient
    inside `loss_fn`: a graph that it only closes over is freed by the first backward pass.

    Args:
        model: The model, in its `DistributedDataParallel` wrapper if it has one. The wrapper may
            be inside or outside `exact` and `torch.compile`. Call this on every rank. Ranks may have
            different numbers of micro-batches, or none. Gradients are synchronised once.
        batches: The micro-batches of one optimiser step.
        loss_fn: Takes a micro-batch, and returns its summed loss and the number of samples, tokens or
            boxes to average over. If the count of the whole step is 0, the sum is divided by 1.
        scaler: A `GradScaler`. The gradients are left scaled, for `scaler.step(optimizer)`.
        layouts: The layouts that built the batches. Needed to split packed fields.
        split: Takes a micro-batch and returns smaller ones, for batches of any other kind.

    Returns:
        The mean loss, detached, and the same on every rank.

    Raises:
        torch.OutOfMemoryError: If a single sample does not fit, or the micro-batch cannot be split. The
            message gives its position, its shapes, and any short names or ids in it.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> batches = [torch.full((1, 1), 10.0), torch.full((3, 1), 2.0)]
        >>> loss = accumulate(model, batches, lambda x: (model(x).sum(), len(x)))
        >>> model.weight.grad
        tensor([[4.]])
    """
    if isinstance(batches, (Mapping, torch.Tensor)):
        raise TypeError("batches is the list of a step's micro-batches. For one, pass [batch].")
    if not torch.is_grad_enabled():
        raise RuntimeError("accumulate computes gradients, so it cannot run under torch.no_grad().")
    ranks = DdpRanks(model, "accumulate", alone=in_trial_step.get())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    # Each rank sums its own micro-batches. An error waits until all ranks can hear of it.
    failure = None
    loss = 0.0
    unused: set[torch.Tensor] = set()
    with ranks.no_sync():
        gradients = GradientSum(trained)
        try:
            _Accumulator(model, loss_fn, gradients, scaler, layouts, split).run(batches)
            loss = math.fsum(part.item() for part in gradients.totals.losses)
            unused.update(ranks.fill_missing_gradients())
        except Exception as error:
            failure = error
            gradients.abandon()

    try:
        used_here = [parameter not in unused for parameter in trained] if ranks.wrappers else []
        count, loss, *ranks_using = ranks.sum([gradients.totals.count, loss, *used_here], failure)
    except Exception:
        gradients.abandon()
        raise
    finally:
        del failure  # Its traceback holds this frame, and the cycle would hold the activations.

    count = count or 1
    gradients.finish(ranks.size / count)  # DDP divides by the number of ranks.
    ranks.average_gradients()
    for parameter, users in zip(trained, ranks_using):
        if not users and not gradients.had_gradient(parameter):
            parameter.grad = None  # So that the optimiser skips it, as it would on one rank.

    mean = _scalar_like(loss / count, gradients.totals.losses or trained)
    if scaler is not None:
        scaler.scale(mean)  # A scaler starts on first use, and this rank may have had no batch.
    return mean


def _scalar_like(value: float, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A tensor on the device of the first of `tensors`, in its dtype but at least float32."""
    like = tensors[0] if tensors else torch.zeros(())
    return torch.tensor(value, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)


@dataclass(frozen=True)
class _MicroBatch:
    """One of the user's micro-batches, or a part of one."""

    position: int
    batch: Tree
    cutter: TorchBatchSlicer | None = None
    """If we split it: what cuts the whole micro-batch, of which this holds the samples `start:stop`."""
    start: int = 0
    stop: int = 0
    user_splits: int = 0
    """How many times the user's `split` was applied to get it."""

    def __str__(self) -> str:
        name = f"micro-batch {self.position}"
        if self.cutter is not None:
            last = self.stop - 1
            if last == self.start:
                name += f", {self.cutter.unit} {last}"
            else:
                name += f", {self.cutter.unit}s {self.start} to {last}"
        return f"{name} ({_describe(self.batch)})"


class _Accumulator:
    """Runs the micro-batches of one rank."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        gradients: GradientSum,
        scaler: torch.amp.GradScaler | None,
        layouts: Mapping[Any, Layout] | None,
        split: SplitFunction | None,
    ) -> None:
        self.model = model
        self.loss_fn = loss_fn
        self.gradients = gradients
        self.scaler = scaler
        self.layouts = layouts
        self.split = split

        # The state to go back to if a backward pass fails, and what has been added since.
        self.saved_sum = SavedSum()
        self.saved_buffers: SavedBuffers | None = None
        self.added_since_save: list[_MicroBatch] = []
        self.saves_after_each = False
        self.sum_was_touched = False  # By the present attempt.

    def run(self, batches: Iterable[Tree]) -> None:
        for position, batch in enumerate(batches):
            pending = deque([_MicroBatch(position, batch)])
            while pending:
                pending.extendleft(reversed(self._attempt(pending.popleft())))

    def _attempt(self, micro_batch: _MicroBatch) -> list[_MicroBatch]:
        """Add a micro-batch, or return those to run in its place."""
        if in_trial_step.get():
            self._add(micro_batch)
            return []
        buffers = None
        self.sum_was_touched = False
        try:
            buffers = SavedBuffers(self.model)
            if self.saved_buffers is None:
                self.saved_buffers = buffers
            self._add(micro_batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            parts = self._split(micro_batch, error)
        else:
            self.added_since_save.append(micro_batch)
            if self.saves_after_each:
                self.saved_sum = self.gradients.save()
                self.saved_buffers = None
                self.added_since_save = []
            return []

        # This is outside the handler, since the error holds the failed pass's tensors.
        release_memory()
        _log.warning("Out of memory in %s. Going on with it in %d parts.", micro_batch, len(parts))
        repeated: list[_MicroBatch] = []
        if self.sum_was_touched:
            self.gradients.load(self.saved_sum)
            buffers = self.saved_buffers
            repeated = self.added_since_save
            self.added_since_save = []
            if repeated:
                self.saves_after_each = True
        if buffers is not None:
            buffers.restore()
        return repeated + parts

    def _add(self, micro_batch: _MicroBatch) -> None:
        loss, count = _read_loss_and_count(self.loss_fn(micro_batch.batch), micro_batch)
        if not count and loss.isnan():
            return  # A mean over nothing, times 0.
        self.sum_was_touched = True
        scaled_loss = self.gradients.add_loss(loss, count)
        if not scaled_loss.requires_grad:
            if count:
                raise ValueError(
                    f"The loss of {micro_batch} has no gradient. Return it without detach() or item()."
                )
            return
        computed = _computed_tensors(micro_batch.batch)
        for tensor in computed:
            if tensor.retains_grad:
                self.gradients.track(tensor)
        # The caller may have put this whole step under autocast, which is for forward passes only.
        with torch.autocast(scaled_loss.device.type, enabled=False):
            if self.scaler is not None:
                scaled_loss = self.scaler.scale(scaled_loss)
            backward(scaled_loss, computed, self.gradients.track)
        self.gradients.unshare_memory()

    def _split(self, micro_batch: _MicroBatch, error: Exception) -> list[_MicroBatch]:
        """Smaller micro-batches to run in place of one that raised `error`."""
        if self.split is None:
            micro_batch = self._with_cutter(micro_batch, error)
            parts = _halve(micro_batch)
        else:
            parts = _split_with(self.split, micro_batch)
        if not parts:
            raise torch.OutOfMemoryError(
                f"Out of memory on a single sample: {micro_batch}.\n"
                "Shrink, crop or leave out samples of this size, for example with the sizes after any resize and "
                f'BatchSampler(sizes, budget=BUDGET, oversize="skip").{other_cause_hint(error)}'
            ) from error
        return parts

    def _with_cutter(self, micro_batch: _MicroBatch, error: Exception) -> _MicroBatch:
        if micro_batch.cutter is not None:
            return micro_batch
        try:
            cutter = TorchBatchSlicer(micro_batch.batch, self.layouts)
        except BatchError as refusal:
            message = f"Out of memory in {micro_batch}.\n{refusal}{other_cause_hint(error)}"
            raise torch.OutOfMemoryError(message) from error
        return replace(micro_batch, cutter=cutter, stop=cutter.count)


def _split_with(split: SplitFunction, micro_batch: _MicroBatch) -> list[_MicroBatch]:
    """The parts that the user's function gives, or none if they are no smaller."""
    parts = list(split(micro_batch.batch))
    if len(parts) < 2 or micro_batch.user_splits >= _MOST_SPLITS:
        return []
    # Halving one sample gives nothing and the whole again.
    whole = _count_elements(micro_batch.batch)
    if whole and any(_count_elements(part) >= whole for part in parts):
        return []
    return [
        _MicroBatch(micro_batch.position, part, user_splits=micro_batch.user_splits + 1) for part in parts
    ]


def _halve(micro_batch: _MicroBatch) -> list[_MicroBatch]:
    """Its two halves, or none if it is a single sample."""
    cutter = micro_batch.cutter
    assert cutter is not None
    if micro_batch.stop - micro_batch.start <= 1:
        return []
    middle = (micro_batch.start + micro_batch.stop) // 2
    spans = [(micro_batch.start, middle), (middle, micro_batch.stop)]
    return [
        _MicroBatch(micro_batch.position, cutter.take(start, stop), cutter, start, stop)
        for start, stop in spans
    ]


def _computed_tensors(batch: Tree) -> list[torch.Tensor]:
    """The tensors in a batch that came with a graph, such as the output of an encoder."""
    computed = []
    for value in ALL_LISTS_WALKER.leaves(batch):
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            computed.append(value)
    return computed


def _count_elements(batch: Tree) -> int:
    """The elements of a batch's arrays and the lengths of its other values: 0 if it is opaque."""
    total = 0
    for value in ALL_LISTS_WALKER.leaves(batch):
        if backend_of(value) is None:
            total += length_hint(value)
        elif getattr(value, "is_nested", False):
            total += value.values().numel()
        else:
            total += math.prod(map(int, value.shape))
    return total


def _read_loss_and_count(result: object, micro_batch: _MicroBatch) -> tuple[torch.Tensor, float]:
    """Check what `loss_fn` returned."""
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            f"loss_fn must return (summed loss, count), but returned a {type(result).__name__}. For example, "
            "where IGNORE_INDEX is the fill of the labels:\n"
            '  loss = cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="sum")\n'
            "  return loss, (labels != IGNORE_INDEX).sum()"
        )
    loss, count = result
    if isinstance(loss, Real) and loss == 0:  # Python's sum of no losses.
        loss = torch.zeros(())
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(
            f"The loss must be a tensor of one number, not {found}. Return loss.sum(), less any padding."
        )

    number = count
    if backend_of(count) and math.prod(count.shape) == 1:
        number = count.item()
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"The count must be one number, 0 or more, but is {count!r} for {micro_batch}.")
    return loss.reshape(()), float(number)


def _describe(batch: Tree) -> str:
    """The shapes in a batch, with the small values and names that identify its samples."""
    fields = []
    for path, value in ALL_LISTS_WALKER.leaves_with_paths(batch):
        if backend_of(value):
            text = f"= {value.tolist()}" if _may_hold_ids(value) else str(tuple(value.shape))
        elif isinstance(value, int):
            text = f"= {value!r}"
        elif isinstance(value, (str, os.PathLike)):
            text = f"= {str(value)[-_MOST_CHARACTERS_SHOWN:]!r}"
        else:
            continue
        fields.append(f"{format_path(path)} {text}".strip())
    return first_few(fields, _MOST_FIELDS_SHOWN) or type(batch).__name__


def _may_hold_ids(array: NativeArray) -> bool:
    if "int" not in str(array.dtype) or array.ndim > 2 or getattr(array, "is_nested", False):
        return False
    return bool(math.prod(array.shape) <= _MOST_INTEGERS_SHOWN)
