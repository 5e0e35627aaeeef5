"""PyTorch's random generator, as the source of a planned loader's order."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_SEEDS_OF_PEOPLE = 2**48
"""A process that is never seeded gets 64 random bits, which fall below this once in 65,536 runs."""
_FIRST_DRAWS = 3
"""The stock loader draws its workers' seed before it asks a sampler for anything."""


@dataclass(frozen=True)
class TorchGenerator:
    """The loader's `generator`, or else the global one."""

    generator: torch.Generator | None

    def draw(self) -> int:
        device = "cpu" if self.generator is None else self.generator.device
        return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=self.generator))

    def seed(self) -> int:
        return torch.initial_seed() if self.generator is None else self.generator.initial_seed()

    def was_seeded(self) -> bool:
        return self.generator is not None or self.seed() < _SEEDS_OF_PEOPLE or _was_seeded()

    def is_among_first(self, draw: int) -> bool:
        device = "cpu" if self.generator is None else self.generator.device
        fresh = TorchGenerator(torch.Generator(device).manual_seed(self.seed()))
        return any(fresh.draw() == draw for _ in range(_FIRST_DRAWS))


def _was_seeded() -> bool:
    """Whether `torch.manual_seed` has been called. It seeds CUDA too, or notes that it is to do so."""
    if torch.cuda.is_initialized():
        return torch.cuda.initial_seed() == torch.initial_seed()
    # Private in torch 2.14: test_a_large_seed_is_followed_in_named_epochs.
    tracker = getattr(torch.cuda, "_lazy_seed_tracker", None)
    return getattr(tracker, "manual_seed_all_cb", None) is not None
