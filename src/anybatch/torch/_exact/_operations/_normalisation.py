"""PyTorch's normalisations, both in `torch.nn.functional` and under their direct names in `torch`."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import OpCall, Value, product, rules
from anybatch.torch._exact._operations._arguments import Lengths, as_constants, as_lengths, as_list
from anybatch.torch._exact._operations._table import rewrite, rule


@rule(F.layer_norm, torch.layer_norm)
def layer_norm(
    call: OpCall,
    input: Value,
    normalized_shape: Lengths,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return rules.layer_norm(call, input, as_lengths(as_list([normalized_shape])), weight, bias, eps=eps)


@rule(F.rms_norm, torch.rms_norm)
def rms_norm(
    call: OpCall,
    input: Value,
    normalized_shape: Lengths,
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return rules.layer_norm(
        call, input, as_lengths(as_list([normalized_shape])), weight, None, eps=eps, centre=False
    )


@rule(F.group_norm, torch.group_norm)
def group_norm(
    call: OpCall,
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    tape = call.tape
    (groups,) = as_constants(num_groups, 1)
    input = tape.fixed(input, [1])
    if call.function is F.group_norm:
        tape.require(tape.at_least(product(input.shape) // groups, 2))
    return rules.group_norm(call, input, groups, weight, bias, eps=eps)


def _dry_run_instance_norm(
    input: Tensor, running_mean: Tensor | None = None, running_var: Tensor | None = None, **options: Tree
) -> Tensor:
    """A dry run must not move the running statistics, to which PyTorch 2.6 writes even in evaluation."""
    if running_mean is not None and running_var is not None:
        running_mean, running_var = running_mean.clone(), running_var.clone()
    return F.instance_norm(input, running_mean, running_var, **options)


@rule(F.instance_norm, dry_run=_dry_run_instance_norm)
def instance_norm(
    call: OpCall,
    input: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    tape = call.tape
    # PyTorch's backward pass reads copies of these, so a model may overwrite them before it.
    weight = _copied(call, weight)
    if not use_input_stats:
        running = _copied(call, running_mean), _copied(call, running_var)
        return rules.batch_norm(call, input, running, weight, bias, training=False, momentum=0.0, eps=eps)
    # A loop would move the running statistics once for each sample.
    tape.require(running_mean is None and tape.at_least(product(input.shape[2:]), 2))
    input = tape.fixed(input, [1])
    (channels,) = as_constants(input.shape[1], 1)
    return rules.group_norm(call, input, channels, weight, bias, eps=eps)


def _copied(call: OpCall, value: Value | None) -> Value | None:
    if value is None:
        return None
    return replace(value, slot=call.tape.emit("writable", value.slot, False))


@rewrite(torch.instance_norm)
def direct_instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _dry_run_batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Tree,
) -> Tensor:
    """One sample may hold too few values for statistics, and must not move the running ones."""
    if not options.get("training"):
        return F.batch_norm(input, running_mean, running_var, weight, bias, **options)
    if input.numel() > input.shape[1]:
        return F.batch_norm(input, None, None, weight, bias, **options)
    return F.batch_norm(torch.cat([input, input]), None, None, weight, bias, **options)[:1].clone()


@rule(F.batch_norm, dry_run=_dry_run_batch_norm)
def batch_norm(
    call: OpCall,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    running = running_mean, running_var
    return rules.batch_norm(call, input, running, weight, bias, training=training, momentum=momentum, eps=eps)


@rewrite(torch.batch_norm)
def direct_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
