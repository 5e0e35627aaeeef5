"""PyTorch's random generator, as the source of a planned loader's order."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_LARGEST_USUAL_SEED = 2**48
"""A process that is never seeded gets 64 random bits, which fall below this once in 65,536 runs."""
_FIRST_DRAWS = 3
"""PyTorch's iterator draws its workers' seed before it asks a sampler for anything."""


@dataclass(frozen=True)
class TorchGenerator:
    """The loader's `generator`, or else the global one, as a `RandomSource`."""

    generator: torch.Generator | None

    def draw(self) -> int:
        number = torch.empty((), dtype=torch.int64, device=self._device)
        return int(number.random_(generator=self.generator))

    def seed(self) -> int:
        if self.generator is None:
            return torch.initial_seed()
        return self.generator.initial_seed()

    def was_seeded(self) -> bool:
        return self.generator is not None or self.seed() < _LARGEST_USUAL_SEED or _manual_seed_was_called()

    def is_among_first(self, draw: int) -> bool:
        fresh = TorchGenerator(torch.Generator(self._device).manual_seed(self.seed()))
        return any(fresh.draw() == draw for _ in range(_FIRST_DRAWS))

    @property
    def _device(self) -> torch.device | str:
        return "cpu" if self.generator is None else self.generator.device


def _manual_seed_was_called() -> bool:
    """Whether `torch.manual_seed` has been called. It seeds CUDA too, or notes that it is to do so."""
    if torch.cuda.is_initialized():
        return torch.cuda.initial_seed() == torch.initial_seed()
    # Private in torch 2.14: test_a_large_seed_is_followed_in_named_epochs.
    tracker = getattr(torch.cuda, "_lazy_seed_tracker", None)
    return getattr(tracker, "manual_seed_all_cb", None) is not None
