"""Operations on single elements. TensorFlow's own kernel runs on the whole batch."""

from dataclasses import replace
from itertools import zip_longest

import tensorflow as tf

from anybatch._exact import product, rules
from anybatch.tensorflow._exact._raw_ops import RawOp, name_set
from anybatch.tensorflow._exact._walk import READERS, Computed, GraphOp, Tensor, reads

FINITE = name_set("""
    Abs Add AddV2 AsString Asinh Atan BesselI0e BesselI1e Bitcast BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast
    Ceil ClipByValue Complex ComplexAbs Conj Cos Elu Equal Erf Erfc FakeQuantWithMinMaxArgs Floor Greater
    GreaterEqual Imag Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mul MulNoNan Neg NotEqual PreventGradient Real Relu Relu6 RightShift Rint Round SelectV2 Selu
    Sigmoid Sign Sin Softplus Softsign Square SquaredDifference StopGradient StringToHashBucketFast Sub Tanh
""")
"""These and their derivatives are finite wherever their operands are."""

# The rules know where these are finite: the first by their own names, and the others by that of a
# function with the same domain.
_NOT_FINITE = name_set("""
    Acos Acosh Angle Asin Atan2 Atanh Cosh Digamma Erfinv Exp Expm1 Lgamma Log Log1p Pow Reciprocal Rsqrt Sinh Sqrt
    Tan Xlogy
""")
_SAME_DOMAIN_AS = {
    **dict.fromkeys(
        name_set("Div DivNoNan FloorDiv FloorMod Mod RealDiv TruncateDiv TruncateMod Xdivy"), "div"
    ),
    "CheckNumerics": "exp",
    "Inv": "reciprocal",
    "Ndtri": "erfinv",
    "Xlog1py": "xlogy",
}
POINTWISE = FINITE | _NOT_FINITE | _SAME_DOMAIN_AS.keys()

_KEEP_ZEROS = name_set("Add AddV2 Cast LeakyRelu Mul Neg Square StopGradient Sub")


def _require_agreement(operation: GraphOp) -> None:
    """Where lengths of a made-up example differ, the model needs them to be equal, and not one of them to be 1."""
    if not operation.walk.sizes_are_traced:
        return
    example = operation.builder.guards.example
    for lengths in zip_longest(*[x.shape[::-1] for x in operation.inputs], fillvalue=1):
        not_broadcast = [length for length in lengths if example(length) != 1]
        for length in not_broadcast[1:]:
            operation.require_equal(not_broadcast[0], length)


def pointwise(operation: GraphOp) -> Computed:
    name = operation.op.type
    # Otherwise operands that do not broadcast give a single boolean.
    operation.require(operation.attribute("incompatible_shape_error", True))
    operation.require(name != "Bitcast" or operation.dtype.size == operation.inputs[0].dtype.size)
    _require_agreement(operation)
    traits = rules.Elementwise.named(_SAME_DOMAIN_AS.get(name, name.lower()))
    if name in _KEEP_ZEROS:
        traits = replace(traits, keeps_zeros=True)
    function = _add_to_channels if _adds_to_channels(operation) else RawOp(operation.op).first
    return operation.builder.pointwise(traits, function, operation.inputs, operation.dtype)


def _adds_to_channels(operation: GraphOp) -> bool:
    """As BatchNorm does. On a CPU, `BiasAdd` and its gradient take half the time of an addition that broadcasts."""
    if operation.op.type != "AddV2" or not operation.dtype.is_floating:
        return False
    x, vector = operation.inputs
    is_vector = vector.shared and 0 < vector.rank <= x.rank and product(vector.shape[:-1]) == 1
    return bool(is_vector and 1 < x.rank < 5 and x.shape[-1] == vector.shape[-1])


def _add_to_channels(x: Tensor, vector: Tensor) -> Tensor:
    return tf.nn.bias_add(x, tf.reshape(vector, [-1]))


READERS.update(dict.fromkeys(POINTWISE, pointwise))


@reads("AddN")
def add_all(operation: GraphOp) -> Computed:
    return operation.builder.pointwise("add", lambda first, *rest: sum(rest, first), operation.inputs)


@reads("Select")
def select(operation: GraphOp) -> Computed:
    """A condition with one axis chooses along the first."""
    condition, chosen, other = operation.inputs
    if 0 < condition.rank < chosen.rank:
        condition = operation.reshape(condition, [*condition.shape, *[1] * (chosen.rank - 1)])
    return operation.builder.pointwise("where", tf.where, [condition, chosen, other], operation.dtype)


@reads("BiasAdd")
def add_bias(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    bias = operation.tensor(1)
    axis = 1 if operation.attribute("data_format") == "NCHW" else x.rank - 1
    operation.require_equal(x.shape[axis], bias.shape[0])
    if axis != x.rank - 1:
        bias = along_axis(operation, bias, axis, x.rank)
    elif bias.shared:
        # In this form TensorFlow fuses it with a convolution or a product.
        return operation.builder.pointwise("add", tf.nn.bias_add, [x, bias])
    return operation.builder.pointwise("add", tf.add, [x, bias])


def along_axis(operation: GraphOp, vector: Computed, axis: int, rank: int) -> Computed:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    shape = [*vector.shape, *[1] * (rank - axis - 1)]
    if not vector.shared:
        return operation.reshape(vector, shape)

    def reshaped(tensor: Tensor) -> list[Tensor]:
        return [tf.reshape(tensor, shape)]

    (result,) = operation.builder.shared(reshaped, [vector], [(shape, vector.dtype)])
    return result


@reads("MatrixBandPart")
def band(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    # A negative number keeps that whole triangle.
    (below,) = operation.lengths(1)
    (above,) = operation.lengths(2)
    if operation.at_least(below, 0):
        x = operation.builder.apply(rules.triangle, x, -below, upper=True)
    if operation.at_least(above, 0):
        x = operation.builder.apply(rules.triangle, x, above, upper=False)
    return x


@reads("MatrixDiagV3")
def diagonal_matrix(operation: GraphOp) -> Computed:
    """As in `tf.eye`."""
    builder = operation.builder
    x = operation.tensor(0)
    is_main_diagonal = operation.lengths(1) == [0]
    is_square = operation.lengths(2) == operation.lengths(3) == [-1]
    operation.require(is_main_diagonal and is_square)
    size = x.shape[-1]
    is_diagonal = builder.apply(rules.identity_matrix, size, size, dtype=tf.bool)
    operands = [is_diagonal, builder.apply(rules.unsqueeze, x, x.rank), operation.inputs[4]]
    return builder.pointwise("where", tf.where, operands, x.dtype)


@reads("MatrixSetDiagV3")
def set_diagonal(operation: GraphOp) -> Computed:
    builder = operation.builder
    x = operation.tensor(0)
    diagonal = operation.tensor(1)
    operation.require(operation.lengths(2) == [0])
    height, width = x.shape[-2:]
    diagonal = builder.apply(
        rules.pad, diagonal, {diagonal.rank - 1: (0, height - diagonal.shape[-1])}, "constant"
    )
    diagonal = builder.conform(diagonal, [*diagonal.shape[:-1], height])
    is_diagonal = builder.apply(rules.identity_matrix, height, width, dtype=tf.bool)
    operands = [is_diagonal, builder.apply(rules.unsqueeze, diagonal, diagonal.rank), x]
    return builder.pointwise("where", tf.where, operands, x.dtype)
