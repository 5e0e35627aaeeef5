"""What work costs in PyTorch: the numbers of the cost model.

Those for a CPU come from `python -m benchmarks.exact_routes`, which also shows how near the chosen route is to the
best one. Those for other devices are taken from data sheets, and lean towards few groups.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from anybatch._exact import Effort, Rates

_SIMPLE = Effort(calls=1, passes=1)
_VIEW = Effort(calls=0.25, passes=0)
_VIEWS = """getitem unsqueeze squeeze permute reshape merge_axes expand split unbind spread swap_channels fit cast
    diagonal unfold writable contiguous numbers integer_limit mask_of"""
_EFFORTS: dict[Any, Effort] = {
    **dict.fromkeys(_VIEWS.split(), _VIEW),
    "region": Effort(0.5, 0),
    "convert": Effort(0.5, 0.5),
    "fill": Effort(1, 0.4),
    "pack": Effort(3, 1),
    "unpack": Effort(3, 2),
    "convolve": Effort(3, 1, setup=6e-4),
    "attend": Effort(3, 2),
    "attend_packed": Effort(15, 3),
    "normalise_pooled": Effort(5, 3),
    "pool_maxima": Effort(1, 8),
    "standardise": Effort(12, 8),
    "spread_and_mean": Effort(8, 6),
    "resample_axis": Effort(10, 12),
    "pool_axis": Effort(15, 15),
    "ragged_grid_sample": Effort(60, 30),
    **dict.fromkeys(["reflatten", "close_gaps", "close_rows", "window", "roll", "pad_each"], Effort(8, 6)),
}


def effort_of(function: str | Callable[..., Any]) -> Effort:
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
    units = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 32
    multiply, byte = 1 / (1e12 * units), 1 / (1.5e10 * units)
    return Rates(1.5e-5, byte, byte, (multiply, 6 * multiply, 50 * multiply), keeps_shapes=tunes_kernels)
