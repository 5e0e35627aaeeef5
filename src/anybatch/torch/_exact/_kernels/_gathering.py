"""A `gather` that does not keep its source for the backward pass.

`torch.gather` keeps it, though only for its shape. Kernels gather where the model sliced, rolled or sorted, and
PyTorch lets a model overwrite the source of those afterwards. With `torch.gather`, the backward pass would then raise.
"""

from typing import Any

import torch
from torch import Tensor


def gather(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not (x.requires_grad and torch.is_grad_enabled()):
        return x.gather(axis, index)
    result: Tensor = _Gather.apply(x, axis, index)
    return result


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, index: Tensor) -> Tensor:
        ctx.shape, ctx.axis = x.shape, axis
        ctx.save_for_backward(index)
        ctx.save_for_forward(index)
        return x.gather(axis, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (index,) = ctx.saved_tensors
        return gradient.new_zeros(ctx.shape).scatter_add_(ctx.axis, index, gradient), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        (index,) = ctx.saved_tensors
        return tangent.gather(ctx.axis, index)
