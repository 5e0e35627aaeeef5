"""Functions of single elements: arithmetic, activations, conversions and dropout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import paddle

from anybatch._exact import Expr, rules, traced
from anybatch.paddle._exact._arrays import PaddleArrays, category_of
from anybatch.paddle._exact._operations._eager_call import EagerCall, eager_call_of
from anybatch.paddle._exact._operations._numbers import are_known, can_be_known, known, on_each_number
from anybatch.paddle._exact._operations._table import (
    Builder,
    Known,
    Operand,
    PirOperation,
    Tensor,
    reads,
    require,
)
from anybatch.paddle._exact._pir import kernels

_UNARY = """abs acos acosh asin asinh atan atanh bitwise_not ceil celu cos cosh digamma elu erf erfinv exp expm1 floor
    gelu hardshrink hardsigmoid hardswish hardtanh isfinite isinf isnan leaky_relu lgamma log log10 log1p log2
    logical_not logit logsigmoid mish pow reciprocal relu relu6 round rsqrt selu sigmoid sign silu sin sinh softplus
    softshrink softsign sqrt square stanh swish tan tanh tanh_shrink thresholded_relu trunc"""
_N_ARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide
    elementwise_pow equal floor_divide fmax fmin greater_equal greater_than heaviside lerp less_equal less_than
    logical_and logical_or logical_xor maximum minimum multiply not_equal remainder subtract"""
_NEUTRAL_NAMES = {"elementwise_pow": "pow", "swish": "silu"}
# A sum of two such numbers overflows in float32, so they count as infinite.
_HUGE = 1e30


def pointwise(
    builder: Builder,
    name: str,
    function: Callable[..., Tensor],
    operands: Sequence[Operand],
    dtype: traced.DType,
    numbers: Sequence[object] = (),
) -> Operand:
    """`function(*tensors)`, which computes with these plain numbers too."""
    if are_known(operands) and can_be_known(dtype):
        return on_each_number(name, function, operands, dtype)
    traits = rules.Elementwise.named(_NEUTRAL_NAMES.get(name, name))
    if name in ("add", "subtract") and len(operands) == 2:
        traits = replace(traits, keeps_zeros=True)
    if name == "pow" and numbers[0] in (1, 2, 3):
        traits = replace(traits, safe=None)
    if any(isinstance(number, float) and not abs(number) < _HUGE for number in numbers):
        traits = replace(traits, bounded=False)
    return builder.pointwise(traits, function, operands, dtype)


@reads(f"{_UNARY} {_N_ARY}", shared_too=True)
def on_elements(builder: Builder, operation: PirOperation) -> Operand:
    function, operands = eager_call_of(operation)
    numbers = [argument for argument in function.arguments if isinstance(argument, (int, float))]
    return pointwise(builder, operation.name, function, operands, operation.dtype, numbers)


def converted(builder: Builder, x: Operand, dtype: traced.DType) -> Operand:
    if x.dtype == dtype:
        return x
    if isinstance(x, Known) and category_of(x.dtype) == category_of(dtype) == "int" and can_be_known(dtype):
        return Known(x.numbers, dtype)
    if x.shared or isinstance(x, Known):
        return pointwise(builder, "cast", _Conversion(dtype), [x], dtype)
    return builder.apply(rules.convert, x, copies=True, dtype=dtype)


@dataclass(frozen=True)
class _Conversion:
    dtype: traced.DType

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.cast(x, self.dtype)


@reads("cast", shared_too=True)
def cast(builder: Builder, operation: PirOperation) -> Operand:
    return converted(builder, operation["x"], operation.dtype)


@reads("assign share_data_", shared_too=True)
def same_elements(builder: Builder, operation: PirOperation) -> Operand:
    """No step writes to its operands, so a copy may be the tensor itself."""
    x: Operand = operation["x"]
    return x


@reads("memcpy", shared_too=True)
def to_device(builder: Builder, operation: PirOperation) -> Operand:
    """Every step runs on the current device, so no tensor may leave it."""
    goes_to_cpu = operation["dst_place_type"] == 0
    require(goes_to_cpu == (paddle.get_device() == "cpu"))
    return same_elements(builder, operation)


@reads("scale", shared_too=True)
def scale(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    factor = operation["scale"]
    bias = operation["bias"]
    if not (isinstance(factor, Known) and factor.shared):
        require(bias == 0)
        return binary(builder, "multiply", x, factor)
    numbers = [operation.constant("scale"), bias]
    if isinstance(x, Known) and category_of(x.dtype) == "int" and all(number % 1 == 0 for number in numbers):
        whole = int(numbers[0])
        added = int(bias)
        if not operation["bias_after_scale"]:
            added *= whole
        return known([number * whole + added for number in x.numbers.flat], x.shape, x.dtype)
    return pointwise(builder, "scale", eager_call_of(operation)[0], [x], operation.dtype, numbers)


@reads("clip", shared_too=True)
def clip(builder: Builder, operation: PirOperation) -> Operand:
    x: Operand = operation["x"]
    limits = [operation["min"], operation["max"]]
    if all(isinstance(limit, Known) and limit.shared for limit in limits):
        return pointwise(builder, "clip", eager_call_of(operation)[0], [x], operation.dtype)
    for name, limit in zip(("maximum", "minimum"), limits):
        if isinstance(limit, Known):
            limit = Known(limit.numbers.item(), limit.dtype)
        x = binary(builder, name, x, converted(builder, detached(builder, limit), x.dtype))
    return x


def binary(builder: Builder, name: str, x: Operand, y: Operand) -> Operand:
    """Paddle's function of this name, with a result of the type of `x`."""
    return pointwise(builder, name, getattr(kernels, name), [x, converted(builder, y, x.dtype)], x.dtype)


def scaled(builder: Builder, x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    return pointwise(builder, "scale", lambda tensor: tensor * factor, [x], x.dtype, [factor])


def detached(builder: Builder, x: Operand) -> Operand:
    if isinstance(x, Known):
        return x
    if x.shared:
        return builder.pointwise("detach", builder.arrays.stop_gradient, [x])
    return builder.apply(rules.alias, x, function=builder.arrays.stop_gradient)


def select_where(builder: Builder, condition: Operand, x: Operand, y: Operand) -> Operand:
    return pointwise(builder, "where", _where, [condition, x, y], x.dtype)


_where = PaddleArrays().where


@reads("where", shared_too=True)
def where(builder: Builder, operation: PirOperation) -> Operand:
    return select_where(builder, operation["condition"], operation["x"], operation["y"])


@reads("masked_fill", shared_too=True)
def masked_fill(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    mask = converted(builder, operation["mask"], paddle.bool)
    return select_where(builder, mask, converted(builder, operation["value"], x.dtype), x)


@reads("add_n", shared_too=True)
def add_all(builder: Builder, operation: PirOperation) -> Operand:
    total: Operand = operation["inputs"][0]
    for x in operation["inputs"][1:]:
        total = binary(builder, "add", total, x)
    return total


@reads("prelu")
def prelu(builder: Builder, operation: PirOperation) -> Operand:
    x = builder.tensor(operation["x"])
    slopes = builder.tensor(operation["alpha"])
    require(operation["mode"] != "element")
    if operation["mode"] == "channel" and operation["data_format"] == "NHWC":
        return builder.pointwise(
            "prelu", lambda tensor, slope: _where(tensor > 0, tensor, tensor * slope), [x, slopes]
        )
    function = partial(_prelu, mode=operation["mode"])
    return builder.apply(rules.prelu, x, slopes, function=function)


def _prelu(x: Tensor, slopes: Tensor, mode: str) -> Tensor:
    return kernels.prelu(x, slopes, "NCHW", mode)


@reads("dropout", shared_too=True)
def dropout(builder: Builder, operation: PirOperation) -> Operand:
    x: Operand = operation["x"]
    rate = operation.constant("p")
    if operation["is_test"] or rate == 0:
        return x if operation["mode"] == "upscale_in_train" else scaled(builder, x, 1 - rate)
    require(not operation["fix_seed"])
    function, _ = eager_call_of(operation)
    traits = rules.Elementwise(keeps_zeros=True)
    return builder.apply(rules.pointwise, [x], {}, traits, function=partial(_first_result, function))


def _first_result(function: EagerCall, x: Tensor) -> Tensor:
    return function.listed(x)[0]


@reads("bernoulli", shared_too=True)
def bernoulli(builder: Builder, operation: PirOperation) -> Operand:
    traits = rules.Elementwise.named("bernoulli")
    return builder.apply(rules.pointwise, [operation["x"]], {}, traits, function=kernels.bernoulli)


@reads("tril triu")
def triangle(builder: Builder, operation: PirOperation) -> Operand:
    diagonal: int | Expr = operation["diagonal"]
    return builder.apply(rules.triangle, operation["x"], diagonal, upper=operation.name == "triu")
