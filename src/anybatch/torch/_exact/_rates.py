"""The numbers of the cost model: what a device and each kernel cost in PyTorch.

They choose among routes that give the same results, so they may be rough. The CPU's were fitted with
`python -m benchmarks.exact_routes`, which also shows how close the chosen route is to the best one. Those of other
devices come from data sheets, and favour few groups. List a kernel here if it is much slower than a pointwise function.
"""

from collections.abc import Callable
from functools import cache

import torch

from anybatch._exact import DeviceRates, KernelCost

_SIMPLE = KernelCost(calls=1, passes=1)
_VIEW = KernelCost(calls=0.25, passes=0)
_VIEWS = """getitem unsqueeze squeeze permute reshape merge_axes expand split unbind spread swap_channels fit cast
    diagonal unfold writable contiguous numbers integer_limit mask_of"""
_GATHERS = "reflatten close_gaps close_rows window roll pad_each"

_EFFORTS: dict[str | Callable[..., object], KernelCost] = {
    **dict.fromkeys(_VIEWS.split(), _VIEW),
    **dict.fromkeys(_GATHERS.split(), KernelCost(calls=8, passes=6)),
    "region": KernelCost(calls=0.5, passes=0),
    "convert": KernelCost(calls=0.5, passes=0.5),
    "fill": KernelCost(calls=1, passes=0.4),
    "pack": KernelCost(calls=3, passes=1),
    "unpack": KernelCost(calls=3, passes=2),
    "convolve": KernelCost(calls=3, passes=1, setup=6e-4),
    "attend": KernelCost(calls=3, passes=2),
    "attend_packed": KernelCost(calls=15, passes=3),
    "normalise_pooled": KernelCost(calls=5, passes=3),
    "pool_maxima": KernelCost(calls=1, passes=8),
    "standardise": KernelCost(calls=12, passes=8),
    "spread_and_mean": KernelCost(calls=8, passes=6),
    "resample_axis": KernelCost(calls=10, passes=12),
    "pool_axis": KernelCost(calls=15, passes=15),
    "ragged_grid_sample": KernelCost(calls=60, passes=30),
}


def kernel_cost_of(function: str | Callable[..., object]) -> KernelCost:
    return _EFFORTS.get(function, _SIMPLE)


def rates_of(device: torch.device) -> DeviceRates:
    if device.type == "cpu":
        return _of_a_cpu(torch.get_num_threads())
    return _of_an_accelerator(device, bool(torch.backends.cudnn.benchmark))


@cache
def _of_a_cpu(threads: int) -> DeviceRates:
    # Threads share the memory, and wait for each other in every kernel.
    cores, memory = threads**0.8, threads**0.5
    multiply = 2e-11 / cores
    return DeviceRates(
        call=1.5e-5,
        byte=4e-11 / memory,
        weight=1e-10 / memory,
        multiply=(multiply / 2, multiply, multiply * 2),
        # Larger tensors leave the cache, and from 32 MB the C library maps new pages for each.
        cache=16e6,
        spill=3e-10,
    )


@cache
def _of_an_accelerator(device: torch.device, tunes_kernels: bool) -> DeviceRates:
    multiprocessors = 32
    if device.type == "cuda":
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    multiply = 1 / (1e12 * multiprocessors)
    byte = 1 / (1.5e10 * multiprocessors)
    return DeviceRates(
        call=1.5e-5,
        byte=byte,
        weight=byte,
        multiply=(multiply, 6 * multiply, 50 * multiply),
        keeps_shapes=tunes_kernels,
    )
