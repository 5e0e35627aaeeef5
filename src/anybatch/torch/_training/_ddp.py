"""Letting the ranks of DistributedDataParallel work without communicating, and synchronising them afterwards.

A rank that retries a micro-batch, or has fewer of them, must not enter a collective that the others
skip. So all of DDP's communication is made to happen in two empty passes through its own `forward`,
one before the work and one after. Communication hooks and bucket views work as they always do.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from anybatch.torch._training._modules import all_modules


class _DependOnParameters(torch.autograd.Function):
    """A zero that depends on every parameter. Its backward adds nothing, but runs their hooks."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, ...]:
        return (None,) * int(ctx.count)


class _EmptyModule(nn.Module):
    """Takes the place of the real module inside DDP for one pass, and computes nothing."""

    def __init__(self, real: nn.Module) -> None:
        super().__init__()
        self.trained = [parameter for parameter in real.parameters() if parameter.requires_grad]
        self.named_buffers = real.named_buffers  # type: ignore[method-assign]

    def forward(self, _: None) -> torch.Tensor:
        zero: torch.Tensor = _DependOnParameters.apply(*self.trained)
        return zero


def _empty_pass(wrapper: DistributedDataParallel) -> torch.Tensor:
    real = wrapper.module
    wrapper.module = _EmptyModule(real)
    try:
        with torch.enable_grad():
            # With `device_ids`, PyTorch 2.14 raises IndexError on a call without arguments:
            # device_ids_are_honoured in tests/memory/ranks.py.
            zero: torch.Tensor = wrapper.forward(None)
            return zero
    finally:
        wrapper.module = real


class DdpRanks:
    """The DDP wrappers of a model. Without any, or when `alone`, there is one rank and nothing is sent."""

    def __init__(self, model: nn.Module, caller: str, *, alone: bool = False) -> None:
        modules = list(all_modules(model))
        self.wrappers: list[DistributedDataParallel] = []
        for _, module in modules:
            if isinstance(module, DistributedDataParallel) and not alone and module not in self.wrappers:
                self.wrappers.append(module)
        self.group = None
        self.size = 1
        self.rank = 0
        if self.wrappers:
            self.group = self.wrappers[0].process_group
            self.size = distributed.get_world_size(self.group)
            self.rank = distributed.get_rank(self.group)
        self._refuse_other_communication(modules, caller)

    def _refuse_other_communication(self, modules: list[tuple[str, nn.Module]], caller: str) -> None:
        if any(wrapper.static_graph for wrapper in self.wrappers):
            raise ValueError(
                f"{caller} cannot work with static_graph=True, under which DDP communicates in the "
                "first backward pass whatever it is told. Leave that option out."
            )
        for name, module in modules:
            where = repr(name) if name else "the model"
            if type(module).__module__.startswith("torch.distributed.fsdp") or hasattr(module, "unshard"):
                raise ValueError(
                    f"{caller} cannot work with FSDP: {where} communicates in every forward pass, so a rank "
                    "that retries a batch would leave the others waiting. Use DistributedDataParallel."
                )
            if isinstance(module, nn.SyncBatchNorm) and module.training and self.size > 1:
                raise ValueError(
                    f"{caller} cannot train SyncBatchNorm: {where} communicates in every forward pass, so a "
                    "rank that retries a batch would leave the others waiting. Call .eval() on those "
                    "layers, or use BatchNorm or GroupNorm."
                )

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within this, the model communicates with nobody. Every rank must enter it."""
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.no_sync())
                _empty_pass(wrapper)  # Broadcasts the buffers and rebuilds the buckets, if either is due.
            yield

    def sum(self, numbers: Sequence[float], failure: Exception | None) -> list[float]:
        """Sum numbers over the ranks. If any rank failed, all of them raise instead."""
        if self.wrappers:
            device = next(self.wrappers[0].parameters()).device
            sums = torch.tensor([failure is not None, *numbers], dtype=torch.float64, device=device)
            distributed.all_reduce(sums, group=self.group)
            failed_ranks, *numbers = sums.tolist()
            if failed_ranks:
                failure = self._share_failure(failure, device)
        if failure is not None:
            raise failure
        return list(numbers)

    def gather(self, numbers: Sequence[float], failure: Exception | None) -> list[list[float]]:
        """The numbers of every rank. If any rank failed, all of them raise instead."""
        width = len(numbers)
        table = [0.0] * (self.size * width)
        table[self.rank * width : (self.rank + 1) * width] = numbers
        table = self.sum(table, failure)
        return [table[start : start + width] for start in range(0, len(table), width)]

    def _share_failure(self, failure: Exception | None, device: torch.device) -> Exception:
        """This rank's own error, or else one that quotes the first rank that has one."""
        reasons: list[str | None] = [None] * self.size
        own_reason = None if failure is None else f"{type(failure).__name__}: {failure}"
        with torch.cuda.device(device if device.type == "cuda" else -1):
            distributed.all_gather_object(reasons, own_reason, group=self.group)
        if failure is not None:
            return failure
        rank = min(rank for rank, reason in enumerate(reasons) if reason)
        return RuntimeError(f"All ranks stop, since rank {rank} failed. {reasons[rank]}")

    def fill_missing_gradients(self) -> list[torch.Tensor]:
        """Give zeros to the shared parameters that have no gradient here, and return those parameters."""
        filled: list[torch.Tensor] = []
        for wrapper in self.wrappers:
            for module in wrapper.modules():
                sparse = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
                for parameter in module.parameters(recurse=False):
                    if parameter.requires_grad and parameter.grad is None:
                        zeros = torch.zeros_like(parameter)
                        parameter.grad = zeros.to_sparse(1) if sparse else zeros
                        filled.append(parameter)
        return filled

    def average_gradients(self) -> None:
        for wrapper in self.wrappers:
            _empty_pass(wrapper).backward()

    def bucket_bytes(self) -> int:
        """The memory of DDP's buckets, which hold a second copy of every gradient."""
        total = 0
        for wrapper in self.wrappers:
            total += sum(parameter.nbytes for parameter in wrapper.parameters() if parameter.requires_grad)
        return total
