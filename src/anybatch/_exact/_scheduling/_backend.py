"""What the scheduler needs from a framework: moving rows between batches, and what work costs on its device."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from anybatch._core import Array
from anybatch._exact._codegen import CodeTarget
from anybatch._exact._ir import DType, Tensor

BatchSlice = tuple[Sequence[int], Mapping[int, int]]
"""Some rows of a physical tensor, and a length for each of its ragged axes."""


class DeviceRates(NamedTuple):
    """A device in a few numbers. They choose among routes that give the same results, so they may be rough."""

    call: float
    """Seconds to start one kernel."""
    byte: float
    """Seconds to read or write a byte of a sample."""
    weight: float
    """Seconds for a byte of the weights of a product, which every call has to read."""
    multiply: tuple[float, float, float]
    """Seconds for a multiplication and an addition in half, single and double precision."""
    cache: float = math.inf
    """The bytes beyond which a tensor is slow to make."""
    spill: float = 0
    """Seconds for a byte of such a tensor."""
    keeps_shapes: bool = False
    """Whether the framework tunes its kernels for each new shape, so that groups would cost more than they save."""


class KernelCost(NamedTuple):
    """What one kernel costs, beside its matrix products."""

    calls: float
    """How many kernels it starts. A view counts for a part of one."""
    passes: float
    """Its time over that of a simple function of each element."""
    setup: float = 0
    """Seconds to prepare a kernel for a shape that is new, as that of a group nearly always is."""


class ExactBackend(CodeTarget, Protocol):
    """One framework on one device."""

    def mode(self) -> Hashable:
        """The settings that change what an operation does, such as whether gradients are on."""

    def upload(self, table: Array) -> Sequence[Tensor]:
        """Each row of a table on the device, without waiting for it."""

    def split(self, tensor: Tensor, parts: Sequence[BatchSlice]) -> list[Tensor]:
        """Parts of a batch that share no row, with their axes cut or padded with zeros to those lengths."""

    def put(self, batch: Tensor | None, part: Tensor, rows: Sequence[int], whole: BatchSlice) -> Tensor:
        """The batch, with a part written to some rows. For None, a new one of zeros with the extent of `whole`."""

    def checkpoint(self) -> Hashable:
        """Something that names the checkpointed block which the model is in now. None outside of any."""

    def checkpointed(
        self, run: Callable[[list[Tensor]], list[Tensor]], shared: Sequence[bool], inputs: list[Tensor]
    ) -> list[Tensor]:
        """`run(inputs)`, which keeps nothing for the backward pass and runs again in it."""

    def rates(self) -> DeviceRates:
        """What work costs on the device."""

    def kernel_cost(self, function: str | Callable[..., Any]) -> KernelCost:
        """What a kernel, or a function of the framework, does beside multiplying matrices."""

    def itemsize(self, dtype: DType) -> int:
        """The bytes of one element."""
