"""Loaders and trainers that we do not own, one module for each library.

They pass a sampler or a collator no context, so these modules read the library's state, and the call stack as a
last resort. Our own loaders pass their context as arguments, and come here only to notice a trainer.

    _torch, _paddle   the framework's own loader, while it calls our collator
    _accelerate       the loader that `Accelerator.prepare` builds around our sampler
    _lightning        Lightning's and Fabric's sharding, and Fabric's count of epochs
    _transformers     the Trainer's evaluation loop
    _xla              the ranks of PyTorch/XLA
    _stack            the search of the call stack

`_torch` and `_paddle` import their frameworks, so they load on first use.
"""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports
from anybatch._loader._foreign._accelerate import (
    AccelerateCall,
    accelerate_processes_per_share,
    cannot_share_stream,
    find_accelerate_call,
)
from anybatch._loader._foreign._lightning import (
    fabric_is_setting_epoch,
    lightning_processes_per_share,
    refuse_second_sharding,
)
from anybatch._loader._foreign._stack import running_methods
from anybatch._loader._foreign._transformers import refuse_gathered_evaluation
from anybatch._loader._foreign._xla import xla_processes, xla_share_error

if TYPE_CHECKING:
    from anybatch._loader._foreign._paddle import find_paddle_caller, guard_stock_loader
    from anybatch._loader._foreign._torch import find_torch_caller, find_torch_fetch

__all__ = [
    "AccelerateCall",
    "accelerate_processes_per_share",
    "cannot_share_stream",
    "fabric_is_setting_epoch",
    "find_accelerate_call",
    "find_paddle_caller",
    "find_torch_caller",
    "find_torch_fetch",
    "guard_stock_loader",
    "lightning_processes_per_share",
    "refuse_gathered_evaluation",
    "refuse_second_sharding",
    "running_methods",
    "xla_processes",
    "xla_share_error",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {"_paddle": "find_paddle_caller guard_stock_loader", "_torch": "find_torch_caller find_torch_fetch"},
    )
