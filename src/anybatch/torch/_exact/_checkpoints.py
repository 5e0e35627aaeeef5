"""Activation checkpointing, for operations that run after the block in which the model issued them.

PyTorch's own checkpoint around that block saves nothing, since nothing is computed in it. The block's operations
become a program of their own instead, and that runs under a checkpoint. No Python of the model's runs again.
"""

import itertools
from collections.abc import Callable, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anybatch.torch._exact._internals import outside_transforms
from anybatch.torch._exact._kernel_choices import choosing, kernel_choices

_WORTH_A_COPY = 1 << 20
"""Bytes."""


def checkpointed(
    run: Callable[[list[Tensor]], list[Tensor]], shared: Sequence[bool], inputs: list[Tensor]
) -> list[Tensor]:
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return run(inputs)
    # As in a plain call, the block gets the samples' tensors as arguments, and holds on to the weights.
    passed = [index for index, x in enumerate(inputs) if not (shared[index] or x.is_inference())]
    held = {index: x for index, x in enumerate(inputs) if index not in passed}
    # The second run gets buffers as the first found them, and moves no running statistics of the model's.
    # A deep copy keeps those together that share memory.
    buffers = deepcopy({index: x.detach() for index, x in held.items() if _is_small_buffer(x)})
    choices, count, runs = kernel_choices(), len(inputs), itertools.count()

    def block(*arguments: Tensor) -> list[Tensor]:
        with choosing(choices), outside_transforms():
            own = {**held, **dict(zip(passed, arguments)), **(deepcopy(buffers) if next(runs) else {})}
            return run([own[index] for index in range(count)])

    # PyTorch restores the random generators of the devices that it finds among the arguments.
    marks = [torch.empty(0, device=device) for device in {x.device for x in inputs}]
    results: list[Tensor] = checkpoint(
        block, *(inputs[index] for index in passed), *marks, use_reentrant=False
    )
    return results


def _is_small_buffer(x: Tensor) -> bool:
    if x.requires_grad or isinstance(x, nn.Parameter) or x.is_inference():
        return False
    return x.untyped_storage().nbytes() <= _WORTH_A_COPY
