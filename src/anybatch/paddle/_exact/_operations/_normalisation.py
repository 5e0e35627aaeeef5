"""Batch, layer, group and instance normalisation."""

from anybatch._exact import Unsupported, rules
from anybatch.paddle._exact._operations._shapes import channels_first, in_layout
from anybatch.paddle._exact._operations._table import Builder, Operand, PirOperation, reads, require
from anybatch.paddle._exact._pir import is_one_of_several_ranks


@reads("batch_norm batch_norm_ sync_batch_norm_", shared_too=True)
def batch_norm(builder: Builder, operation: PirOperation) -> Operand:
    layout = operation["data_format"]
    is_testing = operation["is_test"] and not operation["trainable_statistics"]
    training = not (is_testing or operation["use_global_stats"])
    if training and operation.name == "sync_batch_norm_" and is_one_of_several_ranks():
        raise Unsupported
    y = builder.apply(
        rules.batch_norm,
        channels_first(builder, operation["x"], layout),
        (operation["mean"], operation["variance"]),
        operation["scale"],
        operation["bias"],
        training=training,
        momentum=operation["momentum"],
        eps=operation["epsilon"],
    )
    return in_layout(builder, y, layout)


@reads("layer_norm")
def layer_norm(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    last = x.shape[operation["begin_norm_axis"] :]
    weights = operation["scale"], operation["bias"]
    require(len(last) == 1 or all(weight is None or weight.shared for weight in weights))
    if any(weight is not None for weight in weights):
        # Paddle's weights are flat, so they do not say how long each of the axes is.
        last = [builder.guards.example(length) for length in last]
    return builder.apply(rules.layer_norm, x, last, *weights, eps=operation["epsilon"])


@reads("group_norm instance_norm")
def group_norm(builder: Builder, operation: PirOperation) -> Operand:
    layout = operation.arguments.get("data_format", "NCHW")
    x = channels_first(builder, operation["x"], layout)
    require(x.rank > 2 or operation.name == "group_norm")
    groups = operation.arguments.get("groups") or builder.guards.example(x.shape[1])
    weights = operation["scale"], operation["bias"]
    y = builder.apply(rules.group_norm, x, groups, *weights, eps=operation["epsilon"])
    return in_layout(builder, y, layout)
