"""PyTorch's functions on single elements: arithmetic, activations, conversions and dropout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._exact import Call, Elements, Expr, Value, map_arguments, rules
from anybatch.torch._exact._kernels import fill_each, masked_fill_each
from anybatch.torch._exact._operations._table import as_lengths, functions_named, rewrite, rule


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names(
    "add sub subtract mul multiply rsub eq ne lt le gt ge greater less greater_equal less_equal not_equal"
)
_BITWISE = _names("and or xor lshift rshift bitwise_left_shift bitwise_right_shift")
_OF_SEVERAL = _names(
    """clamp clip clamp_min clamp_max maximum minimum fmax fmin lerp addcmul copysign heaviside isclose logaddexp
    logaddexp2 logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor where copy complex polar"""
)
_OF_ONE = _names(
    """abs absolute neg negative positive sign sgn signbit square floor ceil round trunc fix frac sin cos atan arctan
    tanh asinh arcsinh erf erfc sinc sigmoid expit ndtr deg2rad rad2deg nan_to_num isnan isinf isfinite isposinf
    isneginf logical_not bitwise_not invert relu relu6 leaky_relu elu selu celu gelu silu mish hardtanh hardswish
    hardsigmoid hardshrink softshrink softplus logsigmoid threshold zero conj_physical
    normal uniform exponential random cauchy log_normal geometric"""
)
_TAKE_SIZES = _ARITHMETIC | rules.DIVISIONS | _names("pow where clamp_min clamp_max")
_TAKE_TENSORS = _TAKE_SIZES | _BITWISE | _OF_SEVERAL | _names("atan2 arctan2 hypot xlogy addcdiv max min")
# A 0-d tensor may stand for these numbers, but a tensor with a batch axis may not.
_NUMBERS_ONLY = _names("alpha value rtol atol")


def _functions(names: frozenset[str]) -> list[Any]:
    variants = " ".join(f"{n} {n}_ __{n}__ __i{n}__ __r{n}__" for n in names)
    found = functions_named(variants, torch, Tensor, F, torch.special)
    return [f for f in found if callable(f) and f not in (torch.normal, Tensor.__rmod__)]


def _stem(name: str) -> str:
    stem = name.strip("_").removeprefix("special_")
    return stem[1:] if name[:3] in ("__i", "__r") and stem[1:] in _TAKE_SIZES | _BITWISE else stem


def _leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    map_arguments(leaves.append, arguments)
    return leaves


def _has_tensor(arguments: Any) -> bool:
    return any(isinstance(leaf, Value) for leaf in _leaves(arguments))


def _varies(leaf: Any) -> bool:
    return isinstance(leaf, Expr) or (isinstance(leaf, Value) and not leaf.shared)


@rule(*_functions(_ARITHMETIC.union(_BITWISE, _OF_SEVERAL, _OF_ONE, rules.SAFE_AT)))
def pointwise(call: Call, /, *args: Any, **kwargs: Any) -> Value:
    tape, stem = call.tape, _stem(call.name)
    if not args and "input" in kwargs and stem != "where":
        args = (kwargs.pop("input"),)
    if args and isinstance(args[0], Expr) and not args[0].real and not _has_tensor((args, kwargs)):
        integers = Elements(torch.int64, "int", call.result.elements.device)
        args = (rules.from_numbers(call, args[:1], (), integers), *args[1:])
    leaves = _leaves((args, kwargs))
    tape.require(_has_tensor(leaves))
    tape.require(len(call.results) == 1 and (stem != "where" or len(leaves) > 1))
    tape.require(stem in _TAKE_SIZES or not any(isinstance(leaf, Expr) for leaf in leaves))
    tape.require(not any(_varies(kwargs.get(name)) for name in _NUMBERS_ONLY))
    if stem not in _TAKE_TENSORS and call.name != "bernoulli_":
        tape.require(not any(map(_varies, leaves[1:])))
    reflected = call.name.startswith("__r")
    usual = rules.Elementwise.named(stem)
    is_polynomial = stem == "pow" and not reflected and any(leaf in (1, 2, 3) for leaf in leaves[1:])
    working_type, size_type = _types(leaves)
    traits = replace(
        usual,
        working_type=working_type,
        size_type=size_type,
        safe=None if is_polynomial else usual.safe,
        first_is_safe=usual.first_is_safe and not reflected and bool(args) and isinstance(args[0], Value),
        copies=stem not in ("positive", "conj_physical"),
        keeps_zeros=usual.keeps_zeros or (stem in ("add", "sub") and _are_tensors(args[:2])),
    )
    return rules.pointwise(call, args, kwargs, traits)


def _are_tensors(operands: Sequence[Any]) -> bool:
    return [isinstance(operand, Value) for operand in operands] == [True, True]


def _with_nonzero_divisor(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A rehearsal for a division. Dummy integers are zeros, which would raise."""

    def nonzero(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not (leaf.is_floating_point() or leaf.is_complex()):
            return torch.ones_like(leaf)
        return leaf

    def dry_run(*args: Any, **kwargs: Any) -> Tensor:
        # The dividend stays the very tensor, since the function may overwrite it.
        kept = 0 if function.__name__.startswith("__r") else 1
        others, kwargs = map_arguments(nonzero, (args[kept:], kwargs))
        return function(*args[:kept], *others, **kwargs)

    return dry_run


for _function in _functions(rules.DIVISIONS):
    rule(_function, dry_run=_with_nonzero_divisor(_function))(pointwise)


def _types(leaves: Sequence[Any]) -> tuple[torch.dtype, torch.dtype]:
    """The type in which PyTorch would combine these operands, and one that holds a size without rounding it."""
    values = [leaf for leaf in leaves if isinstance(leaf, Value)]
    has_axes = any(value.rank for value in values)
    operands: list[Any] = []
    for value in sorted(values, key=lambda value: not value.rank):
        operands.append(torch.empty([1] * min(value.rank, 1), dtype=value.dtype, device="meta"))
    for leaf in leaves:
        if isinstance(leaf, Expr):
            operands.append(1.0 if leaf.real else 1)
    working = operands[0].dtype
    for operand in operands[1:]:
        working = torch.result_type(torch.empty([1] * has_axes, dtype=working, device="meta"), operand)
    if working.is_floating_point or working.is_complex:
        return working, torch.promote_types(working, torch.float32)
    return working, torch.int64


@rule(torch.masked_fill, Tensor.masked_fill, Tensor.masked_fill_)
def masked_fill(call: Call, input: Value, mask: Value, value: Any) -> Value:
    if _varies(value):
        call = replace(call, function=masked_fill_each)
    return rules.pointwise(call, (input, mask, value), {}, rules.Elementwise(input.dtype, input.dtype))


@rule(torch.fill, torch.fill_, Tensor.fill_)
def fill(call: Call, input: Value, value: Any) -> Value:
    if _varies(value):
        call = replace(call, function=fill_each)
    return rules.pointwise(call, (input, value), {}, rules.Elementwise(input.dtype, input.dtype))


@rewrite(*functions_named("clamp clip", torch, Tensor))
def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    if not _needs_two_steps(min, max):
        return NotImplemented
    input = input if min is None else input.clamp_min(min)
    return input if max is None else input.clamp_max(max)


@rewrite(*functions_named("clamp_ clip_", torch, Tensor))
def clamp_in_place(input: Any, min: Any = None, max: Any = None) -> Any:
    if not _needs_two_steps(min, max):
        return NotImplemented
    input = input if min is None else input.clamp_min_(min)
    return input if max is None else input.clamp_max_(max)


def _needs_two_steps(low: Any, high: Any) -> bool:
    """`clamp` takes two tensors or two numbers, and a size becomes a tensor."""
    bounds = [bound for bound in (low, high) if bound is not None]
    if any(isinstance(bound, torch.SymInt | torch.SymFloat) for bound in bounds):
        return True
    tensors = [bound for bound in bounds if isinstance(bound, Tensor)]
    return len(bounds) == 2 and len(tensors) == 1 and tensors[0].ndim == 0


@rule(torch.isin)
def isin(
    call: Call, elements: Value, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Value:
    call.tape.require(isinstance(elements, Value))
    # The elements of a batch are not unique, even if each sample's are.
    return rules.classify(call, elements, test_elements, invert=invert)


@rule(torch.bucketize)
def bucketize(call: Call, input: Value, boundaries: Value, **options: Any) -> Value:
    call.tape.require(isinstance(input, Value))
    return rules.classify(replace(call, function=_bucketize), input, boundaries, **options)


def _bucketize(input: Tensor, boundaries: Tensor, **options: Any) -> Tensor:
    # PyTorch warns about any other layout.
    return torch.bucketize(input.contiguous(), boundaries, **options)


@rewrite(Tensor.type_as)
def type_as(x: Tensor, other: Tensor) -> Tensor:
    return x.to(other.device, other.dtype)


@rewrite(Tensor.to, tensors=2)
def to_like(x: Tensor, tensor: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return NotImplemented
    return x.to(tensor.device, tensor.dtype, *args, **kwargs)


@rule(
    *functions_named(
        "to type float double half bfloat16 cfloat cdouble long int short char byte bool cpu cuda", Tensor
    )
)
def convert(call: Call, x: Value, /, *args: Any, **kwargs: Any) -> Value:
    call.tape.require(len(call.results) == 1)
    layout = kwargs.get("memory_format")
    copies = layout is None or call.result.elements != x.elements or bool(kwargs.get("copy"))
    return rules.convert(call, x, copies=copies, layout=layout)


@rule(torch.clone, Tensor.clone)
def clone(call: Call, input: Value, *, memory_format: torch.memory_format | None = None) -> Value:
    return rules.convert(call, input, copies=True, layout=memory_format)


@rule(Tensor.contiguous)
def contiguous(call: Call, x: Value, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    return rules.convert(call, x, copies=False, layout=memory_format)


@rule(
    *functions_named("dropout alpha_dropout", F),
    *functions_named("dropout dropout_ alpha_dropout alpha_dropout_", torch),
)
def dropout(call: Call, input: Value, *args: Any, **kwargs: Any) -> Value:
    call.tape.require(not any(map(_varies, _leaves((args, kwargs)))))
    return rules.pointwise(call, (input, *args), kwargs, rules.Elementwise(input.dtype, input.dtype))


@rule(
    *functions_named("feature_dropout feature_dropout_ feature_alpha_dropout feature_alpha_dropout_", torch)
)
def drop_channels(call: Call, input: Value, p: float, train: bool) -> Value:
    return rules.drop_channels(call, input, p, train)


@rule(torch.prelu, Tensor.prelu)
def prelu(call: Call, input: Value, weight: Value) -> Value:
    return rules.prelu(call, input, weight)


@rule(torch.triu, torch.tril, Tensor.triu, Tensor.tril, Tensor.triu_, Tensor.tril_)
def triangle(call: Call, input: Value, diagonal: int = 0) -> Value:
    (offset,) = as_lengths([diagonal])
    return rules.triangle(call, input, offset, upper=call.name.startswith("triu"))
