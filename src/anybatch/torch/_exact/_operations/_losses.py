"""PyTorch's losses. A rewrite splits each into the loss of every element, which has a rule, and a reduction.

A rewrite sees one sample, so each sample gets its own loss: a mean is over its own elements, or its own labels.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import OpCall, Value, rules
from anybatch.torch._exact._operations._table import Rewritten, rewrite, rule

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
_DEFAULT_IGNORE_INDEX = -100
_NO_REDUCTION = 0
"""ATen's number for `reduction="none"`."""
_WEIGHTED = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)


def _drop_deprecated(options: dict[str, Tree]) -> bool:
    """Remove the options `size_average` and `reduce`, and return whether both were unused."""
    size_average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    return size_average is None and reduce is None


def _split_off_reduction(function: Callable[..., Tensor]) -> None:
    known = ("mean", "sum", "batchmean") if function is F.kl_div else ("mean", "sum")

    @rewrite(function)
    def reduced(input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Tree) -> Rewritten:
        if reduction not in known or not _drop_deprecated(options):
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
    call: OpCall, input: Value, target: Value, *, reduction: str = "mean", **options: Tree
) -> Value:
    call.tape.require(reduction == "none" and _drop_deprecated(options))
    weights = {}
    constants = {}
    for name, option in options.items():
        if isinstance(option, Value):
            weights[name] = option
        elif option is not None:
            constants[name] = call.tape.weight(option)
    return rules.pointwise_loss(call, input, target, _SAFE_AT[call.function], weights, constants)


@rule(F.cross_entropy, F.nll_loss)
def class_loss(
    call: OpCall,
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int = _DEFAULT_IGNORE_INDEX,
    reduction: str = "mean",
    **options: Tree,
) -> Value:
    tape = call.tape
    tape.require(reduction == "none" and weight is None and _drop_deprecated(options))
    tape.require(target.dtype == torch.int64)
    options = {name: tape.weight(option) for name, option in options.items()}
    normalises = call.function is F.cross_entropy
    return rules.class_loss(call, input, target, tape.weight(ignore_index), normalises, **options)


def _class_axis(input: Tensor) -> int:
    return min(1, input.ndim - 1)


def _is_supported(input: Tensor, weight: Tensor | None, reduction: str, options: dict[str, Tree]) -> bool:
    if not _drop_deprecated(options) or options or reduction not in ("none", "mean", "sum") or not input.ndim:
        return False
    return weight is None or (weight.ndim == 1 and bool(weight.shape[0] == input.shape[_class_axis(input)]))


def _with_constant_ignore_index(target: Tensor, ignore_index: int) -> tuple[Tensor, int]:
    """Models that answer questions ignore the label that equals the sequence's length."""
    if not isinstance(ignore_index, torch.SymInt):
        return target, ignore_index
    # A label of -100 is no class here, and must still raise.
    return target.clamp_min(-1).masked_fill(
        target.eq(ignore_index), _DEFAULT_IGNORE_INDEX
    ), _DEFAULT_IGNORE_INDEX


@rewrite(F.nll_loss)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = _DEFAULT_IGNORE_INDEX,
    reduction: str = "mean",
    **options: Tree,
) -> Rewritten:
    if not _is_supported(input, weight, reduction, options) or target.dtype != torch.int64:
        return NotImplemented
    if reduction == "none" and weight is None and not isinstance(ignore_index, torch.SymInt):
        return NotImplemented
    target, ignore_index = _with_constant_ignore_index(target, ignore_index)
    losses = F.nll_loss(input, target, ignore_index=ignore_index, reduction="none")
    label_weights = _label_weights(target, weight, ignore_index)
    return _reduced(losses if weight is None else losses * label_weights, label_weights, reduction)


@rewrite(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = _DEFAULT_IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **options: Tree,
) -> Rewritten:
    if not _is_supported(input, weight, reduction, options) or not 0 <= label_smoothing <= 1:
        return NotImplemented
    if target.is_floating_point() and target.ndim == input.ndim and ignore_index < 0:
        return _soft_cross_entropy(input, target, weight, reduction, label_smoothing)
    if target.dtype != torch.int64:
        return NotImplemented
    classes = input.shape[_class_axis(input)]
    # PyTorch's own function serves unless the number of classes is ragged, or weights meet label smoothing.
    native = not isinstance(classes, torch.SymInt) and (weight is None or not label_smoothing)
    if native and reduction == "none" and weight is None and not isinstance(ignore_index, torch.SymInt):
        return NotImplemented
    target, ignore_index = _with_constant_ignore_index(target, ignore_index)
    label_weights = _label_weights(target, weight, ignore_index)
    if native:
        losses = F.cross_entropy(
            input, target, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
        )
        return _reduced(losses if weight is None else losses * label_weights, label_weights, reduction)
    logarithms = _log_probabilities(input)
    losses = F.nll_loss(logarithms, target, weight, ignore_index=ignore_index, reduction="none")
    if label_smoothing:
        uniform = -_weighted(logarithms, weight).sum(_class_axis(input)) / classes
        uniform = uniform.masked_fill(target == ignore_index, 0)
        losses = losses * (1 - label_smoothing) + uniform * label_smoothing
    return _reduced(losses, label_weights, reduction)


def _soft_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, label_smoothing: float
) -> Rewritten:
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
    spatial_axes = [None] * (by_class.ndim - 2)
    return by_class * weight[(..., *spatial_axes)]


def _label_weights(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """How much each label counts in a mean."""
    counted = target != ignore_index
    if weight is None:
        return counted
    return weight[(target * counted)[None]][0] * counted


def _reduced(losses: Tensor, label_weights: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    wide = torch.promote_types(losses.dtype, torch.float32)
    total, count = losses.sum(dtype=wide), label_weights.sum(dtype=wide)
    # The mean of no labels is NaN. As 0 / 0, its gradient would reach the weights that all samples share.
    empty = count == 0
    mean = total / count.masked_fill(empty, 1)
    return mean.masked_fill(empty, torch.nan).to(losses.dtype)


@rewrite(F.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Rewritten:
    if reduction not in ("none", "mean", "sum"):
        return NotImplemented
    steps, counts = _as_length_tensor(input_lengths), _as_length_tensor(target_lengths)
    single = log_probs.ndim == 2
    sequences = log_probs[:, None] if single else log_probs
    losses = torch.ctc_loss(sequences, targets, steps, counts, blank, _NO_REDUCTION, zero_infinity)
    if reduction == "mean":
        return (losses / counts.to(losses.device, losses.dtype).clamp_min(1)).mean()
    return losses.sum() if single or reduction == "sum" else losses


def _as_length_tensor(given: Tensor | Sequence[int]) -> Tensor:
    return given.reshape(-1) if isinstance(given, Tensor) else torch.tensor(list(given))


def _without_labels(
    log_probs: Tensor, targets: Tensor, steps: object, counts: object, *args: Tree, **kwargs: Tree
) -> Tensor:
    """A dry run. Dummy lengths do not add up to the number of concatenated labels."""
    sequences = log_probs.shape[1]
    labels = targets.new_zeros((sequences, 1))
    return torch.ctc_loss(log_probs, labels, [1] * sequences, [0] * sequences, *args, **kwargs)


@rule(torch.ctc_loss, dry_run=_without_labels)
def alignment_loss(
    call: OpCall,
    log_probs: Value,
    targets: Value,
    input_lengths: Value,
    target_lengths: Value,
    /,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Value:
    call.tape.require(reduction == _NO_REDUCTION)
    for given in (input_lengths, target_lengths):
        call.tape.require(isinstance(given, Value) and given.category == "int")
    blank = call.tape.weight(blank)
    return rules.alignment_loss(call, log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)
