"""Samples into batches and batches into results, on the host.

On a device, each new shape of a slice would be one more compilation in JAX, and one more kernel anywhere.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate import LEFT_PADDING
from anybatch._core import Array, Path, Tree, is_number
from anybatch._exact._arguments import SHARED
from anybatch._exact._ir import Tensor
from anybatch._exact._predict._items import MODEL_IO
from anybatch._exact._traced import BatchOutput

_NUMBER_DTYPES = "biufcV"


class HostArray:
    """An array's values on the host. They are raw bits if NumPy lacks the dtype."""

    __slots__ = ("dtype", "values")

    def __init__(self, values: Array, dtype: str) -> None:
        self.values = values
        self.dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def on_host(array: Tensor) -> HostArray | None:
    """None for anything but an array of numbers, of any framework."""
    backend = backend_of(array)
    if backend is None or isinstance(array, np.generic):
        return None
    dtype = backend.dtype_name(array)
    if dtype == "object":
        return None
    values = backend.to_numpy(array)
    if values.dtype.kind not in _NUMBER_DTYPES:
        return None
    return HostArray(values, dtype)


def as_data(value: object) -> object:
    """An array, a number or a list of numbers as a `HostArray`. Anything else stays as it is."""
    if isinstance(value, np.generic):
        return on_host(np.asarray(value)) or value
    if is_number(value) or isinstance(value, list):
        values = np.array(value)
        if values.dtype == np.float64:
            values = values.astype(np.float32)
        return on_host(values) or value
    return on_host(value) or value


def pad(samples: Sequence[HostArray], shape: Sequence[int], rows: int) -> tuple[HostArray, Array]:
    """A batch with zeros in its padding, and its sizes. Rows beyond the samples are fillers, of size 0."""
    values = np.zeros((rows, *shape), samples[0].values.dtype)
    sizes = np.zeros((rows, len(shape)), np.int64)
    for row, sample in enumerate(samples):
        region: list[int | slice] = [row, *map(slice, sample.shape)]
        values[tuple(region)] = sample.values
        sizes[row] = sample.shape
    return HostArray(values, samples[0].dtype), sizes


def own_part(batch: Array, output: BatchOutput, row: int, *, keep_batch_axis: bool) -> Array:
    """A copy of one sample's part of an output, whose values are `batch`."""
    if output.axis is not None:
        batch = batch[output.index_of(row, keep_batch_axis=keep_batch_axis)]
    return np.array(batch, order="C")


def sizes_by_path(
    args: tuple[Tree, ...], kwargs: dict[str, Tree], tables: Mapping[int, Array]
) -> dict[Path, object]:
    """The `sizes` of a call of `exact`. `tables` has those of the batches, by the id of each."""
    root: Tree = kwargs or args
    if len(args) == 1:
        root = args[0]
    sizes: dict[Path, object] = {}

    def add(node: Tree, path: Path) -> None:
        if id(node) in tables:
            sizes[path] = None
            if tables[id(node)].shape[1]:
                sizes[path] = tables[id(node)]
                sizes[(*path, LEFT_PADDING)] = False
        elif not any(id(leaf) in tables for _, leaf in MODEL_IO.leaves_with_paths(node)):
            # It is the same in every sample of the batch, even if it is a list as long as the batch.
            sizes[path] = SHARED
        else:
            for key, item in (MODEL_IO.children(node) or {}).items():
                add(item, (*path, key))

    add(root, ())
    return sizes
