"""The gradient of one optimiser step while it is being summed, and going back to an earlier sum."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import nn


@dataclass
class Totals:
    """What has been added so far. The gradients hold the sum over `divisor`.

    A summed loss would overflow half precision, and the final count is not known until the last rank
    is done. The divisor is the power of two above the count so far, so rescaling loses no bit.
    """

    count: float = 0.0
    divisor: float = 1.0
    losses: tuple[torch.Tensor, ...] = ()


@dataclass
class Saved:
    totals: Totals = field(default_factory=Totals)
    gradients: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Before:
    """What a tensor's `.grad` was when the step first reached it. At most one of the two is set."""

    tensor: weakref.ref[torch.Tensor]
    aside: torch.Tensor | None = None
    zeros: torch.Tensor | None = None


class Gradients:
    """Owns `.grad` of every tensor that a step reaches. What it held before is set aside.

    A tensor must be adopted before a backward pass adds to it, or its gradient would miss the rescaling.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.totals = Totals()
        self._before: dict[int, _Before] = {}
        for parameter in parameters:
            self.adopt(parameter)

    def adopt(self, tensor: torch.Tensor) -> None:
        known = self._before.get(id(tensor))
        if known is not None and known.tensor() is tensor:
            return
        # Held weakly, since checkpointing makes leaves of activations, which must be freed as usual.
        before = _Before(weakref.ref(tensor))
        gradient = tensor.grad
        if gradient is not None:
            if gradient.layout is torch.strided and not gradient.any():
                # Zeros are summed into where they lie, or `set_to_none=False` would double their memory.
                before = replace(before, zeros=gradient)
            else:
                before = replace(before, aside=gradient)
                tensor.grad = None
        self._before[id(tensor)] = before

    def had_gradient(self, parameter: torch.Tensor) -> bool:
        """Whether it came to the step with a gradient other than zeros."""
        return self._before[id(parameter)].aside is not None

    def prepare(self, loss: torch.Tensor, count: float) -> torch.Tensor:
        """Count a summed loss in, and return what to differentiate."""
        totals = self.totals
        totals.count += count
        totals.losses += (loss.detach(),)
        divisor = totals.divisor
        while divisor < totals.count:
            divisor *= 2
        self._scale(totals.divisor / divisor)
        totals.divisor = divisor
        return loss / divisor

    def separate(self) -> None:
        """Copy the gradients that share memory with another, which would be scaled and added to twice.

        PyTorch 2.14 gives `a` and `b` in `a.view(2, 2) + b.view(2, 2)` two views of one gradient:
        test_leaves_that_autograd_gives_one_gradient_are_kept_apart.
        """
        spans = []
        for tensor, _ in self._adopted():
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

    def save(self) -> Saved:
        """A copy on the host, where it takes none of the memory that ran out."""
        saved = Saved(replace(self.totals))
        for tensor, _ in self._adopted():
            if tensor.grad is not None:
                saved.gradients[tensor] = tensor.grad.to("cpu", copy=True)
        return saved

    def load(self, saved: Saved) -> None:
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
        for tensor, before in self._adopted():
            if before.aside is None:
                continue
            if tensor.grad is None:
                tensor.grad = before.aside
            elif before.aside.is_sparse and not tensor.grad.is_sparse:
                tensor.grad.add_(before.aside)  # A sparse tensor cannot take a dense one in place.
            else:
                tensor.grad = before.aside.add_(tensor.grad)

    def abandon(self) -> None:
        self._clear()
        for tensor, before in self._adopted():
            if before.aside is not None:
                tensor.grad = before.aside

    def _adopted(self) -> Iterator[tuple[torch.Tensor, _Before]]:
        for key, before in list(self._before.items()):
            tensor = before.tensor()
            if tensor is None:
                del self._before[key]
            else:
                yield tensor, before

    def _clear(self) -> None:
        for tensor, before in self._adopted():
            if before.zeros is not None:
                before.zeros.zero_()
            tensor.grad = before.zeros

    def _scale(self, factor: float) -> None:
        if factor != 1:
            for tensor, _ in self._adopted():
                if tensor.grad is not None:
                    tensor.grad.mul_(factor)


class Buffers:
    """A model's buffers as they are now, so that an abandoned pass leaves no trace in running statistics."""

    def __init__(self, model: nn.Module, device: str | None = None) -> None:
        self._saved = [
            (module, name, buffer, buffer.detach().to(device or buffer.device, copy=True))
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    def restore(self) -> None:
        with torch.no_grad():
            for module, name, buffer, values in self._saved:
                if buffer.shape != values.shape:
                    buffer.resize_(values.shape)
                # An expanded buffer cannot be written to, and so cannot have changed.
                if 0 not in buffer.stride():
                    buffer.copy_(values)
                setattr(module, name, buffer)
