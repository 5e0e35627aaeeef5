"""An operator with a user's rule, so that programs also take the path of `register_rule`."""

import torch
import torch.nn.functional as F

from anybatch.torch import register_rule


def _sum_pairs(x):
    return F.pad(x, (0, x.shape[-1] % 2)).unflatten(-1, (-1, 2)).sum(-1)


def define_sum_pairs(name, *, fill):
    """Define `torch.ops.programs.<name>`, and tell `exact` what its padding must hold. Only 0 is right."""
    torch.library.define(f"programs::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"programs::{name}", "CompositeImplicitAutograd", _sum_pairs)
    operator = getattr(torch.ops.programs, name)
    register_rule(operator, fill=fill, shape=lambda shape: (*shape[:-1], (shape[-1] + 1) // 2))


define_sum_pairs("sum_pairs", fill=0)
