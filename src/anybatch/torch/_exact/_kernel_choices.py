"""PyTorch's settings that choose among kernels. Some of those have no second derivative, or keep other tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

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
def choosing(choices: tuple[bool, ...]) -> Iterator[None]:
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
