"""Reductions, softmax and other operations along axes. The padding is filled with what the reduction ignores."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._families._pointwise import pointwise
from anybatch.torch._exact._padding import Region, column, widened
from anybatch.torch._exact._rules import Call, listed, named, rewrite, rule
from anybatch.torch._exact._symbols import Dim, product
from anybatch.torch._exact._tape import Slot, Tape, Value, each, form


def extreme(dtype: torch.dtype, *, largest: bool) -> Any:
    if dtype == torch.bool:
        return largest
    if dtype.is_floating_point:
        return torch.inf if largest else -torch.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


class Reduction:
    """Which axes go, and the shape that is left."""

    def __init__(self, call: Call, x: Value, dim: Any, keepdim: bool) -> None:
        call.tape.require(x.rank > 0)
        given = [] if dim is None else listed([dim])
        self.axes = sorted(map(x.axis, given)) or list(range(x.rank))
        self.lead = form(x, axes=self.axes)
        self.physical = [axis + self.lead for axis in self.axes]
        self.count = product(x.shape[axis] for axis in self.axes)
        kept = [(1 if n != 1 else n) if a in self.axes else n for a, n in enumerate(x.shape)]
        self.shape: list[Dim] = [n for a, n in enumerate(kept) if keepdim or a not in self.axes]
        self._tape = call.tape

    def result(self, slot: Slot) -> Value:
        return self._tape.value(slot, self.shape, self.lead)


@rule(*named("sum nansum prod any all amax amin count_nonzero", torch, Tensor))
def reduce(call: Call, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    tape, name, r = call.tape, call.name, Reduction(call, input, dim, keepdim)
    tape.require(dim not in ((), []) and (name != "prod" or len(r.axes) == 1))
    largest = name.endswith("min")
    fill = (
        extreme(input.dtype, largest=largest)
        if name.endswith(("max", "min"))
        else int(name in ("prod", "all"))
    )
    options = {"keepdim": True} if keepdim else {}
    options |= {} if dtype is None else {"dtype": dtype}
    function = getattr(torch, f"a{name}" if name in ("max", "min") else name)
    axes = r.physical[0] if name == "prod" else r.physical
    return r.result(tape.emit(function, tape.filled(input, r.lead, fill, r.axes), axes, **options))


@rule(torch.mean, Tensor.mean)
def mean(call: Call, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    r = Reduction(call, input, dim, keepdim)
    return r.result(averaged(call, input, r.lead, r.axes, keepdim, dtype))


def averaged(call: Call, x: Value, lead: int, axes: Sequence[int], keepdim: bool, dtype: Any = None) -> Slot:
    tape, physical = call.tape, [axis + lead for axis in axes]
    if not x.ragged(axes):
        return tape.emit(torch.mean, tape.tensor(x, lead), physical, keepdim, dtype=dtype)
    count = each(product(x.shape[axis] for axis in axes))
    wide = torch.promote_types(call.example.dtype, torch.float32)
    return call.typed(tape.emit(_mean, tape.filled(x, lead, 0, axes), physical, keepdim, count, wide))


def _mean(x: Tensor, axes: list[int], keepdim: bool, count: Tensor, dtype: torch.dtype) -> Tensor:
    total = x.sum(axes, keepdim, dtype=dtype)
    average: Tensor = total / column(count, total)
    return average


@rule(*named("max min argmax argmin", torch, Tensor))
def extremum(call: Call, input: Value, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    tape = call.tape
    if isinstance(dim, Value) or other is not None:
        return pointwise(call, input, other or dim)
    if dim is None and not call.name.startswith("arg"):
        return reduce(call, input)
    r = Reduction(call, input, dim, keepdim)
    tape.require(len(r.axes) == 1)
    source = tape.filled(input, r.lead, extreme(input.dtype, largest=call.name.endswith("min")), r.axes)
    slot = tape.emit(call.function, source, r.physical[0], keepdim)
    return r.result(slot) if call.name.startswith("arg") else [*map(r.result, tape.unpack(slot, 2))]


@rule(*named("var std var_mean std_mean", torch, Tensor))
def variance(
    call: Call,
    input: Value,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    tape = call.tape
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    correction = tape.weight(correction) if correction is not None else int(unbiased is None or unbiased)
    r = Reduction(call, input, dim, keepdim)
    tape.require(input.dtype.is_floating_point)
    source = tape.tensor(input, r.lead)
    where = tape.region(input, source, r.lead, input.ragged(r.axes)) if input.ragged(r.axes) else None
    arguments = r.physical, each(r.count), correction, keepdim, call.name.startswith("std")
    slots = tape.unpack(tape.emit(_variance, source, where, *arguments), 2)
    example = call.example if isinstance(call.example, Tensor) else call.example[0]
    results = [tape.zeroed(r.result(tape.emit(Tensor.to, slot, example.dtype)), example) for slot in slots]
    return results if call.name.endswith("mean") else results[0]


def centred(x: Tensor, where: Region | None, axes: list[int], count: Any) -> tuple[Tensor, Tensor]:
    """`x` less its mean, with zeros in the padding; and the mean. Both are at least float32."""
    x = widened(x) if where is None else torch.where(where.real, widened(x), 0)
    average = x.sum(axes, keepdim=True) / column(count, x)
    return x - average if where is None else torch.where(where.real, x - average, 0), average


def _variance(
    x: Tensor, where: Region | None, axes: list[int], count: Any, correction: float, keepdim: bool, root: bool
) -> list[Tensor]:
    deviations, average = centred(x, where, axes, count)
    freedom = column(count, x) - correction
    freedom = (
        freedom.clamp(min=0).to(average.dtype)
        if isinstance(freedom, Tensor)
        else average.new_tensor(max(freedom, 0))
    )
    if root:
        # Unlike the root of a sum, the norm has a gradient where it is zero.
        spread = torch.linalg.vector_norm(deviations, dim=axes, keepdim=True) / freedom.sqrt()
    else:
        spread = deviations.square().sum(axes, keepdim=True) / freedom
    return [spread, average] if keepdim else [spread.squeeze(axes), average.squeeze(axes)]


@rule(torch.linalg.vector_norm, torch.linalg.norm)
def norm(
    call: Call, x: Value, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    tape, r = call.tape, Reduction(call, x, dim, keepdim)
    # Over two axes, any other order means a matrix norm.
    tape.require(call.function is torch.linalg.vector_norm or len(r.axes) == 1 or ord in (None, "fro"))
    order = 2 if ord in (None, "fro") else tape.weight(ord)
    tape.require(isinstance(order, (int, float)) and order >= 0)
    source = tape.filled(x, r.lead, 0, r.axes)
    return r.result(tape.emit(torch.linalg.vector_norm, source, order, r.physical, keepdim, dtype=dtype))


@rewrite(torch.cosine_similarity)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (F.normalize(x, dim=dim, eps=eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


def logits(tape: Tape, x: Value, lead: int, axes: Iterable[int]) -> Slot:
    """The physical tensor with -inf in the padding of some axes, and no line along them that is all -inf."""
    axes = x.ragged(axes)
    if not axes or axes == x.ragged():
        return tape.filled(x, lead, -torch.inf if axes else 0)
    slot = tape.tensor(x, lead)
    return tape.emit(_logits, slot, tape.region(x, slot, lead, x.ragged()), tape.region(x, slot, lead, axes))


def _logits(x: Tensor, everywhere: Region, along: Region) -> Tensor:
    return torch.where(everywhere.real, x, torch.where(along.real, 0, -torch.inf).to(x.dtype))


@rule(*named("softmax log_softmax", torch, Tensor, torch.special))
def softmax(call: Call, input: Value, dim: int, dtype: Any = None) -> Value:
    tape, axis = call.tape, input.axis(dim)
    tape.require(input.dtype.is_floating_point)
    lead = form(input, axes=[axis])
    slot = tape.emit(call.function, logits(tape, input, lead, [axis]), axis + lead, dtype=dtype)
    result = tape.value(slot, input.shape, lead)
    return tape.zeroed(result, call.example) if "log" in call.name and input.ragged([axis]) else result


@rule(*named("logsumexp", torch, Tensor, torch.special))
def logsumexp(call: Call, input: Value, dim: Any, keepdim: bool = False) -> Value:
    tape, r = call.tape, Reduction(call, input, dim, keepdim)
    tape.require(input.dtype.is_floating_point)
    return r.result(tape.emit(torch.logsumexp, logits(tape, input, r.lead, r.axes), r.physical, keepdim))


@rule(*named("cumsum cumprod logcumsumexp cummax cummin", torch, Tensor))
def scan(call: Call, input: Value, dim: int, **options: Any) -> Any:
    tape, axis = call.tape, input.axis(dim)
    lead = form(input, axes=[axis])
    source = tape.filled(input, lead, int(call.name == "cumprod"))
    return _alike(call, tape.emit(call.function, source, axis + lead, **options), input, axis, lead)


@rule(*named("sort argsort", torch, Tensor), *named("fft ifft", torch.fft))
def reorder(call: Call, input: Value, *args: Any, dim: int = -1, **options: Any) -> Any:
    call.tape.require(len(args) <= ("sort" in call.name))
    return _on_fixed_axis(call, input, args[0] if args else dim, options)


@rule(torch.topk, Tensor.topk)
def topk(call: Call, input: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _on_fixed_axis(call, input, dim, {"k": k, "largest": largest, "sorted": sorted})


@rule(torch.fft.rfft, torch.fft.irfft)
def real_fft(call: Call, input: Value, n: Any = None, dim: int = -1, norm: Any = None) -> Any:
    return _on_fixed_axis(call, input, dim, {"n": n, "norm": norm})


def _on_fixed_axis(call: Call, x: Value, dim: int, options: dict[str, Any]) -> Any:
    tape, axis = call.tape, x.axis(dim)
    tape.require(not x.ragged([axis]))
    lead, options = form(x, axes=[axis]), {name: tape.weight(option) for name, option in options.items()}
    return _alike(
        call, tape.emit(call.function, tape.tensor(x, lead), dim=axis + lead, **options), x, axis, lead
    )


def _alike(call: Call, slot: Slot, x: Value, axis: int, lead: int) -> Any:
    """One or two results with the shape of `x`, but for the length of one fixed axis."""
    single, shape = isinstance(call.example, Tensor), list(x.shape)
    if not x.ragged([axis]):
        shape[axis] = (call.example if single else call.example[0]).shape[axis]
    return [call.tape.value(part, shape, lead) for part in ([slot] if single else call.tape.unpack(slot, 2))]
