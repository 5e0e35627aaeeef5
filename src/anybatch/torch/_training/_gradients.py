"""The gradient of one optimiser step while it is being summed, and going back to an earlier sum."""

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


class Gradients:
    """Owns `.grad` of the parameters that a step reaches. What they held before is set aside."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.totals = Totals()
        self.earlier: dict[torch.Tensor, torch.Tensor | None] = {}
        self._zeros: dict[torch.Tensor, torch.Tensor] = {}
        self._adopt(parameters)

    def prepare(self, loss: torch.Tensor, count: float) -> torch.Tensor:
        """Count a summed loss in, and return what to differentiate."""
        self._adopt(_parameters_of(loss))
        totals = self.totals
        totals.count += count
        totals.losses += (loss.detach(),)
        divisor = totals.divisor
        while divisor < totals.count:
            divisor *= 2
        self._scale(totals.divisor / divisor)
        totals.divisor = divisor
        return loss / divisor

    def save(self) -> Saved:
        """A copy on the host, where it takes none of the memory that ran out."""
        copies = {p: p.grad.to("cpu", copy=True) for p in self.earlier if p.grad is not None}
        return Saved(replace(self.totals), copies)

    def load(self, saved: Saved) -> None:
        self.totals = replace(saved.totals)
        for parameter in self.earlier:
            parameter.grad = self._zeros[parameter].zero_() if parameter in self._zeros else None
        for parameter, gradient in saved.gradients.items():
            if parameter.grad is None:
                parameter.grad = gradient.to(parameter.device, copy=True)
            else:
                parameter.grad.copy_(gradient)

    def finish(self, factor: float) -> None:
        """Leave `factor` times the sum, on top of what the gradients held before."""
        self._scale(factor * self.totals.divisor)
        for parameter, earlier in self.earlier.items():
            if earlier is not None:
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)

    def abandon(self) -> None:
        for parameter, earlier in self.earlier.items():
            parameter.grad = self._zeros[parameter].zero_() if parameter in self._zeros else earlier

    def _adopt(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self.earlier:
                gradient = parameter.grad
                # Zeros are summed into where they lie, or `set_to_none=False` would double their memory.
                aside = gradient is not None and (gradient.is_sparse or bool(gradient.any()))
                self.earlier[parameter] = gradient if aside else None
                if aside:
                    parameter.grad = None
                elif gradient is not None:
                    self._zeros[parameter] = gradient

    def _scale(self, factor: float) -> None:
        if factor != 1:
            for parameter in self.earlier:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


def _parameters_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """The parameters that a loss depends on, among them those of a criterion outside the model."""
    pending, seen = [loss.grad_fn], {None, loss.grad_fn}
    while pending and (node := pending.pop()) is not None:
        if isinstance(variable := getattr(node, "variable", None), nn.Parameter):
            yield variable
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                pending.append(following)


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
