"""The numbers of the cost model: what a device and each kernel cost in PyTorch.

They choose among routes that give the same results, so they may be rough. The CPU's were fitted with
`python -m benchmarks.exact_routes`, which also shows how close the chosen route is to the best one. Those of other
devices come from data sheets, and favour few groups. List a kernel here if it is much slower than a pointwise function.
"""

from collections.abc import Callable
from functools import cache

import torch

from anybatch._exact import Effort, Rates

_SIMPLE = Effort(calls=1, passes=1)
_VIEW = Effort(calls=0.25, passes=0)
_VIEWS = """getitem unsqueeze squeeze permute reshape merge_axes expand split unbind spread swap_channels fit cast
    diagonal unfold writable contiguous numbers integer_limit mask_of"""
_GATHERS = "reflatten close_gaps close_rows window roll pad_each"

_EFFORTS: dict[str | Callable[..., object], Effort] = {
    **dict.fromkeys(_VIEWS.split(), _VIEW),
    **dict.fromkeys(_GATHERS.split(), Effort(calls=8, passes=6)),
    "region": Effort(calls=0.5, passes=0),
    "convert": Effort(calls=0.5, passes=0.5),
    "fill": Effort(calls=1, passes=0.4),
    "pack": Effort(calls=3, passes=1),
    "unpack": Effort(calls=3, passes=2),
    "convolve": Effort(calls=3, passes=1, setup=6e-4),
    "attend": Effort(calls=3, passes=2),
    "attend_packed": Effort(calls=15, passes=3),
    "normalise_pooled": Effort(calls=5, passes=3),
    "pool_maxima": Effort(calls=1, passes=8),
    "standardise": Effort(calls=12, passes=8),
    "spread_and_mean": Effort(calls=8, passes=6),
    "resample_axis": Effort(calls=10, passes=12),
    "pool_axis": Effort(calls=15, passes=15),
    "ragged_grid_sample": Effort(calls=60, passes=30),
}


def effort_of(function: str | Callable[..., object]) -> Effort:
    return _EFFORTS.get(function, _SIMPLE)


def rates_of(device: torch.device) -> Rates:
    if device.type == "cpu":
        return _of_a_cpu(torch.get_num_threads())
    return _of_an_accelerator(device, bool(torch.backends.cudnn.benchmark))


@cache
def _of_a_cpu(threads: int) -> Rates:
    # Threads share the memory, and wait for each other in every kernel.
    cores, memory = threads**0.8, threads**0.5
    multiply = 2e-11 / cores
    return Rates(
        call=1.5e-5,
        byte=4e-11 / memory,
        weight=1e-10 / memory,
        multiply=(multiply / 2, multiply, multiply * 2),
        # Larger tensors leave the cache, and from 32 MB the C library maps new pages for each.
        cache=16e6,
        spill=3e-10,
    )


@cache
def _of_an_accelerator(device: torch.device, tunes_kernels: bool) -> Rates:
    multiprocessors = 32
    if device.type == "cuda":
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    multiply = 1 / (1e12 * multiprocessors)
    byte = 1 / (1.5e10 * multiprocessors)
    return Rates(
        call=1.5e-5,
        byte=byte,
        weight=byte,
        multiply=(multiply, 6 * multiply, 50 * multiply),
        keeps_shapes=tunes_kernels,
    )
