"""New tensors. A number among the arguments may be a tensor with one value for each sample."""

from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from anybatch._core import Tree
from anybatch._exact import HostFrame
from anybatch.torch._exact._kernels._padding import column, fit
from anybatch.torch._exact._kernels._registry import kernel

SampleNumber = Tensor | float


@kernel
def full(shape: Sequence[int], dtype: torch.dtype, device: torch.device, number: SampleNumber) -> Tensor:
    if not isinstance(number, Tensor):
        return torch.full(shape, number, dtype=dtype, device=device)
    result = torch.empty(shape, dtype=dtype, device=device)
    return result.copy_(column(number.detach(), result))


def _random_options(dtype: torch.dtype, device: torch.device, generator: Generator | None) -> dict[str, Tree]:
    """Options for a random function. With `generator=None`, torch.compile refuses symbolic shapes."""
    if generator is None:
        return {"dtype": dtype, "device": device}
    return {"dtype": dtype, "device": device, "generator": generator}


@kernel
def uniform(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, generator: Generator | None
) -> Tensor:
    return torch.rand(shape, **_random_options(dtype, device, generator))


@kernel
def normal(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, generator: Generator | None
) -> Tensor:
    return torch.randn(shape, **_random_options(dtype, device, generator))


@kernel
def random_integers(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    low: Tensor | int,
    high: Tensor | int,
    generator: Generator | None,
) -> Tensor:
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        return torch.randint(low, high, shape, **_random_options(dtype, device, generator))
    draws = torch.randint(0, 2**62, shape, **_random_options(torch.int64, device, generator))
    first, end = column(low, draws), column(high, draws)
    integers: Tensor = first + draws % (end - first)
    return integers.to(dtype)


@kernel
def identity_matrix(rows: int, height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.eye(height, width, dtype=dtype, device=device).repeat(rows, 1, 1)


@kernel
def progression(
    start: Tensor | int, step: Tensor | int, count: int, rows: int, device: torch.device
) -> Tensor:
    steps = torch.arange(count, device=device).expand(rows, count)
    line: Tensor = column(start, steps) + column(step, steps) * steps
    return line


@kernel
def lines(
    function: Callable[..., Tensor],
    arguments: Sequence[Tree],
    varies: Sequence[bool],
    frame: HostFrame,
    rows: int,
    length: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Call a function such as `linspace` for each distinct sample. An argument that varies is a key of the frame."""
    columns = []
    for argument, is_key in zip(arguments, varies):
        columns.append(frame.lengths(argument) if is_key else [argument] * rows)
    samples = list(zip(*columns))
    found = {}
    for numbers in dict.fromkeys(samples):
        found[numbers] = fit(function(*numbers, dtype=dtype, device=device), 0, length)
    return torch.stack([found[numbers] for numbers in samples])


@kernel
def from_numbers(
    numbers: Sequence[SampleNumber], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if not any(isinstance(number, Tensor) for number in numbers):
        return torch.tensor(numbers, dtype=dtype, device=device).repeat(shape[0]).view(shape)
    columns = [full(shape[:1], dtype, device, number) for number in numbers]
    return torch.stack(columns, 1).view(shape)
