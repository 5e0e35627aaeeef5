"""The grouped product of a mixture of experts: runs of rows, each multiplied by its own expert's matrix.

Every sample has its own runs. The kernel sorts the real rows of all samples by expert and makes one grouped product,
so no weight is copied and no padding is multiplied.
"""

from typing import Any

from anybatch._exact._ir import OpCall, Value, lowering_rule, per_sample


@lowering_rule
def grouped_product(call: OpCall, x: Value, weight: Value, ends: Value, **options: Any) -> Value:
    """`x` is [rows, in], `weight` is [experts, in, out], and `ends` says where each expert's rows end."""
    tape = call.tape
    tape.require((x.rank, weight.rank, ends.rank) == (2, 3, 1))
    x = tape.fixed(x, [1])
    ends = tape.fixed(ends, [0])
    operands = tape.tensor(x, 1), per_sample(x.shape[0]), tape.weight(weight), tape.tensor(ends, 1)
    slot = tape.emit("grouped_product", call.function, *operands, **options)
    tape.multiplies(x.shape[0], *weight.shape[1:])
    return tape.value(slot, [x.shape[0], weight.shape[2]], 1, bounded=True)
