"""PyTorch's losses. A rewrite splits each into the loss of every element, which has a rule, and a reduction.

A rewrite sees one sample, so each sample gets its own loss: a mean is over its own elements, or its own labels.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._exact import Call, Value, rules
from anybatch.torch._exact._operations._table import rewrite, rule

# For each loss, a value of its operands at which it and its derivatives are finite.
_SAFE_AT: dict[Callable[..., Tensor], float] = {
    F.mse_loss: 0,
    F.l1_loss: 0,
    F.smooth_l1_loss: 0,
    F.huber_loss: 0,
    F.soft_margin_loss: 0,
    F.binary_cross_entropy_with_logits: 0,
    F.binary_cross_entropy: 0.5,
    F.kl_div: 0.5,
}
_WEIGHTED = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)


def _is_current(options: dict[str, Any]) -> bool:
    """Remove the deprecated options, and say whether they were unused."""
    size_average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    return size_average is None and reduce is None


def _split_off_reduction(function: Callable[..., Tensor]) -> None:
    known = ("mean", "sum", "batchmean") if function is F.kl_div else ("mean", "sum")

    @rewrite(function)
    def reduced(input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any) -> Any:
        if reduction not in known or not _is_current(options):
            return NotImplemented
        if function not in _WEIGHTED and options.get("weight") is not None:
            # These divide by the sum of the weights or by their number, depending on the version.
            return NotImplemented
        losses = function(input, target, reduction="none", **options)
        if reduction == "mean":
            return losses.mean()
        if reduction == "batchmean" and input.ndim:
            return losses.sum() / input.shape[0]
        return losses.sum()


for _function in _SAFE_AT:
    _split_off_reduction(_function)


@rule(*_SAFE_AT)
def pointwise_loss(
    call: Call, input: Value, target: Value, *, reduction: str = "mean", **options: Any
) -> Value:
    call.tape.require(reduction == "none" and _is_current(options))
    weights, constants = {}, {}
    for name, option in options.items():
        if isinstance(option, Value):
            weights[name] = option
        elif option is not None:
            constants[name] = call.tape.weight(option)
    return rules.pointwise_loss(call, input, target, _SAFE_AT[call.function], weights, constants)


@rule(F.cross_entropy, F.nll_loss)
def class_loss(
    call: Call,
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Value:
    tape = call.tape
    tape.require(reduction == "none" and weight is None and _is_current(options))
    tape.require(target.dtype == torch.int64)
    options = {name: tape.weight(option) for name, option in options.items()}
    normalises = call.function is F.cross_entropy
    return rules.class_loss(call, input, target, tape.weight(ignore_index), normalises, **options)


def _class_axis(input: Tensor) -> int:
    return min(1, input.ndim - 1)


def _is_usual(input: Tensor, weight: Tensor | None, reduction: str, options: dict[str, Any]) -> bool:
    if not _is_current(options) or options or reduction not in ("none", "mean", "sum") or not input.ndim:
        return False
    return weight is None or (weight.ndim == 1 and bool(weight.shape[0] == input.shape[_class_axis(input)]))


def _with_constant_ignore_index(target: Tensor, ignore_index: Any) -> tuple[Tensor, int]:
    """Models that answer questions ignore the label that equals the sequence's length."""
    if not isinstance(ignore_index, torch.SymInt):
        return target, ignore_index
    # A label of -100 is no class here, and must still raise.
    return target.clamp_min(-1).masked_fill(target.eq(ignore_index), -100), -100


@rewrite(F.nll_loss)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: Any = -100,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    if not _is_usual(input, weight, reduction, options) or target.dtype != torch.int64:
        return NotImplemented
    if reduction == "none" and weight is None and not isinstance(ignore_index, torch.SymInt):
        return NotImplemented
    target, ignore_index = _with_constant_ignore_index(target, ignore_index)
    losses = F.nll_loss(input, target, ignore_index=ignore_index, reduction="none")
    shares = _shares(target, weight, ignore_index)
    return _reduced(losses if weight is None else losses * shares, shares, reduction)


@rewrite(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: Any = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **options: Any,
) -> Any:
    if not _is_usual(input, weight, reduction, options) or not 0 <= label_smoothing <= 1:
        return NotImplemented
    if target.is_floating_point() and target.ndim == input.ndim and ignore_index < 0:
        return _soft_cross_entropy(input, target, weight, reduction, label_smoothing)
    if target.dtype != torch.int64:
        return NotImplemented
    classes = input.shape[_class_axis(input)]
    native = not isinstance(classes, torch.SymInt) and (weight is None or not label_smoothing)
    if native and reduction == "none" and weight is None and not isinstance(ignore_index, torch.SymInt):
        return NotImplemented
    target, ignore_index = _with_constant_ignore_index(target, ignore_index)
    shares = _shares(target, weight, ignore_index)
    if native:
        losses = F.cross_entropy(
            input, target, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
        )
        return _reduced(losses if weight is None else losses * shares, shares, reduction)
    logarithms = _log_probabilities(input)
    losses = F.nll_loss(logarithms, target, weight, ignore_index=ignore_index, reduction="none")
    if label_smoothing:
        uniform = -_weighted(logarithms, weight).sum(_class_axis(input)) / classes
        uniform = uniform.masked_fill(target == ignore_index, 0)
        losses = losses * (1 - label_smoothing) + uniform * label_smoothing
    return _reduced(losses, shares, reduction)


def _soft_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, label_smoothing: float
) -> Any:
    if any(have != need for have, need in zip(target.shape, input.shape)):
        return NotImplemented
    axis = _class_axis(input)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
    losses = -_weighted(_log_probabilities(input) * target, weight).sum(axis)
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _log_probabilities(input: Tensor) -> Tensor:
    device = input.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        input = input.to(torch.promote_types(input.dtype, torch.float32))
    return input.log_softmax(_class_axis(input))


def _weighted(by_class: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return by_class
    return by_class * weight[(..., *[None] * (by_class.ndim - 2))]


def _shares(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """How much each label counts in a mean."""
    counted = target != ignore_index
    if weight is None:
        return counted
    return weight[(target * counted)[None]][0] * counted


def _reduced(losses: Tensor, shares: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    wide = torch.promote_types(losses.dtype, torch.float32)
    total, count = losses.sum(dtype=wide), shares.sum(dtype=wide)
    # The mean of no labels is NaN. As 0 / 0, its gradient would reach the weights that all samples share.
    empty = count == 0
    mean = total / count.masked_fill(empty, 1)
    return mean.masked_fill(empty, torch.nan).to(losses.dtype)


@rewrite(F.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    if reduction not in ("none", "mean", "sum"):
        return NotImplemented
    steps, counts = _lengths(input_lengths), _lengths(target_lengths)
    single = log_probs.ndim == 2
    sequences = log_probs[:, None] if single else log_probs
    losses = torch.ctc_loss(sequences, targets, steps, counts, blank, 0, zero_infinity)
    if reduction == "mean":
        return (losses / counts.to(losses.device, losses.dtype).clamp_min(1)).mean()
    return losses.sum() if single or reduction == "sum" else losses


def _lengths(given: Any) -> Tensor:
    return given.reshape(-1) if isinstance(given, Tensor) else torch.tensor(list(given))


def _without_labels(
    log_probs: Tensor, targets: Tensor, steps: Any, counts: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Stand-in lengths do not add up to the number of concatenated labels."""
    sequences = log_probs.shape[1]
    labels = targets.new_zeros((sequences, 1))
    return torch.ctc_loss(log_probs, labels, [1] * sequences, [0] * sequences, *args, **kwargs)


@rule(torch.ctc_loss, dry_run=_without_labels)
def alignment_loss(
    call: Call,
    log_probs: Value,
    targets: Value,
    input_lengths: Any,
    target_lengths: Any,
    /,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Value:
    call.tape.require(reduction == 0)
    for given in (input_lengths, target_lengths):
        call.tape.require(isinstance(given, Value) and given.category == "int")
    blank = call.tape.weight(blank)
    return rules.alignment_loss(call, log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)
