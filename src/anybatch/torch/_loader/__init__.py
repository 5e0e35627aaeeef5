"""PyTorch's DataLoader, for samples of any shape. PyTorch's own iterator still runs the workers.

    _data_loader   the public class: options, epochs and state
    _generator     seeds a plan from PyTorch's random generator
    _samplers      gives the plan's batches to PyTorch's iterator, and its epochs to trainers
    _regrouped     stands in for a dataset whose samples are grouped after loading
    _fetch         reads and collates one batch, in a worker or in the main process
    _pinning       pins it

Names load on first use, since a spawned worker needs only the last two modules.
"""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports

if TYPE_CHECKING:
    from anybatch.torch._loader._data_loader import DataLoader
    from anybatch.torch._loader._generator import TorchGenerator

__all__ = [
    "DataLoader",
    "TorchGenerator",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_data_loader": "DataLoader",
            "_generator": "TorchGenerator",
        },
    )
