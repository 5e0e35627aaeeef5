"""PyTorch's functions on single elements: arithmetic, activations, conversions and dropout."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import ElementType, Expr, OpCall, Value, map_arguments, rules
from anybatch.torch._exact._kernels import fill_each, masked_fill_each
from anybatch.torch._exact._operations._arguments import TensorOrScalar, as_lengths, is_symbolic
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite, rule


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The functions that `pointwise` covers, by their base names. These and their derivatives are finite for finite
# operands. A function that is not, such as `log`, is listed in `rules.SAFE_AT` with a value at which it is.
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
# Those that may have a ragged size as an operand, and those whose later operands may differ between samples.
_TAKE_SIZES = _ARITHMETIC | rules.DIVISIONS | _names("pow where clamp_min clamp_max")
_TAKE_TENSORS = _TAKE_SIZES | _BITWISE | _OF_SEVERAL | _names("atan2 arctan2 hypot xlogy addcdiv max min")
# A 0-d tensor may stand for these numbers, but a tensor with a batch axis may not.
_NUMBERS_ONLY = _names("alpha value rtol atol")


_POLYNOMIAL_EXPONENTS = (1, 2, 3)


def _all_variants(names: frozenset[str]) -> list[Callable[..., Tree]]:
    """Each name's function, method, in-place form and operators: `add`, `add_`, `__add__`, `__iadd__`, `__radd__`."""
    variants = " ".join(f"{name} {name}_ __{name}__ __i{name}__ __r{name}__" for name in names)
    functions = functions_named(variants, torch, Tensor, F, torch.special)
    excluded = (torch.normal, Tensor.__rmod__)
    return [function for function in functions if callable(function) and function not in excluded]


def _base_name(name: str) -> str:
    """The name of a variant's plain function, such as "add" for `__iadd__`."""
    base_name = name.strip("_").removeprefix("special_")
    if name.startswith(("__i", "__r")) and base_name[1:] in _TAKE_SIZES | _BITWISE:
        return base_name[1:]
    return base_name


def _argument_leaves(arguments: Tree) -> list[object]:
    leaves: list[object] = []
    map_arguments(leaves.append, arguments)
    return leaves


def _has_tensor(arguments: Tree) -> bool:
    return any(isinstance(leaf, Value) for leaf in _argument_leaves(arguments))


def _varies(leaf: object) -> bool:
    return isinstance(leaf, Expr) or (isinstance(leaf, Value) and not leaf.shared)


@rule(*_all_variants(_ARITHMETIC.union(_BITWISE, _OF_SEVERAL, _OF_ONE, rules.SAFE_AT)))
def pointwise(call: OpCall, /, *args: Tree, **kwargs: Tree) -> Value:
    tape = call.tape
    base_name = _base_name(call.name)
    if not args and "input" in kwargs and base_name != "where":
        args = (kwargs.pop("input"),)
    if args and isinstance(args[0], Expr) and not args[0].real and not _has_tensor((args, kwargs)):
        # PyTorch takes a plain number where a function such as `torch.div` expects a tensor.
        integers = ElementType(torch.int64, "int", call.result.elements.device)
        args = (rules.from_numbers(call, args[:1], (), integers), *args[1:])

    leaves = _argument_leaves((args, kwargs))
    tape.require(_has_tensor(leaves) and len(call.results) == 1)
    if base_name == "where":
        # With one argument it is `nonzero`.
        tape.require(len(leaves) > 1)
    if base_name not in _TAKE_SIZES:
        tape.require(not any(isinstance(leaf, Expr) for leaf in leaves))
    if base_name not in _TAKE_TENSORS and call.name != "bernoulli_":
        tape.require(not any(map(_varies, leaves[1:])))
    tape.require(not any(_varies(kwargs.get(name)) for name in _NUMBERS_ONLY))

    is_reflected = call.name.startswith("__r")
    usual = rules.Elementwise.named(base_name)
    safe = usual.safe
    if base_name == "pow" and not is_reflected and any(leaf in _POLYNOMIAL_EXPONENTS for leaf in leaves[1:]):
        safe = None
    starts_with_tensor = bool(args) and isinstance(args[0], Value)
    working_type, size_type = _operand_types(leaves)
    traits = replace(
        usual,
        working_type=working_type,
        size_type=size_type,
        safe=safe,
        first_is_safe=usual.first_is_safe and starts_with_tensor and not is_reflected,
        copies=base_name not in ("positive", "conj_physical"),
        keeps_zeros=usual.keeps_zeros or (base_name in ("add", "sub") and _are_two_tensors(args[:2])),
    )
    return rules.pointwise(call, args, kwargs, traits)


def _are_two_tensors(operands: Sequence[object]) -> bool:
    return len(operands) == 2 and all(isinstance(operand, Value) for operand in operands)


def _with_nonzero_divisor(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A dry run for a division. Dummy integers are zeros, which would raise."""

    def nonzero(leaf: object) -> object:
        if isinstance(leaf, Tensor) and not (leaf.is_floating_point() or leaf.is_complex()):
            return torch.ones_like(leaf)
        return leaf

    def dry_run(*args: Tree, **kwargs: Tree) -> Tensor:
        # The dividend stays the very tensor, since the function may overwrite it.
        kept = 0 if function.__name__.startswith("__r") else 1
        others, kwargs = map_arguments(nonzero, (args[kept:], kwargs))
        return function(*args[:kept], *others, **kwargs)

    return dry_run


for _function in _all_variants(rules.DIVISIONS):
    rule(_function, dry_run=_with_nonzero_divisor(_function))(pointwise)


def _operand_types(leaves: Sequence[object]) -> tuple[torch.dtype, torch.dtype]:
    """The type in which PyTorch would combine these operands, and one that holds a size without rounding it."""
    values = [leaf for leaf in leaves if isinstance(leaf, Value)]
    has_axes = any(value.rank for value in values)
    # In type promotion, tensors with axes take precedence over those without, and those over numbers.
    values.sort(key=lambda value: value.rank == 0)
    others: list[Tensor | float] = [_meta_tensor(value.dtype, value.rank > 0) for value in values[1:]]
    for leaf in leaves:
        if isinstance(leaf, Expr):
            others.append(1.0 if leaf.real else 1)
    working = values[0].dtype
    for other in others:
        working = torch.result_type(_meta_tensor(working, has_axes), other)
    if working.is_floating_point or working.is_complex:
        return working, torch.promote_types(working, torch.float32)
    return working, torch.int64


def _meta_tensor(dtype: torch.dtype, has_axes: bool) -> Tensor:
    shape = (1,) if has_axes else ()
    return torch.empty(shape, dtype=dtype, device="meta")


@rule(torch.masked_fill, Tensor.masked_fill, Tensor.masked_fill_)
def masked_fill(call: OpCall, input: Value, mask: Value, value: TensorOrScalar) -> Value:
    if _varies(value):
        call = replace(call, function=masked_fill_each)
    return rules.pointwise(call, (input, mask, value), {}, rules.Elementwise(input.dtype, input.dtype))


@rule(torch.fill, torch.fill_, Tensor.fill_)
def fill(call: OpCall, input: Value, value: TensorOrScalar) -> Value:
    if _varies(value):
        call = replace(call, function=fill_each)
    return rules.pointwise(call, (input, value), {}, rules.Elementwise(input.dtype, input.dtype))


@rewrite(*functions_named("clamp clip", torch, Tensor))
def clamp(input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Rewritten:
    if not _needs_two_steps(min, max):
        return NotImplemented
    if min is not None:
        input = input.clamp_min(min)
    if max is not None:
        input = input.clamp_max(max)
    return input


@rewrite(*functions_named("clamp_ clip_", torch, Tensor))
def clamp_in_place(
    input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Rewritten:
    if not _needs_two_steps(min, max):
        return NotImplemented
    if min is not None:
        input = input.clamp_min_(min)
    if max is not None:
        input = input.clamp_max_(max)
    return input


def _needs_two_steps(low: object, high: object) -> bool:
    """`clamp` takes two tensors or two numbers, and a size becomes a tensor."""
    bounds = [bound for bound in (low, high) if bound is not None]
    if any(map(is_symbolic, bounds)):
        return True
    tensors = [bound for bound in bounds if isinstance(bound, Tensor)]
    return len(bounds) == 2 and len(tensors) == 1 and tensors[0].ndim == 0


@rule(torch.isin)
def isin(
    call: OpCall,
    elements: Value,
    test_elements: TensorOrScalar,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Value:
    call.tape.require(isinstance(elements, Value))
    # The elements of a batch are not unique, even if each sample's are.
    return rules.classify(call, elements, test_elements, invert=invert)


@rule(torch.bucketize)
def bucketize(call: OpCall, input: Value, boundaries: Value, **options: Tree) -> Value:
    call.tape.require(isinstance(input, Value))
    return rules.classify(replace(call, function=_bucketize), input, boundaries, **options)


def _bucketize(input: Tensor, boundaries: Tensor, **options: Tree) -> Tensor:
    # PyTorch warns about any other layout.
    return torch.bucketize(input.contiguous(), boundaries, **options)


@rewrite(Tensor.type_as)
def type_as(x: Tensor, other: Tensor) -> Tensor:
    return x.to(other.device, other.dtype)


@rewrite(Tensor.to, tensors=2)
def to_like(x: Tensor, tensor: object = None, *args: Tree, **kwargs: Tree) -> Rewritten:
    if not isinstance(tensor, Tensor):
        return NotImplemented
    return x.to(tensor.device, tensor.dtype, *args, **kwargs)


@rule(
    *functions_named(
        "to type float double half bfloat16 cfloat cdouble long int short char byte bool cpu cuda", Tensor
    )
)
def convert(call: OpCall, x: Value, /, *args: Tree, **kwargs: Tree) -> Value:
    call.tape.require(len(call.results) == 1)
    layout = kwargs.get("memory_format")
    copies = layout is None or call.result.elements != x.elements or bool(kwargs.get("copy"))
    return rules.convert(call, x, copies=copies, layout=layout)


@rule(torch.clone, Tensor.clone)
def clone(call: OpCall, input: Value, *, memory_format: torch.memory_format | None = None) -> Value:
    return rules.convert(call, input, copies=True, layout=memory_format)


@rule(Tensor.contiguous)
def contiguous(call: OpCall, x: Value, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    return rules.convert(call, x, copies=False, layout=memory_format)


@rule(
    *functions_named("dropout alpha_dropout", F),
    *functions_named("dropout dropout_ alpha_dropout alpha_dropout_", torch),
)
def dropout(call: OpCall, input: Value, *args: Tree, **kwargs: Tree) -> Value:
    call.tape.require(not any(map(_varies, _argument_leaves((args, kwargs)))))
    return rules.pointwise(call, (input, *args), kwargs, rules.Elementwise(input.dtype, input.dtype))


@rule(
    *functions_named("feature_dropout feature_dropout_ feature_alpha_dropout feature_alpha_dropout_", torch)
)
def drop_channels(call: OpCall, input: Value, p: float, train: bool) -> Value:
    return rules.drop_channels(call, input, p, train)


@rule(torch.prelu, Tensor.prelu)
def prelu(call: OpCall, input: Value, weight: Value) -> Value:
    return rules.prelu(call, input, weight)


@rule(torch.triu, torch.tril, Tensor.triu, Tensor.tril, Tensor.triu_, Tensor.tril_)
def triangle(call: OpCall, input: Value, diagonal: int = 0) -> Value:
    (offset,) = as_lengths([diagonal])
    return rules.triangle(call, input, offset, upper=call.name.startswith("triu"))
