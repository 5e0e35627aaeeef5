"""How a batch or an error gets from a worker to its caller. A framework is imported once it is asked for."""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports

if TYPE_CHECKING:
    from anybatch._transport._failure import Failure
    from anybatch._transport._paddle import (
        PLAIN_TYPES,
        TOKEN,
        QueueAllocator,
        add_note,
        failure_of,
        for_queue,
        in_paddle_worker,
        map_nested,
        protect_children,
    )
    from anybatch._transport._shipment import Shipment, unpack
    from anybatch._transport._torch import torch_allocator
    from anybatch._transport._torch_pickling import Parcel

__all__ = [
    "PLAIN_TYPES",
    "TOKEN",
    "Failure",
    "Parcel",
    "QueueAllocator",
    "Shipment",
    "add_note",
    "failure_of",
    "for_queue",
    "in_paddle_worker",
    "map_nested",
    "protect_children",
    "torch_allocator",
    "unpack",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_failure": "Failure",
            "_paddle": (
                "PLAIN_TYPES TOKEN QueueAllocator add_note failure_of for_queue in_paddle_worker map_nested "
                "protect_children"
            ),
            "_shipment": "Shipment unpack",
            "_torch": "torch_allocator",
            "_torch_pickling": "Parcel",
        },
    )
