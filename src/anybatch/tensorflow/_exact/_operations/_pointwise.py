"""Operations on single elements. TensorFlow's own kernel runs on the whole batch."""

from dataclasses import replace

import tensorflow as tf

from anybatch._exact import rules
from anybatch.tensorflow._exact._replay import Replay
from anybatch.tensorflow._exact._walk import RULES, Computed, Operation, Tensor, reads

FINITE = frozenset(
    ["Abs", "Add", "AddV2", "AsString", "Asinh", "Atan", "BesselI0e", "BesselI1e", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Cast", "Ceil", "ClipByValue", "Complex", "ComplexAbs", "Conj", "Cos", "Elu", "Equal", "Erf", "Erfc", "FakeQuantWithMinMaxArgs", "Floor", "Greater", "GreaterEqual", "Imag", "Invert", "IsFinite", "IsInf", "IsNan", "LeakyRelu", "LeftShift", "Less", "LessEqual", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul", "MulNoNan", "Neg", "NotEqual", "PreventGradient", "Real", "Relu", "Relu6", "RightShift", "Rint", "Round", "SelectV2", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Square", "SquaredDifference", "StopGradient", "StringToHashBucketFast", "Sub", "Tanh"]
)
"""These and their derivatives are finite wherever their operands are."""

# The others, each with a function that is finite at the same places.
_LIKE = {
    **{name: name.lower() for name in ["Acos", "Acosh", "Angle", "Asin", "Atan2", "Atanh", "Cosh", "Digamma", "Erfinv", "Exp"]},
    **{name: name.lower() for name in ["Expm1", "Lgamma", "Log", "Log1p", "Pow", "Reciprocal", "Rsqrt", "Sinh", "Sqrt", "Tan"]},
    **dict.fromkeys(["Div", "DivNoNan", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod"], "div"),
    **dict.fromkeys(("Xlogy", "Xlog1py"), "xlogy"),
    "CheckNumerics": "exp",
    "Inv": "reciprocal",
    "Ndtri": "erfinv",
    "Xdivy": "div",
}
POINTWISE = FINITE | _LIKE.keys()

_KEEP_ZEROS = frozenset(["Add", "AddV2", "Cast", "LeakyRelu", "Mul", "Neg", "Square", "StopGradient", "Sub"])


def pointwise(operation: Operation) -> Computed:
    name = operation.op.type
    # Otherwise operands that do not broadcast give a single boolean.
    operation.require(operation.attribute("incompatible_shape_error", True))
    traits = rules.Elementwise.named(_LIKE.get(name, name.lower()))
    if name in _KEEP_ZEROS:
        traits = replace(traits, keeps_zeros=True)
    return operation.builder.pointwise(traits, Replay(operation.op).one, operation.inputs, operation.dtype)


RULES.update(dict.fromkeys(POINTWISE, pointwise))


@reads("AddN")
def add_all(operation: Operation) -> Computed:
    return operation.builder.pointwise("add", lambda first, *rest: sum(rest, first), operation.inputs)


@reads("Select")
def select(operation: Operation) -> Computed:
    """A condition with one axis chooses along the first."""
    condition, chosen, other = operation.inputs
    if 0 < condition.rank < chosen.rank:
        condition = operation.reshape(condition, [*condition.shape, *[1] * (chosen.rank - 1)])
    return operation.builder.pointwise("where", tf.where, [condition, chosen, other], operation.dtype)


@reads("BiasAdd")
def add_bias(operation: Operation) -> Computed:
    x, bias = operation.tensor(0), operation.tensor(1)
    if operation.attribute("data_format") == "NCHW" and x.rank > 2:
        bias = along_axis(operation, bias, 1, x.rank)
    elif bias.shared and x.shape[-1] == bias.shape[0]:
        # In this form TensorFlow fuses it with a convolution or a product.
        return operation.builder.pointwise("add", tf.nn.bias_add, [x, bias])
    return operation.builder.pointwise("add", tf.add, [x, bias])


def along_axis(operation: Operation, vector: Computed, axis: int, rank: int) -> Computed:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    shape = [*vector.shape, *[1] * (rank - axis - 1)]
    if not vector.shared:
        return operation.reshape(vector, shape)

    def reshaped(tensor: Tensor) -> list[Tensor]:
        return [tf.reshape(tensor, shape)]

    (result,) = operation.builder.shared(reshaped, [vector], [(shape, vector.dtype)])  # type: ignore[list-item]
    return result


@reads("MatrixBandPart")
def band(operation: Operation) -> Computed:
    x = operation.tensor(0)
    (below,), (above,) = operation.lengths(1), operation.lengths(2)
    if operation.at_least(below, 0):
        x = operation.builder.apply(rules.triangle, x, -below, upper=True)
    if operation.at_least(above, 0):
        x = operation.builder.apply(rules.triangle, x, above, upper=False)
    return x
