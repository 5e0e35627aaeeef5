"""Operations on single elements, with broadcasting: arithmetic, activations, conversions and dropout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact import _padding
from anybatch.torch._exact._nested import flatten, map_nested
from anybatch.torch._exact._rules import Call, named, rewrite, rule
from anybatch.torch._exact._symbols import Expr
from anybatch.torch._exact._tape import Each, Slot, Value, form

_ARITHMETIC = (
    "add sub subtract mul multiply rsub eq ne lt le gt ge greater less greater_equal less_equal not_equal"
)
_DIVISIONS = "div divide true_divide truediv floor_divide floordiv remainder mod fmod"
_FINITE = """abs absolute neg negative positive sign sgn signbit square floor ceil round trunc fix frac sin cos atan
    arctan tanh asinh erf erfc sinc sigmoid expit ndtr clamp clip clamp_min clamp_max maximum minimum fmax fmin lerp
    addcmul copysign heaviside deg2rad rad2deg nan_to_num isnan isinf isfinite isposinf isneginf isclose logaddexp
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not and or xor invert
    lshift rshift relu relu6 leaky_relu elu selu celu gelu silu mish hardtanh hardswish hardsigmoid hardshrink
    softshrink softplus logsigmoid threshold where masked_fill fill zero copy complex polar conj_physical
    normal uniform exponential"""
# A value for the padding at which the function and its derivative are finite.
_SAFE_AT = {
    **dict.fromkeys(["exp", "exp2", "expm1", "sinh", "cosh", "tan", "bernoulli"], 0),
    **dict.fromkeys(
        ["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "pow", "lgamma", "digamma"], 1
    ),
    **dict.fromkeys(["atan2", "arctan2", "hypot", "xlogy", "addcdiv", "angle", *_DIVISIONS.split()], 1),
    **dict.fromkeys(["asin", "acos", "atanh", "arcsin", "arccos", "erfinv", "logit"], 0.5),
    "acosh": 2,
}
_TAKE_SIZES = {*_ARITHMETIC.split(), *_DIVISIONS.split(), "pow", "where", "clamp_min", "clamp_max"}


def _functions(names: str) -> list[Any]:
    spellings = " ".join(f"{n} {n}_ __{n}__ __i{n}__ __r{n}__" for n in names.split())
    return [
        f
        for f in named(spellings, torch, Tensor, F, torch.special)
        if f not in (torch.normal, Tensor.__rmod__)
    ]


def _stem(name: str) -> str:
    stem = name.strip("_").removeprefix("special_")
    return stem[1:] if name[:3] in ("__i", "__r") and stem[1:] in _TAKE_SIZES else stem


@rule(*_functions(" ".join([_ARITHMETIC, _FINITE, *_SAFE_AT])))
def pointwise(call: Call, /, *args: Any, **kwargs: Any) -> Value:
    tape, stem, example = call.tape, _stem(call.name), call.example
    leaves = flatten((args, kwargs))
    values = [leaf for leaf in leaves if isinstance(leaf, Value)]
    sizes = [leaf for leaf in leaves if isinstance(leaf, Expr)]
    tape.require(isinstance(example, Tensor) and bool(values))
    tape.require(not sizes or (stem in _TAKE_SIZES and not isinstance(kwargs.get("alpha"), Expr)))
    if stem in ("masked_fill", "fill"):
        tape.require(not isinstance(leaves[-1], Value) or leaves[-1].shared)
    target = values[0]
    shape = target.shape if call.writes else tape.broadcast([value.shape for value in values])
    tape.require(all(value.rank <= len(shape) for value in values))
    lead = target.lead if call.writes else int(shape[:1] != (1,))
    safe = _SAFE_AT.get(stem)
    if stem == "pow" and any(leaf in (1, 2, 3) for leaf in leaves[1:]) and call.name != "__rpow__":
        safe = None
    dividend = leaves[0] if stem in _DIVISIONS.split() and call.name[:3] != "__r" and args else None
    # A 0-d tensor or a number yields to the type of the other operands. With a batch axis it would not.
    working = _working_type([value.example for value in values], [tape.example(size) for size in sizes])

    def operand(leaf: Any) -> Any:
        if isinstance(leaf, Expr):
            wide = torch.promote_types(working, torch.float32) if working.is_floating_point else torch.int64
            return tape.emit(_padding.numbers, Each(leaf), len(shape) + lead, wide, example.device)
        if not isinstance(leaf, Value):
            return leaf
        value = leaf if call.writes and leaf is target else tape.towards(leaf, shape)
        if value.shared:
            return value.slot
        if safe is None or (leaf is dividend and leaves.count(leaf) == 1) or not value.ragged():
            slot = tape.tensor(value, lead)
        elif call.writes and leaf is target:
            where = tape.region(value, value.slot, lead, value.ragged())
            slot = tape.emit(_padding.fill_in_place, value.slot, where, safe)
        else:
            slot = tape.filled(value, lead, safe)
        yields = shape and not leaf.rank and leaf.dtype not in (working, torch.bool)
        return tape.emit(Tensor.to, slot, example.device, working) if yields else slot

    args, kwargs = map_nested(operand, (args, kwargs))
    slot = tape.emit(call.function, *args, **kwargs)
    if call.writes:
        slot.overwrites, target.slot = target.slot, slot
        return target
    # Shared operands take no part in promotion if they are 0-d, so the type may still differ.
    if sizes or any(not value.rank and not value.shared for value in values):
        slot = call.typed(slot)
    return tape.value(slot, shape, lead, fresh=stem not in ("positive", "conj_physical"))


def _working_type(tensors: list[Tensor], numbers: list[Any]) -> torch.dtype:
    ranked, *others = sorted(tensors, key=lambda tensor: not tensor.ndim)
    dtype = ranked.dtype
    for other in (*others, *numbers):
        dtype = torch.result_type(torch.empty(ranked.shape[:1], dtype=dtype, device="meta"), other)
    return dtype


@rewrite(*named("clamp clip", torch, Tensor))
def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    if not any(isinstance(bound, torch.SymInt | torch.SymFloat) for bound in (min, max)):
        return NotImplemented
    input = input if min is None else input.clamp_min(min)
    return input if max is None else input.clamp_max(max)


@rewrite(Tensor.type_as)
def type_as(x: Tensor, other: Tensor) -> Tensor:
    return x.to(other.device, other.dtype)


@rewrite(Tensor.to)
def to_like(x: Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Any:
    return x.to(other.device, other.dtype, *args, **kwargs) if isinstance(other, Tensor) else NotImplemented


@rule(*named("to type float double half bfloat16 long int short char byte bool cpu cuda contiguous", Tensor))
@rule(torch.clone, Tensor.clone)
def convert(call: Call, x: Value, /, *args: Any, **kwargs: Any) -> Value:
    tape, example = call.tape, call.example
    if example is x.example:
        return x
    lead = form(x)
    options: dict[str, Any] = {"memory_format": torch.contiguous_format} if call.name == "contiguous" else {}
    if "memory_format" in kwargs:
        options = {} if lead else {"memory_format": kwargs["memory_format"]}
    slot = tape.emit(Tensor.to, tape.tensor(x, lead), example.device, example.dtype, copy=True, **options)
    return tape.value(slot, x.shape, lead, fresh=True)


@rule(*named("dropout alpha_dropout", F), *named("dropout dropout_ alpha_dropout alpha_dropout_", torch))
def dropout(call: Call, input: Value, *args: Any, **kwargs: Any) -> Value:
    if call.example is input.example and not call.writes:
        return input
    call.tape.repeatable = False
    return pointwise(call, input, *args, **kwargs)


@rule(*named("feature_dropout feature_dropout_ feature_alpha_dropout feature_alpha_dropout_", torch))
def drop_channels(call: Call, input: Value, p: float, train: bool) -> Value:
    tape, lead = call.tape, form(input)
    if call.example is input.example and not call.writes:
        return input
    tape.require(not (lead and call.writes))
    tape.repeatable = False
    slot = call.on_batch(tape.tensor(input, lead), lead, p, train)
    return input if call.writes else tape.value(slot, input.shape, lead)


@rule(torch.prelu, Tensor.prelu)
def prelu(call: Call, input: Value, weight: Value) -> Value:
    tape = call.tape
    tape.require(input.rank > 1)
    x = tape.fixed(input, [1] if weight.example.numel() > 1 else [])
    return tape.value(call.on_batch(tape.tensor(x, form(x)), form(x), weight), x.shape, form(x), fresh=True)


@rule(torch.triu, torch.tril, Tensor.triu, Tensor.tril, Tensor.triu_, Tensor.tril_)
def triangle(call: Call, input: Value, diagonal: int = 0) -> Value:
    tape = call.tape
    slot: Slot = tape.emit(call.function, tape.tensor(input, 1), tape.weight(diagonal))
    return input if call.writes else tape.value(slot, input.shape, 1)
