"""How a batch, or an error, gets from a worker process to the training loop.

The collator asks an allocator for memory. In a worker, that memory is shared with the main process, so the batch is
written once and never copied:

    _torch, _paddle   the allocators for each framework's loader; they import their frameworks, on first use
    _batch_buffer     places the arrays of one batch in one shared segment
    _segments         maps segments, and reuses one when no array views it any more
    _torch_pickling   pickles a PyTorch batch as references into its segment
    _errors           carries an error across as a value
    _walker           replaces the arrays in a batch, and leaves the rest as it is
"""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports

if TYPE_CHECKING:
    from anybatch._transport._batch_buffer import BatchBuffer, PackedArray, unpack_array
    from anybatch._transport._errors import CapturedError, add_note
    from anybatch._transport._paddle import (
        DUMMY_ARRAY,
        PLAIN_TYPES,
        QueueAllocator,
        as_queue_array,
        capture_error,
        freeze_gc_in_forks,
        in_paddle_worker,
    )
    from anybatch._transport._torch import torch_allocator
    from anybatch._transport._torch_pickling import PickledBatch
    from anybatch._transport._walker import SharingWalker, map_nested

__all__ = [
    "DUMMY_ARRAY",
    "PLAIN_TYPES",
    "BatchBuffer",
    "CapturedError",
    "PackedArray",
    "PickledBatch",
    "QueueAllocator",
    "SharingWalker",
    "add_note",
    "as_queue_array",
    "capture_error",
    "freeze_gc_in_forks",
    "in_paddle_worker",
    "map_nested",
    "torch_allocator",
    "unpack_array",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_batch_buffer": "BatchBuffer PackedArray unpack_array",
            "_errors": "CapturedError add_note",
            "_paddle": "DUMMY_ARRAY PLAIN_TYPES QueueAllocator as_queue_array capture_error "
            "freeze_gc_in_forks in_paddle_worker",
            "_torch": "torch_allocator",
            "_torch_pickling": "PickledBatch",
            "_walker": "SharingWalker map_nested",
        },
    )
