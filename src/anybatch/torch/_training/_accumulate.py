"""One optimiser step's gradient from micro-batches of any sizes, through running out of memory."""

import logging
import math
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from operator import length_hint
from typing import Any

import torch
from torch import nn

from anybatch._backends import backend_of
from anybatch._collate import Layout
from anybatch._core import BatchError, first_few, format_path
from anybatch.torch._out_of_memory import is_out_of_memory, measuring, other_cause, release
from anybatch.torch._training._cut import Cutter, walk
from anybatch.torch._training._gradients import Buffers, Gradients, Saved
from anybatch.torch._training._graph import backward
from anybatch.torch._training._ranks import Ranks

_log = logging.getLogger("anybatch")
_MOST_SPLITS = 32

LossFn = Callable[[Any], tuple[torch.Tensor, Any]]
Split = Callable[[Any], Iterable[Any]]


def accumulate(
    model: nn.Module,
    batches: Iterable[Any],
    loss_fn: LossFn,
    *,
    scaler: torch.amp.GradScaler | None = None,
    layouts: Mapping[Any, Layout] | None = None,
    split: Split | None = None,
) -> torch.Tensor:
    """Add the gradient of the mean loss over all micro-batches, on all ranks, to the parameters.

    It stands for `loss.backward()`: zero the gradients before, and step the optimiser after. Every leaf tensor
    that the loss depends on gets its gradient, whether or not it belongs to the model.
    A micro-batch that runs out of memory is split and tried again, which may call `loss_fn` a second
    time on earlier ones. If a rank fails, every rank raises, and the gradients are as they were.

    Args:
        model: The model, in its `DistributedDataParallel` wrapper if it has one. Ranks may have
            different numbers of micro-batches, or none. Gradients are synchronised once.
        batches: The micro-batches of one optimiser step.
        loss_fn: Takes a micro-batch, and returns its summed loss and the number of samples, tokens or
            boxes to average over. If the count of the whole step is 0, the sum is divided by 1.
        scaler: A `GradScaler`. The gradients are left scaled, for `scaler.step(optimizer)`.
        layouts: The layouts that built the batches. Needed to split packed fields.
        split: Takes a micro-batch and returns smaller ones, for batches of any other kind.

    Returns:
        The mean loss, detached, and the same on every rank.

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
    ranks = Ranks(model, "accumulate", alone=measuring.get())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    failure, unused, loss = None, set[torch.Tensor](), 0.0
    with ranks.apart():
        gradients = Gradients(trained)
        try:
            _Step(model, loss_fn, gradients, scaler, layouts, split).run(batches)
            loss = math.fsum(part.item() for part in gradients.totals.losses)
            unused.update(ranks.give_gradients())
        except Exception as error:
            failure = error
            gradients.abandon()
    try:
        used = [parameter not in unused for parameter in trained] if ranks.wrappers else []
        count, loss, *users = ranks.add([gradients.totals.count, loss, *used], failure)
    except Exception:
        gradients.abandon()
        raise
    finally:
        del failure  # Its traceback holds this frame, and the cycle would hold the activations.
    gradients.finish(ranks.size / (count or 1))
    ranks.average_gradients()
    for parameter, count_of_users in zip(trained, users):
        if not count_of_users and not gradients.had_gradient(parameter):
            parameter.grad = None  # So that the optimiser skips it, as it would on one rank.
    like = next(iter(gradients.totals.losses or trained), torch.zeros(()))
    mean = torch.tensor(
        loss / (count or 1), dtype=torch.promote_types(like.dtype, torch.float32), device=like.device
    )
    if scaler is not None:
        scaler.scale(mean)  # A scaler starts on first use, and this rank may have had no batch.
    return mean


@dataclass(frozen=True)
class _Piece:
    """A micro-batch, or the samples `start:stop` of one."""

    position: int
    batch: Any
    cutter: Cutter | None = None
    start: int = 0
    stop: int = 0
    depth: int = 0

    def __str__(self) -> str:
        name = f"micro-batch {self.position}"
        if self.cutter is not None:
            unit, last = self.cutter.unit, self.stop - 1
            name += f", {unit} {last}" if last == self.start else f", {unit}s {self.start} to {last}"
        return f"{name} ({_describe(self.batch)})"


class _Step:
    """Runs the micro-batches of one rank.

    A backward pass that stops midway has added to some gradients and not to others. Guarding against
    that with a second set would cost memory in every step, so instead the sum is dropped and the
    earlier pieces run again. From then on it is saved after each piece, so none runs a third time.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        gradients: Gradients,
        scaler: torch.amp.GradScaler | None,
        layouts: Mapping[Any, Layout] | None,
        split: Split | None,
    ) -> None:
        self.model, self.loss_fn, self.gradients = model, loss_fn, gradients
        self.scaler, self.layouts, self.split = scaler, layouts, split
        self.saved = Saved()
        self.since_saved: list[_Piece] = []
        self.buffers_when_saved: Buffers | None = None
        self.careful = self.adding = False

    def run(self, batches: Iterable[Any]) -> None:
        for position, batch in enumerate(batches):
            pending = deque([_Piece(position, batch)])
            while pending:
                pending.extendleft(reversed(self._attempt(pending.popleft())))

    def _attempt(self, piece: _Piece) -> list[_Piece]:
        """Add a piece, or return those to run in its place."""
        if measuring.get():
            self._add(piece)
            return []
        buffers, self.adding = None, False
        try:
            buffers = Buffers(self.model)
            self.buffers_when_saved = self.buffers_when_saved or buffers
            self._add(piece)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            smaller = self._smaller(piece, error)
        else:
            self.since_saved.append(piece)
            if self.careful:
                self.saved, self.since_saved, self.buffers_when_saved = self.gradients.save(), [], None
            return []
        release()
        _log.warning("Out of memory in %s. Going on with it in %d parts.", piece, len(smaller))
        again: list[_Piece] = []
        if self.adding:
            self.gradients.load(self.saved)
            again, self.since_saved, buffers = self.since_saved, [], self.buffers_when_saved
            self.careful |= bool(again)
        if buffers is not None:
            buffers.restore()
        return again + smaller

    def _add(self, piece: _Piece) -> None:
        loss, count = _checked(self.loss_fn(piece.batch), piece)
        if not count and loss.isnan():
            return  # A mean over nothing, times 0.
        self.adding = True
        part = self.gradients.prepare(loss, count)
        if count and not part.requires_grad:
            raise ValueError(f"The loss of {piece} has no gradient. Return it without detach() or item().")
        if not part.requires_grad:
            return
        computed = _computed_tensors(piece.batch)
        for tensor in computed:
            if tensor.retains_grad:
                self.gradients.adopt(tensor)
        # The caller may have put this whole step under autocast, which is for forward passes only.
        with torch.autocast(part.device.type, enabled=False):
            if self.scaler is not None:
                part = self.scaler.scale(part)
            backward(part, computed, self.gradients.adopt)
        self.gradients.separate()

    def _smaller(self, piece: _Piece, error: Exception) -> list[_Piece]:
        if self.split is not None:
            parts = [_Piece(piece.position, part, depth=piece.depth + 1) for part in self.split(piece.batch)]
            # Halving one sample gives nothing and the whole again.
            whole = _amount(piece.batch)
            shrinks = not whole or all(_amount(part.batch) < whole for part in parts)
            if len(parts) > 1 and shrinks and piece.depth < _MOST_SPLITS:
                return parts
        else:
            if piece.cutter is None:
                try:
                    cutter = Cutter(piece.batch, self.layouts)
                except BatchError as refusal:
                    message = f"Out of memory in {piece}.\n{refusal}{other_cause(error)}"
                    raise torch.OutOfMemoryError(message) from error
                piece = replace(piece, cutter=cutter, stop=cutter.count)
            assert piece.cutter is not None
            if piece.stop - piece.start > 1:
                middle = (piece.start + piece.stop) // 2
                spans = (piece.start, middle), (middle, piece.stop)
                return [
                    _Piece(piece.position, piece.cutter.take(*span), piece.cutter, *span) for span in spans
                ]
        raise torch.OutOfMemoryError(
            f"Out of memory on a single sample: {piece}.\n"
            "Shrink, crop or leave out samples of this size, for example with the sizes after any resize and "
            f'BatchSampler(sizes, budget=BUDGET, oversize="skip").{other_cause(error)}'
        ) from error


def _computed_tensors(batch: Any) -> list[torch.Tensor]:
    """The tensors in a batch that came with a graph, such as the output of an encoder."""
    computed = []
    for _, value in walk(batch):
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            computed.append(value)
    return computed


def _amount(batch: Any) -> int:
    """The elements of a batch's arrays and the lengths of its other values: 0 if it is opaque."""
    return sum(
        math.prod(map(int, value.values().shape if getattr(value, "is_nested", False) else value.shape))
        if backend_of(value)
        else length_hint(value)
        for _, value in walk(batch)
    )


def _checked(result: Any, piece: _Piece) -> tuple[torch.Tensor, float]:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(
            f"loss_fn must return (summed loss, count), but returned a {type(result).__name__}. For example, "
            "where IGNORE_INDEX is the fill of the labels:\n"
            '  loss = cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="sum")\n'
            "  return loss, (labels != IGNORE_INDEX).sum()"
        )
    loss, count = result
    if isinstance(loss, Real) and loss == 0:
        loss = torch.zeros(())
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(
            f"The loss must be a tensor of one number, not {found}. Return loss.sum(), less any padding."
        )
    number = count.item() if backend_of(count) and math.prod(count.shape) == 1 else count
    if not (isinstance(number, Real) and 0 <= float(number) < math.inf):
        raise ValueError(f"The count must be one number, 0 or more, but is {count!r} for {piece}.")
    return loss.reshape(()), float(number)


def _describe(batch: Any) -> str:
    """The shapes in a batch, with the small values and names that tell which samples they are."""
    parts = []
    for path, value in walk(batch):
        if backend_of(value):
            small = "int" in str(value.dtype) and value.ndim <= 2 and not getattr(value, "is_nested", False)
            text = f"= {value.tolist()}" if small and math.prod(value.shape) <= 4 else str(tuple(value.shape))
        elif isinstance(value, (str, int, os.PathLike)):
            text = f"= {value if isinstance(value, int) else str(value)[-80:]!r}"
        else:
            continue
        parts.append(f"{format_path(path)} {text}".strip())
    return first_few(parts, 12) or type(batch).__name__
