"""An array of the batch that is planned but not yet allocated."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

from anybatch._backends import Shape
from anybatch._collate._column import Column
from anybatch._collate._layouts import Keep, Pack
from anybatch._collate._memory_limit import memory_limit
from anybatch._core import Array, dtype_kind, storage_dtype


@dataclass(slots=True)
class Output:
    column: Column | None
    """The field that it comes from or describes."""
    shape: Shape
    dtype: str
    write: Callable[[Any], Any]
    """Writes every element of the array it is given."""
    native: bool = False
    """If so, `write` takes None and returns an array of the column's own library."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * storage_dtype(self.dtype).itemsize


def ready(column: Column | None, array: Array) -> Output:
    """The output for a small array that is already computed."""
    return Output(column, array.shape, array.dtype.name, lambda out: out.__setitem__(..., array))


def check_memory(outputs: list[Output]) -> None:
    """Refuse a batch that cannot fit, since the kernel would grant it and then kill the process."""
    total = sum([output.nbytes for output in outputs])
    if total < 1 << 28 or total <= memory_limit():
        return
    largest = max(outputs, key=lambda output: output.nbytes)
    column = largest.column
    assert column is not None
    seen, shapes = column.seen(), column.shapes
    lengths = [axis for axis in zip(*shapes) if min(axis) < max(axis)]
    blamed = {axis.index(max(axis)) for axis in lengths} or {0}
    problem = (
        f"the batch {tuple(largest.shape)} would take {total / 1e9:,.1f} GB, "
        f"and there are {memory_limit() / 1e9:,.1f} GB of memory; these samples set its size"
    )
    ragged = [at for at, axis in enumerate(zip(*shapes)) if min(axis) < max(axis)]
    # Integers may be indices, which packing would leave pointing into another sample.
    layout = (
        Pack(axis=ragged[0], offsets="offsets")
        if len(ragged) == 1 and dtype_kind(column.dtype) == "f"
        else Keep()
    )
    advice = f"Resize or leave out such samples, plan batches with a budget, or do not pad:\n{column.field.fix(layout)}"
    raise column.field.fault(
        problem, [t if at in blamed else "" for at, t in enumerate(seen)], advice, odd=True
    )
