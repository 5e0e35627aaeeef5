"""Activation checkpointing, for operations that run after the block in which the model issued them.

PyTorch's own checkpoint around that block saves nothing, since nothing is computed in it. The block's operations
become a program of their own instead, and that runs under a checkpoint. No Python of the model's runs again.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anybatch.torch._exact._internals import outside_transforms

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
        with using_kernel_choices(choices), outside_transforms():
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


_CUDA = torch.backends.cuda
_ATTENTION: dict[Callable[[], bool], Callable[[bool], None]] = {
    _CUDA.flash_sdp_enabled: _CUDA.enable_flash_sdp,
    _CUDA.mem_efficient_sdp_enabled: _CUDA.enable_mem_efficient_sdp,
    _CUDA.cudnn_sdp_enabled: _CUDA.enable_cudnn_sdp,
    _CUDA.math_sdp_enabled: _CUDA.enable_math_sdp,
}


def kernel_choices() -> tuple[bool, ...]:
    return bool(torch.backends.cudnn.enabled), *(is_enabled() for is_enabled in _ATTENTION)


@contextmanager
def using_kernel_choices(choices: tuple[bool, ...]) -> Iterator[None]:
    before = kernel_choices()
    _choose(choices, before)
    try:
        yield
    finally:
        _choose(before, choices)


def _choose(choices: tuple[bool, ...], now: tuple[bool, ...]) -> None:
    if choices != now:
        torch.backends.cudnn.enabled = choices[0]
        for enable, choice in zip(_ATTENTION.values(), choices[1:]):
            enable(choice)
