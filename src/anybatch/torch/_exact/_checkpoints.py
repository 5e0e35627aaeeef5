"""Activation checkpointing, for operations that run after the block in which the model issued them.

PyTorch's own checkpoint around that block saves nothing, since nothing is computed in it. The block's operations
become a program of their own instead, and that runs under a checkpoint. No Python of the model's runs again.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_WORTH_A_COPY = 1 << 20
"""Bytes."""


def checkpointed(
    run: Callable[[list[Tensor]], list[Tensor]], shared: Sequence[bool], inputs: list[Tensor]
) -> list[Tensor]:
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return run(inputs)
    # The second run gets buffers as the first found them, and moves no running statistics of the model's.
    buffers = {index: x for index, x in enumerate(inputs) if shared[index] and _is_small_buffer(x)}
    copies = {index: x.clone() for index, x in buffers.items()}

    def block(*others: Tensor) -> list[Tensor]:
        own = dict(buffers) or {index: x.clone() for index, x in copies.items()}
        buffers.clear()
        supply = iter(others)
        return run([own[index] if index in own else next(supply) for index in range(len(shared))])

    others = [x for index, x in enumerate(inputs) if index not in copies]
    results: list[Tensor] = checkpoint(block, *others, use_reentrant=False)
    return results


def _is_small_buffer(x: Tensor) -> bool:
    return not (x.requires_grad or isinstance(x, nn.Parameter)) and x.nbytes <= _WORTH_A_COPY
