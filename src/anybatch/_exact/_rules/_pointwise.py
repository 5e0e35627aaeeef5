"""Operations on single elements, with broadcasting. Padding stays padding, so it only has to stay finite."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from anybatch._exact._ir import (
    Call,
    Dim,
    Expr,
    MayOverwrite,
    Padding,
    PerSample,
    Slot,
    Value,
    form,
    map_arguments,
    per_sample,
    product,
    register_rule,
)
from anybatch._exact._rules._lengths import offset_for_shape


@dataclass(frozen=True)
class Elementwise:
    """What a reader knows of one call of a function on single elements."""

    working_type: Any = None
    """The type in which the operands meet. A 0-d operand yields to it, which it would not with a batch axis.

    None if the framework converts nothing by itself.
    """
    size_type: Any = None
    """The type for sizes among the operands."""
    safe: float | None = None
    """A value for the padding at which the function and its derivative are finite. None if any will do."""
    first_is_safe: bool = False
    """Whether the first operand may hold any finite padding all the same, as a dividend may."""
    bounded: bool | None = None
    copies: bool = True
    """False if the function may return its operand."""
    keeps_zeros: bool = False
    """Whether it gives zero where all its tensors are zero."""
    nonnegative: bool = False

    @classmethod
    def named(cls, name: str) -> "Elementwise":
        """Those of the function with this name in the tables below. Any other must be finite everywhere."""
        return cls(
            safe=SAFE_AT.get(name),
            first_is_safe=name in DIVISIONS,
            bounded=_BOUNDED.get(name),
            keeps_zeros=name in _KEEP_ZEROS,
            nonnegative=name in ("relu", "relu6"),
        )


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


DIVISIONS = _names("div divide true_divide truediv floor_divide floordiv remainder mod fmod")
SAFE_AT = {
    **dict.fromkeys(_names("exp exp2 expm1 sinh cosh tan bernoulli poisson"), 0),
    **dict.fromkeys(_names("log log2 log10 log1p sqrt rsqrt reciprocal pow lgamma digamma"), 1),
    **dict.fromkeys(_names("atan2 arctan2 hypot xlogy addcdiv angle") | DIVISIONS, 1),
    **dict.fromkeys(_names("asin acos atanh arcsin arccos arctanh erfinv logit"), 0.5),
    **dict.fromkeys(_names("acosh arccosh"), 2),
}
"""A value for the padding at which the function and its derivative are finite."""
_BOUNDED = {
    **dict.fromkeys(_names("sigmoid expit tanh sin cos"), True),
    **dict.fromkeys(_names("log log2 log10 log1p logit xlogy"), False),
}
_KEEP_ZEROS = _names("relu relu6 leaky_relu elu selu celu gelu silu mish hardswish tanh")


@register_rule
def pointwise(call: Call, args: Sequence[Any], kwargs: dict[str, Any], traits: Elementwise) -> Value:
    tape, device = call.tape, call.result.elements.device
    leaves: list[Any] = []
    map_arguments(leaves.append, (tuple(args), kwargs))
    values = [leaf for leaf in leaves if isinstance(leaf, Value)]
    has_sizes = any(isinstance(leaf, Expr) for leaf in leaves)
    tape.require(bool(values))
    first = values[0]
    shape = first.shape if call.writes else tape.broadcast([value.shape for value in values])
    tape.require(all(value.rank <= len(shape) for value in values))
    offset = first.lead if call.writes and not first.shared else offset_for_shape(shape)
    # A random function of shared operands draws for each sample.
    all_shared = not has_sizes and all(value.shared for value in values)
    waiting = [first]
    sources = []

    def operand(leaf: Any) -> Any:
        if isinstance(leaf, Expr):
            return tape.emit("numbers", PerSample(leaf), len(shape) + offset, traits.size_type, device)
        if not isinstance(leaf, Value):
            return leaf
        # The first operand may appear again, and is then an operand like any other.
        is_first = bool(waiting)
        waiting.clear()
        safe = None if is_first and traits.first_is_safe else traits.safe
        if is_first and call.writes:
            sources.append(leaf)
            return _target(call, leaf, offset, safe)
        value = leaf
        if is_first and all_shared:
            value = tape.view(leaf, tape.tensor(leaf, 1), leaf.shape, 1)
        value = tape.towards(value, shape)
        sources.append(value)
        if value.shared:
            return value.slot
        slot = tape.tensor(value, offset) if safe is None else tape.filled(value, offset, safe)
        keeps_type = leaf.rank or leaf.category == "bool" or traits.working_type is None
        dtype = leaf.dtype if keeps_type else traits.working_type
        if dtype != leaf.dtype or leaf.elements.device != device:
            return tape.emit("convert", slot, device, dtype)
        return slot

    args, kwargs = map_arguments(operand, (tuple(args), kwargs))
    slot = tape.emit(call.function, *args, **kwargs)
    # Sizes, and 0-d operands with a batch axis, may have widened the type.
    if not call.writes and (has_sizes or any(not value.rank for value in values)):
        slot = call.typed(slot)
    # The derivative of a function that is not finite everywhere may divide by its result.
    refillable = traits.copies and traits.safe is None
    result = tape.value(
        slot, shape, offset, fresh=traits.copies, refillable=refillable, bounded=traits.bounded
    )
    result = replace(result, nonnegative=traits.nonnegative)
    if traits.keeps_zeros and not has_sizes and all(_has_zeros_like(source, result) for source in sources):
        result = replace(result, padding=Padding.ZEROS)
    return tape.by_position(result, *sources, provided=not has_sizes)


def _has_zeros_like(source: Value, result: Value) -> bool:
    return (
        source.padding is Padding.ZEROS and source.rank == result.rank and source.ragged() == result.ragged()
    )


def _target(call: Call, x: Value, offset: int, safe: float | None) -> Slot:
    """The operand to overwrite, with `safe` in its padding."""
    if safe is None:
        return call.tape.writable(x, offset)
    slot = call.tape.filled(x, offset, safe)
    return call.tape.emit("writable", slot, MayOverwrite(slot))


@register_rule
def classify(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    """A function that looks each element up in tables that all samples share."""
    tape = call.tape
    args, kwargs = map_arguments(tape.weight, (args, kwargs))
    slot = tape.emit(call.function, tape.tensor(x, form(x)), *args, **kwargs)
    return tape.value(slot, x.shape, form(x), fresh=True)


@register_rule
def convert(call: Call, x: Value, *, copies: bool, layout: Any = None) -> Value:
    """The same numbers in the result's type, on its device, and in a layout of the framework's, if one is given."""
    tape, elements, offset = call.tape, call.result.elements, form(x)
    slot = tape.emit("convert", tape.tensor(x, offset), elements.device, elements.dtype, copies, layout)
    result = tape.by_position(tape.value(slot, x.shape, offset, refillable=copies), x)
    if x.padding is Padding.ZEROS:
        return replace(result, padding=Padding.ZEROS)
    return result


@register_rule
def drop_channels(call: Call, x: Value, *args: Any) -> Value:
    tape, offset = call.tape, form(x)
    source = tape.writable(x, offset) if call.writes else tape.tensor(x, offset)
    return tape.value(call.on_batch(source, offset, *args), x.shape, offset)


@register_rule
def prelu(call: Call, x: Value, weight: Value) -> Value:
    tape, offset = call.tape, form(x)
    tape.require(x.rank > 1)
    if product(weight.shape) != 1:
        x = tape.fixed(x, [1])
    return tape.value(call.on_batch(tape.tensor(x, offset), offset, weight), x.shape, offset, fresh=True)


@register_rule
def triangle(call: Call, x: Value, diagonal: Dim, *, upper: bool) -> Value:
    """Zeros on one side of a diagonal of the last two axes."""
    tape = call.tape
    slot = tape.emit("triangle", tape.tensor(x, 1), per_sample(diagonal), upper)
    return tape.value(slot, x.shape, 1, fresh=True)
