"""Operations on single elements, with broadcasting. Padding stays padding, so it only has to stay finite.

That takes care. `log` of a zero in the padding is -inf, and the backward pass multiplies its infinite derivative by
a gradient of zero, which is NaN. So each function that is not finite everywhere has a safe value in `SAFE_AT`, and
its operands' padding is filled with that first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from anybatch._exact._ir import (
    Dim,
    DType,
    Expr,
    MayOverwrite,
    OpCall,
    PaddingContent,
    PerSampleSize,
    Slot,
    Tape,
    Value,
    are_shared,
    leaves_of,
    lowering_rule,
    map_arguments,
    offset_for,
    per_sample,
    product,
)
from anybatch._exact._rules._lengths import offset_for_shape


@dataclass(frozen=True)
class Elementwise:
    """What a reader knows of one call of a function on single elements."""

    working_type: DType | None = None
    """The type in which the operands meet. A 0-d operand yields to it, which it would not with a batch axis.

    None if the framework converts nothing by itself.
    """
    size_type: DType | None = None
    """The type for sizes among the operands."""
    safe: float | None = None
    """A value for the padding at which the function and its derivative are finite. None if any will do."""
    first_is_safe: bool = False
    """Whether the first operand may hold any finite padding all the same, as a dividend may."""
    bounded: bool | None = None
    """True if every result is finite, False if some may be infinite, and None if that follows the operands."""
    copies: bool = True
    """False if the function may return its operand."""
    keeps_zeros: bool = False
    """Whether it gives zero where all its tensors are zero."""
    nonnegative: bool = False

    @classmethod
    def named(cls, name: str) -> "Elementwise":
        """What the tables below say of a function. One that they do not list must be finite everywhere."""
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


@lowering_rule
def pointwise(call: OpCall, args: Sequence[object], kwargs: dict[str, Any], traits: Elementwise) -> Value:
    """`function(*args, **kwargs)`, where tensors and sizes may be anywhere among the arguments."""
    tape = call.tape
    leaves = leaves_of((tuple(args), kwargs))
    values = [leaf for leaf in leaves if isinstance(leaf, Value)]
    has_sizes = any(isinstance(leaf, Expr) for leaf in leaves)
    tape.require(bool(values))
    first = values[0]
    if call.writes:
        shape = first.shape
    else:
        shape = tape.broadcast([value.shape for value in values])
    tape.require(all(value.rank <= len(shape) for value in values))
    if call.writes and not first.shared:
        offset = first.axis_offset
    else:
        offset = offset_for_shape(shape)
    # A random function of shared operands draws for each sample.
    all_shared = not has_sizes and are_shared(*values)
    sources: list[Value] = []

    def physical(leaf: object) -> object:
        if isinstance(leaf, Expr):
            device = call.result.elements.device
            return tape.emit("numbers", PerSampleSize(leaf), len(shape) + offset, traits.size_type, device)
        if not isinstance(leaf, Value):
            return leaf
        # The first operand may appear again, and is then an operand like any other.
        is_first = not sources
        safe = None if is_first and traits.first_is_safe else traits.safe
        if is_first and call.writes:
            sources.append(leaf)
            return _target(tape, leaf, offset, safe)
        value = leaf
        if is_first and all_shared:
            value = tape.unshared(value)
        value = tape.broadcastable(value, shape)
        sources.append(value)
        if value.shared:
            return value.slot
        return _promoted(call, leaf, _with_safe_padding(tape, value, offset, safe), traits)

    physical_args, physical_kwargs = map_arguments(physical, (tuple(args), kwargs))
    slot = tape.emit(call.function, *physical_args, **physical_kwargs)
    # Sizes, and 0-d operands with a batch axis, may have widened the type.
    if not call.writes and (has_sizes or any(not value.rank for value in values)):
        slot = call.cast_to_result(slot)
    # The derivative of a function that is not finite everywhere may divide by its result.
    refillable = traits.copies and traits.safe is None
    result = tape.value(
        slot, shape, offset, fresh=traits.copies, refillable=refillable, bounded=traits.bounded
    )
    result = replace(result, nonnegative=traits.nonnegative)
    if traits.keeps_zeros and not has_sizes and all(_has_zeros_like(source, result) for source in sources):
        result = replace(result, padding=PaddingContent.ZEROS)
    return tape.by_position(result, *sources, provided=not has_sizes)


def _with_safe_padding(tape: Tape, x: Value, offset: int, safe: float | None) -> Slot:
    if safe is None:
        return tape.tensor(x, offset)
    return tape.filled(x, offset, safe)


def _promoted(call: OpCall, x: Value, slot: Slot, traits: Elementwise) -> Slot:
    """The physical tensor of `x` on the result's device, and in the type that the framework would give `x` alone."""
    dtype = x.dtype
    if x.rank == 0 and x.category != "bool" and traits.working_type is not None:
        dtype = traits.working_type
    device = call.result.elements.device
    if dtype == x.dtype and device == x.elements.device:
        return slot
    return call.tape.emit("convert", slot, device, dtype)


def _has_zeros_like(source: Value, result: Value) -> bool:
    """Whether an operand holds zeros wherever the result has padding."""
    has_same_padding = source.rank == result.rank and source.ragged() == result.ragged()
    return has_same_padding and source.padding is PaddingContent.ZEROS


def _target(tape: Tape, x: Value, offset: int, safe: float | None) -> Slot:
    """The operand to overwrite, with `safe` in its padding."""
    slot = _with_safe_padding(tape, x, offset, safe)
    return tape.emit("writable", slot, MayOverwrite(slot))


@lowering_rule
def classify(call: OpCall, x: Value, *args: object, **kwargs: Any) -> Value:
    """A function that looks each element up in tables that all samples share."""
    tape = call.tape
    args, kwargs = map_arguments(tape.weight, (args, kwargs))
    slot = tape.emit(call.function, tape.tensor(x, offset_for(x)), *args, **kwargs)
    return tape.value(slot, x.shape, offset_for(x), fresh=True)


@lowering_rule
def convert(call: OpCall, x: Value, *, copies: bool, layout: object = None) -> Value:
    """The same numbers in the result's type, on its device, and in a layout of the framework's, if one is given."""
    tape = call.tape
    elements = call.result.elements
    offset = offset_for(x)
    slot = tape.emit("convert", tape.tensor(x, offset), elements.device, elements.dtype, copies, layout)
    result = tape.by_position(tape.value(slot, x.shape, offset, refillable=copies), x)
    if x.padding is PaddingContent.ZEROS:
        return replace(result, padding=PaddingContent.ZEROS)
    return result


@lowering_rule
def drop_channels(call: OpCall, x: Value, *args: object) -> Value:
    """Dropout of whole channels."""
    tape = call.tape
    offset = offset_for(x)
    source = tape.writable(x, offset) if call.writes else tape.tensor(x, offset)
    return tape.value(call.on_batch(source, offset, *args), x.shape, offset)


@lowering_rule
def prelu(call: OpCall, x: Value, weight: Value) -> Value:
    tape = call.tape
    offset = offset_for(x)
    tape.require(x.rank > 1)
    if product(weight.shape) != 1:
        x = tape.fixed(x, [1])
    return tape.value(call.on_batch(tape.tensor(x, offset), offset, weight), x.shape, offset, fresh=True)


@lowering_rule
def triangle(call: OpCall, x: Value, diagonal: Dim, *, upper: bool) -> Value:
    """Zeros on one side of a diagonal of the last two axes."""
    tape = call.tape
    slot = tape.emit("triangle", tape.tensor(x, 1), per_sample(diagonal), upper)
    return tape.value(slot, x.shape, 1, fresh=True)
