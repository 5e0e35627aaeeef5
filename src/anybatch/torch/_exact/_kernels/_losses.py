"""PyTorch's own losses on the padded batch, without a reduction."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._padding import SampleSize, column, fit, positions, take
from anybatch.torch._exact._kernels._registry import kernel


@kernel
def pointwise_loss(
    function: Callable[..., Tensor],
    operands: Sequence[Tensor],
    weight_names: Sequence[str],
    device: torch.device,
    **options: Any,
) -> Tensor:
    x, target, *weights = torch.broadcast_tensors(*[operand.to(device) for operand in operands])
    return function(x, target, reduction="none", **dict(zip(weight_names, weights)), **options)


@kernel
def class_loss(
    function: Callable[..., Tensor],
    x: Tensor,
    classes: SampleSize,
    labels: Tensor,
    ignored: int,
    **options: Any,
) -> Tensor:
    shape = labels.shape
    axis = min(2, x.ndim - 1)
    if isinstance(classes, Tensor):
        # A class in the padding raises, as it would alone.
        unknown = (labels >= column(classes, labels)) & (labels != ignored)
        labels = labels.masked_fill(unknown, max(x.shape[axis], ignored + 1))
    x, labels = x.flatten(0, axis - 1), labels.flatten(0, axis - 1)
    if x.ndim == 4:
        # The backward pass of `nll_loss` takes images in no other layout.
        x = x.contiguous()
    return function(x, labels, ignore_index=ignored, reduction="none", **options).view(shape)


@kernel
def alignment_loss(
    x: Tensor,
    labels: Tensor,
    steps: Tensor,
    counts: Tensor,
    own_steps: SampleSize,
    own_labels: SampleSize,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    steps, counts = steps.cpu().long(), counts.cpu().long()
    if (steps > column(own_steps, steps)).any():
        raise RuntimeError("ctc_loss: input_lengths must be at most the length of log_probs.")
    labels = fit(labels.to(x.device, torch.int64), labels.ndim - 1, max(labels.shape[-1], 1))
    if labels.ndim == 2:
        if (counts.sum(1, keepdim=True) != column(own_labels, counts)).any():
            raise RuntimeError(
                "ctc_loss: target_lengths must add up to the length of the concatenated targets."
            )
        starts = (counts.cumsum(1) - counts).to(x.device)[:, :, None]
        labels = labels[:, None].expand(-1, counts.shape[1], -1)
        labels = take(labels, 2, starts + positions(labels, 2, max(int(counts.max()), 1)))
    elif (counts > column(own_labels, counts)).any():
        raise RuntimeError("ctc_loss: target_lengths must be at most the length of targets.")
    sequences = x.transpose(0, 1).flatten(1, 2)
    lengths = steps.flatten(), counts.flatten()
    losses = F.ctc_loss(sequences, labels.flatten(0, 1), *lengths, blank, "none", zero_infinity)
    if losses.requires_grad and not zero_infinity:
        _zero_unused_gradients(sequences, losses, len(x))
    return losses.view(counts.shape)


def _zero_unused_gradients(sequences: Tensor, losses: Tensor, samples: int) -> None:
    """An infinite loss has a gradient of NaN, even if the caller leaves that sample's loss out."""
    unused: list[Tensor] = []

    def find_unused(gradient: Tensor) -> None:
        by_sample = gradient.reshape(samples, -1) == 0
        unused[:] = [by_sample.all(1, keepdim=True).expand_as(by_sample).reshape(-1, 1)]

    losses.register_hook(find_unused)
    sequences.register_hook(lambda gradient: gradient.masked_fill(unused[0], 0))
