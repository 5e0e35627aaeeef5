"""The gradient of one optimiser step while it is being summed, and going back to an earlier sum.

The result must be the gradient of `sum of losses / sum of counts`. The total count is not known until the last
rank is done, and the gradient of a summed loss would overflow half precision. So `.grad` holds the sum over a
`divisor`, the power of two at or above the count so far. Rescaling by a power of two loses no bit:

    micro-batch   count   divisor   .grad
    1             3       4         g1 / 4
    2             6       16        g1 / 16 + g2 / 16
    finish        9                 (g1 + g2) / 9

A gradient that a tensor had before the step must not be rescaled, so it is set aside, and added at the end.
"""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch


@dataclass
class LossTotals:
    """What has been added so far. The gradients hold the sum over `divisor`."""

    count: float = 0.0
    divisor: float = 1.0
    losses: tuple[torch.Tensor, ...] = ()


@dataclass
class SavedSum:
    """A sum to go back to. By default, that of no micro-batch."""

    totals: LossTotals = field(default_factory=LossTotals)
    gradients: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _EarlierGradient:
    """What a tensor's `.grad` was when the step first reached it. At most one of the two is set."""

    tensor: weakref.ref[torch.Tensor]
    set_aside: torch.Tensor | None = None
    zeros: torch.Tensor | None = None


class GradientSum:
    """Owns `.grad` of every tensor that a step reaches. What it held before is set aside.

    A tensor must be tracked before a backward pass adds to it, or its gradient would miss the rescaling.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.totals = LossTotals()
        self._earlier: dict[int, _EarlierGradient] = {}
        for parameter in parameters:
            self.track(parameter)

    def track(self, tensor: torch.Tensor) -> None:
        known = self._earlier.get(id(tensor))
        if known is not None and known.tensor() is tensor:
            return
        # Held weakly, since checkpointing makes leaves of activations, which must be freed as usual.
        earlier = _EarlierGradient(weakref.ref(tensor))
        gradient = tensor.grad
        if gradient is not None:
            if gradient.layout is torch.strided and not gradient.any():
                # Zeros are summed into where they lie, or `set_to_none=False` would double their memory.
                earlier = replace(earlier, zeros=gradient)
            else:
                earlier = replace(earlier, set_aside=gradient)
                tensor.grad = None
        self._earlier[id(tensor)] = earlier

    def had_gradient(self, parameter: torch.Tensor) -> bool:
        """Whether it came to the step with a gradient other than zeros."""
        return self._earlier[id(parameter)].set_aside is not None

    def add_loss(self, loss: torch.Tensor, count: float) -> torch.Tensor:
        """Add a summed loss and its count to the totals, and return the tensor to differentiate."""
        totals = self.totals
        totals.count += count
        totals.losses += (loss.detach(),)
        divisor = totals.divisor
        while divisor < totals.count:
            divisor *= 2
        self._scale(totals.divisor / divisor)
        totals.divisor = divisor
        return loss / divisor

    def unshare_memory(self) -> None:
        """Copy the gradients that share memory with another, which would be scaled and added to twice.

        PyTorch 2.14 gives `a` and `b` in `a.view(2, 2) + b.view(2, 2)` two views of one gradient:
        test_leaves_that_autograd_gives_one_gradient_are_kept_apart.
        """
        spans = []
        for tensor, _ in self._tracked():
            gradient = tensor.grad
            if type(gradient) is torch.Tensor and gradient.layout is torch.strided and gradient.data_ptr():
                spans.append((gradient.data_ptr(), gradient.nbytes, tensor))
        spans.sort(key=lambda span: span[0])
        taken_until = 0
        for start, size, tensor in spans:
            if start >= taken_until:
                taken_until = start + size
            elif tensor.grad is not None:
                tensor.grad = tensor.grad.clone()

    def save(self) -> SavedSum:
        """A copy on the host, where it takes none of the memory that ran out."""
        saved = SavedSum(replace(self.totals))
        for tensor, _ in self._tracked():
            if tensor.grad is not None:
                saved.gradients[tensor] = tensor.grad.to("cpu", copy=True)
        return saved

    def load(self, saved: SavedSum) -> None:
        self.totals = replace(saved.totals)
        self._clear()
        for tensor, gradient in saved.gradients.items():
            if tensor.grad is None:
                tensor.grad = gradient.to(tensor.device, copy=True)
            else:
                tensor.grad.copy_(gradient)

    def finish(self, factor: float) -> None:
        """Leave `factor` times the sum, on top of what the gradients held before."""
        self._scale(factor * self.totals.divisor)
        for tensor, earlier in self._tracked():
            if earlier.set_aside is None:
                continue
            if tensor.grad is None:
                tensor.grad = earlier.set_aside
            elif earlier.set_aside.is_sparse and not tensor.grad.is_sparse:
                tensor.grad.add_(earlier.set_aside)  # A sparse tensor cannot take a dense one in place.
            else:
                tensor.grad = earlier.set_aside.add_(tensor.grad)

    def abandon(self) -> None:
        """Leave the gradients as they were before the step."""
        self._clear()
        for tensor, earlier in self._tracked():
            if earlier.set_aside is not None:
                tensor.grad = earlier.set_aside

    def _tracked(self) -> Iterator[tuple[torch.Tensor, _EarlierGradient]]:
        for key, earlier in list(self._earlier.items()):
            tensor = earlier.tensor()
            if tensor is None:
                del self._earlier[key]
            else:
                yield tensor, earlier

    def _clear(self) -> None:
        for tensor, earlier in self._tracked():
            if earlier.zeros is not None:
                earlier.zeros.zero_()
            tensor.grad = earlier.zeros

    def _scale(self, factor: float) -> None:
        if factor != 1:
            for tensor, _ in self._tracked():
                if tensor.grad is not None:
                    tensor.grad.mul_(factor)
