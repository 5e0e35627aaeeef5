"""When `exact` and the loop disagree, find out whether that is a fault of `exact`.

The tolerance is never loosened. Instead the loop is asked two questions:

- Does it move as far when its inputs and sums are disturbed in the last digits? Then the program sits on a tie or
  a discontinuity, or magnifies rounding, and neither result is the better one.
- For a gradient, what do finite differences say? The loop's own backward pass can be wrong.
"""

import contextlib
import math
import re

import torch
from torch.overrides import TorchFunctionMode

from tests.exact.programs._loop import loss_of, run_loop

TOLERANCE = 1e-8
_TRIALS = 12
_NOISE = 1e-13
_STEP = 1e-6
# Functions whose last digits depend on the order of a sum, or on whether an element is in a vectorised loop.
_ROUNDS = re.compile(
    r"conv|linear|mm$|matmul|einsum|mv$|sum|mean|prod|avg_pool|softm|norm|var|std|interpolate|grid_sample|fft"
    r"|attention|lstm|gru|rnn|loss|entropy|cosine|^(sin|cos|tanh|sigmoid|exp|log|pow|gelu|silu|mish|erf)_?$"
)
# Their result may be zero but for rounding.
_CANCELS = re.compile(r"_norm$|var|std|fft")


def errors(found, expected):
    """For each element, the difference as a share of the tensor's scale."""
    found = found.detach().double()
    expected = expected.detach().double()
    scale = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1)
    same = (found == expected) | (found.isnan() & expected.isnan())
    difference = (found - expected).abs().nan_to_num(math.inf, math.inf)
    return torch.where(same, 0, difference / scale)


def distance(found, expected):
    if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if torch.equal(found, expected) or torch.allclose(found, expected, rtol=0, atol=TOLERANCE / 10):
        return 0.0
    return errors(found, expected).max().item()


def disturbed_loops(model, samples, *, grad):
    """Outcomes of the loop that differ from the plain one by rounding alone. None where it raises."""
    generator = torch.Generator().manual_seed(0)
    outcomes = []
    for _ in range(_TRIALS):
        nearby = []
        for sample in samples:
            nearby.append([_disturbed(tensor, generator) for tensor in sample])
        try:
            with _Rounding(generator):
                outcomes.append(run_loop(model, nearby, grad=grad))
        except Exception:
            outcomes.append(None)
    return outcomes


def judge_gradient(model, samples, name, found, expected, *, stops_gradients):
    """Who is right about a gradient: "exact", "loop", or "both" where the function has a kink."""
    if stops_gradients:
        # Finite differences see through `detach`, and would side with an engine that ignores it.
        with _ContiguousGradients():
            repaired = run_loop(model, samples, grad=True).gradients
        return "exact" if repaired and distance(found, repaired[name]) <= TOLERANCE else "loop"
    tensor = model.get_parameter(name) if isinstance(name, str) else samples[name[0]][name[1]]
    differences = errors(found, expected).flatten()
    winner = "exact"
    for element in differences.argsort(descending=True)[:4].tolist():
        if differences[element] <= TOLERANCE:
            break
        low, high = sorted(_slopes(model, samples, tensor.data.view(-1), element))
        ours = found.flatten()[element].item()
        theirs = expected.flatten()[element].item()
        margin = abs(ours - theirs) / 10
        if not math.isfinite(ours) or not low - margin <= ours <= high + margin:
            return "loop"
        if high - low > margin:
            winner = "both"
    return winner


def _slopes(model, samples, values, element):
    """The loss's slope to the left and to the right of one element."""
    original = values[element].item()
    losses = []
    for step in (-_STEP, 0, _STEP):
        values[element] = original + step
        losses.append(math.nan)
        with contextlib.suppress(Exception):
            losses[-1] = loss_of(run_loop(model, samples, grad=False).outputs).item()
    values[element] = original
    return (losses[1] - losses[0]) / _STEP, (losses[2] - losses[1]) / _STEP


def _disturbed(tensor, generator):
    if not tensor.is_floating_point():
        return tensor
    return tensor * (1 + _NOISE * torch.randn(tensor.shape, generator=generator))


class _Rounding(TorchFunctionMode):
    """Disturbs computed values too, since a tie between two sums of equal terms survives any change of input."""

    def __init__(self, generator):
        super().__init__()
        self._generator = generator

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        tensor = result[0] if isinstance(result, tuple) and result else result
        if _ROUNDS.search(name) and isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float64:
            values = _disturbed(tensor.data, self._generator)
            if _CANCELS.search(name):
                values += _NOISE / 100 * torch.randn(tensor.shape, generator=self._generator)
            tensor.data.copy_(values)
        if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float32 and tensor.requires_grad:
            tensor.register_hook(self._round_otherwise)
        return result

    def _round_otherwise(self, gradient):
        """In float32 the loop rounds each sample's gradient of a weight, where a batch rounds their sum."""
        if gradient is None:
            return None
        steps = torch.randint(-1, 2, gradient.shape, generator=self._generator)
        return torch.nextafter(gradient, gradient + steps * gradient.abs())


class _ContiguousGradients(TorchFunctionMode):
    """In torch 2.14.1, `batch_norm` at batch size 1 misreads an incoming gradient that is transposed."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("batch_norm", "instance_norm") and result.requires_grad:
            result.register_hook(_repacked)
        return result


def _repacked(gradient):
    if gradient is None:
        return None
    return gradient.clone(memory_format=torch.contiguous_format)
