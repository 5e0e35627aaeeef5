"""Primitives on single elements, and random bits."""

from dataclasses import replace

import jax

from anybatch._exact import Expr, Unsupported, rules
from anybatch.jax._exact._arrays import broadcast
from anybatch.jax._exact._walk import OPERATIONS, POINTWISE, Computed, Equation, Operand, register

_FINITE_EVERYWHERE = """
    abs add add_any and asinh atan bessel_i0e bessel_i1e ceil clamp clz complex conj copy cos eq eq_to erf
    erfc floor ge gt imag is_finite le le_to lt lt_to max min mul mulhi name ne neg nextafter not or
    population_count real reduce_precision round select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin square stop_gradient sub tanh xor
"""
_WITH_SAFE_VALUES = (
    "acos acosh asin atan2 atanh cosh digamma div exp exp2 expm1 lgamma log log1p pow rsqrt sinh sqrt tan"
)

# The name of each primitive in the core's tables, or of a function that is safe at the same value.
_CORE_NAMES = {name: name for name in f"{_FINITE_EVERYWHERE} {_WITH_SAFE_VALUES}".split()}
_CORE_NAMES.update(
    cbrt="sqrt", erf_inv="erfinv", logistic="sigmoid", rem="remainder", regularized_incomplete_beta="erfinv"
)
_CORE_NAMES.update(dict.fromkeys(["igamma", "igammac", "igamma_grad_a", "polygamma", "zeta"], "acosh"))
POINTWISE.update(_CORE_NAMES, ["pvary"])

_KEEP_ZEROS = ("add", "add_any", "sub", "mul", "neg", "square", "abs", "stop_gradient", "copy")


def _apply(equation: Equation, traits: str | rules.Elementwise, operands: tuple[Operand, ...]) -> Computed:
    def function(*tensors: jax.Array) -> jax.Array:
        return equation.bind(*broadcast(*tensors))[0]

    return equation.builder.pointwise(traits, function, operands, equation.dtype)


@register(OPERATIONS, *_CORE_NAMES)
def pointwise(equation: Equation, *operands: Operand) -> Computed:
    traits = rules.Elementwise.named(_CORE_NAMES[equation.name])
    if equation.name in _KEEP_ZEROS:
        traits = replace(traits, keeps_zeros=True)
    if equation.name == "div" and _may_be_empty_sum(operands[1], equation):
        # An empty sample divides by zero, and that spreads into its padding.
        traits = replace(traits, bounded=False)
    return _apply(equation, traits, operands)


def _may_be_empty_sum(divisor: Operand, equation: Equation) -> bool:
    """Whether it can be a count or a sum along a ragged axis, which it then lacks."""
    if divisor.shared:
        return False
    ragged_in_divisor = sum(isinstance(length, Expr) for length in divisor.shape)
    ragged_in_result = sum(isinstance(length, Expr) for length in equation.shape)
    return ragged_in_divisor == 0 or ragged_in_divisor < ragged_in_result


@register(OPERATIONS, "pvary")
def vary(equation: Equation, x: Operand) -> Computed:
    """Inside `shard_map`, what sizes decide varies already."""

    def function(tensor: jax.Array) -> jax.Array:
        missing = set(equation.params["axes"]) - jax.typeof(tensor).manual_axis_type.varying
        return jax.lax.pcast(tensor, tuple(missing), to="varying")

    return equation.builder.pointwise(rules.Elementwise(keeps_zeros=True), function, [x])


@register(OPERATIONS, "integer_pow")
def integer_power(equation: Equation, x: Operand) -> Computed:
    return _apply(equation, "reciprocal" if equation.params["y"] < 0 else "square", (x,))


@register(OPERATIONS, "convert_element_type")
def convert(equation: Equation, x: Operand) -> Computed:
    # A finite number may be infinite in a narrower type.
    narrows = equation.dtype.itemsize < x.dtype.itemsize and equation.dtype.name == "float16"
    return _apply(equation, rules.Elementwise(keeps_zeros=True, safe=0 if narrows else None), (x,))


@register(OPERATIONS, "bitcast_convert_type")
def bitcast(equation: Equation, x: Operand) -> Computed:
    if len(equation.shape) != x.rank:
        raise Unsupported
    return _apply(equation, rules.Elementwise(safe=0), (x,))


@register(OPERATIONS, "sharding_constraint", "device_put", "optimization_barrier", "reshard")
def placement(equation: Equation, *operands: Operand) -> list[Operand]:
    """These change no value, and a physical tensor may have other axes than they name."""
    return list(operands)


@register(OPERATIONS, "random_bits", "random_split")
def random(equation: Equation, key: Operand) -> Computed | list[Computed]:
    builder = equation.builder
    shape = equation.walk.dims(equation.params["shape"])
    if key.shared and not key.rank:

        def for_batch(padded_shape: list[int], dtype: object, device: object, key: jax.Array) -> jax.Array:
            return equation.bind(key, shape=tuple(padded_shape))[0]

        return builder.apply(rules.draw, shape, key, function=for_batch, dtype=equation.dtype)

    def for_each_key(keys: list[jax.Array], shapes: list[list[int]]) -> list[jax.Array]:
        return equation.bind(keys[0], shape=tuple(shapes[0][key.rank :]))

    (result,) = builder.apply_several(
        rules.each_position, equation.dtypes, [key], key.rank, [shape], function=for_each_key
    )
    return result
