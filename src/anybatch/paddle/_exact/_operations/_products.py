"""Matrix products, recurrent layers and losses."""

from anybatch._exact import rules
from anybatch.paddle._exact._operations._eager_call import eager_call_of
from anybatch.paddle._exact._operations._pointwise import binary, scaled
from anybatch.paddle._exact._operations._table import (
    Builder,
    Computed,
    Operand,
    PirOperation,
    Tensor,
    other_axes,
    reads,
    require,
)


def _transposed(builder: Builder, x: Operand) -> Operand:
    if x.rank < 2:
        return x
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    if not x.shared:
        return builder.apply(rules.permute, x, order)
    result = [x.shape[axis] for axis in order], x.dtype
    return builder.shared(lambda tensor: [tensor.transpose(order)], [x], [result])[0]


def _product(builder: Builder, a: Operand, b: Operand) -> Operand:
    if a.shared and b.shared:
        # The rule needs a factor that has the samples' axis.
        a = builder.apply(rules.reshape, a, a.shape)
    return builder.apply(rules.matmul, a, b)


@reads("matmul bmm mv")
def matmul(builder: Builder, operation: PirOperation) -> Operand:
    a = operation["x"]
    b = operation["vec" if operation.name == "mv" else "y"]
    if operation.arguments.get("transpose_x"):
        a = _transposed(builder, a)
    if operation.arguments.get("transpose_y"):
        b = _transposed(builder, b)
    return _product(builder, a, b)


@reads("linear_v2")
def linear(builder: Builder, operation: PirOperation) -> Operand:
    weight = operation["weight"]
    if operation["transpose_weight"]:
        weight = _transposed(builder, weight)
    return binary(builder, "add", _product(builder, operation["input"], weight), operation["bias"])


@reads("addmm baddbmm")
def product_and_sum(builder: Builder, operation: PirOperation) -> Operand:
    require(operation["beta"] != 0)
    product = scaled(builder, _product(builder, operation["x"], operation["y"]), operation["alpha"])
    return binary(builder, "add", product, scaled(builder, operation["input"], operation["beta"]))


@reads("dot")
def dot(builder: Builder, operation: PirOperation) -> Operand:
    return builder.apply(rules.einsum, "...i,...i->...", [operation["x"], operation["y"]])


@reads("einsum")
def einsum(builder: Builder, operation: PirOperation) -> Operand:
    return builder.apply(rules.einsum, operation["equation"], operation["x"])


@reads("rnn")
def recurrent(builder: Builder, operation: PirOperation) -> tuple[Computed, None, list[Computed]]:
    """The outputs, the state of its dropout, and the last states."""
    x = operation["x"]
    states = list(operation["pre_state"])
    count = len(states)
    if operation["sequence_length"] is not None:
        # The rule takes a number for each sequence as one more state.
        states.append(builder.apply(rules.reshape, operation["sequence_length"], [1, -1, 1]))
    names = "dropout_prob", "is_bidirec", "input_size", "hidden_size", "num_layers", "mode", "seed", "is_test"
    width = operation["hidden_size"] * (2 if operation["is_bidirec"] else 1)
    output, *last = builder.apply_several(
        rules.recurrent,
        [operand.dtype for operand in (x, *states)],
        x,
        states,
        operation["weight_list"],
        batch_first=False,
        settings=[operation["dropout_state_in"], [operation[name] for name in names]],
        outcome_shape=(1, 1, width),
    )
    return output, None, last[:count]


@reads("cross_entropy_with_softmax")
def cross_entropy(builder: Builder, operation: PirOperation) -> tuple[Computed, ...]:
    """The probabilities and the losses. Paddle's function runs with the classes last."""
    logits = operation["input"]
    labels = operation["label"]
    require(logits.rank == labels.rank)
    axis = operation.axis("axis", logits.rank)
    order = [*other_axes(logits.rank, [axis]), axis]
    back = [order.index(position) for position in range(logits.rank)]
    operands = [builder.apply(rules.permute, x, order) for x in (logits, labels)]
    function, _ = eager_call_of(
        PirOperation(operation.name, {**operation.arguments, "axis": -1}, operation.results)
    )

    def on_rows(tensors: list[Tensor], shapes: object) -> list[Tensor]:
        results = function.listed(*[x.reshape([-1, x.shape[-1]]) for x in tensors])
        return [x.reshape([*tensors[0].shape[:-1], -1]) for x in results]

    inner = [[logits.shape[axis]], [1]]
    dtypes = [logits.dtype] * 2
    results = builder.apply_several(
        rules.each_position, dtypes, operands, logits.rank - 1, inner, function=on_rows
    )
    return tuple(builder.apply(rules.permute, x, back) for x in results)


@reads("bce_loss huber_loss log_loss sigmoid_cross_entropy_with_logits")
def loss_of_each_element(builder: Builder, operation: PirOperation) -> Operand:
    require(not operation.arguments.get("normalize") and operation.arguments.get("pos_weight") is None)
    function, operands = eager_call_of(operation)
    require(not any(x.shared for x in operands))
    traits = rules.Elementwise(safe=0.5)
    return builder.pointwise(traits, lambda *tensors: function.listed(*tensors)[0], operands)
