"""Activation checkpointing, for operations that run after the block in which the model issued them.

PyTorch's own checkpoint around that block saves nothing, since nothing is computed in it. The block's operations
become a program of their own instead, and that program runs under a checkpoint. The model's Python does not run again.

The recomputation must choose the same attention and cuDNN kernels as the first run, because kernels differ in the
tensors that they save. `kernel_choices` reads those settings.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anybatch.torch._exact._internals import outside_transforms

_LARGEST_COPIED_BUFFER = 1 << 20
"""In bytes."""


def checkpointed(
    run: Callable[[list[Tensor]], list[Tensor]], shared: Sequence[bool], inputs: list[Tensor]
) -> list[Tensor]:
    """`run(inputs)`, computed again in the backward pass. `shared` marks the inputs that all samples share."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return run(inputs)

    # As in a plain call, the block gets the samples' tensors as arguments, and closes over the weights.
    passed: list[int] = []
    captured: dict[int, Tensor] = {}
    for index, x in enumerate(inputs):
        if shared[index] or x.is_inference():
            captured[index] = x
        else:
            passed.append(index)

    # The recomputation gets the buffers as the first run found them, and so updates no running statistics.
    # A deep copy preserves which of them share memory.
    buffers = deepcopy({index: x.detach() for index, x in captured.items() if _is_small_buffer(x)})
    choices = kernel_choices()
    input_count = len(inputs)
    run_numbers = itertools.count()

    def block(*arguments: Tensor) -> list[Tensor]:
        with _using_kernel_choices(choices), outside_transforms():
            tensors = dict(captured)
            tensors.update(zip(passed, arguments))
            is_recomputation = next(run_numbers) > 0
            if is_recomputation:
                tensors.update(deepcopy(buffers))
            return run([tensors[index] for index in range(input_count)])

    # PyTorch restores the random generators of the devices that it finds among the arguments.
    devices = {x.device for x in inputs}
    device_markers = [torch.empty(0, device=device) for device in devices]
    passed_tensors = [inputs[index] for index in passed]
    results: list[Tensor] = checkpoint(block, *passed_tensors, *device_markers, use_reentrant=False)
    return results


def _is_small_buffer(x: Tensor) -> bool:
    if x.requires_grad or isinstance(x, nn.Parameter) or x.is_inference():
        return False
    return x.untyped_storage().nbytes() <= _LARGEST_COPIED_BUFFER


_CUDA = torch.backends.cuda
_ATTENTION_SWITCHES: dict[Callable[[], bool], Callable[[bool], None]] = {
    _CUDA.flash_sdp_enabled: _CUDA.enable_flash_sdp,
    _CUDA.mem_efficient_sdp_enabled: _CUDA.enable_mem_efficient_sdp,
    _CUDA.cudnn_sdp_enabled: _CUDA.enable_cudnn_sdp,
    _CUDA.math_sdp_enabled: _CUDA.enable_math_sdp,
}


def kernel_choices() -> tuple[bool, ...]:
    """Whether cuDNN is enabled, and then whether each attention kernel is. Some have no second derivative."""
    return bool(torch.backends.cudnn.enabled), *(is_enabled() for is_enabled in _ATTENTION_SWITCHES)


@contextmanager
def _using_kernel_choices(choices: tuple[bool, ...]) -> Iterator[None]:
    before = kernel_choices()
    _set_kernel_choices(choices, before)
    try:
        yield
    finally:
        _set_kernel_choices(before, choices)


def _set_kernel_choices(choices: tuple[bool, ...], current: tuple[bool, ...]) -> None:
    if choices != current:
        torch.backends.cudnn.enabled = choices[0]
        for enable, choice in zip(_ATTENTION_SWITCHES.values(), choices[1:]):
            enable(choice)
