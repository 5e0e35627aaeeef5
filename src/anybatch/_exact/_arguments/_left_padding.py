"""Moving left padding to the end of a batch's axes, where sizes and padded lengths may be traced.

    values  [0 0 a b]    start 2    index [2 3 0 1]    result  [a b 0 0]

Each row is rolled. That permutes the elements, so gradients find their way back.
"""

import numpy as np

from anybatch._core import Array, Path, dtype_name
from anybatch._exact._arguments._containers import ArrayConventions
from anybatch._exact._arguments._given_sizes import GivenSizes
from anybatch._exact._arguments._tables import checked_starts, is_table_for, wrong_left_padding
from anybatch._exact._ir import Tensor


def known_starts(
    conventions: ArrayConventions, sizes: GivenSizes, path: Path, table: Array | Tensor
) -> Array | None:
    """Where each sample starts along each axis, checked, if all that decides it is known on the host."""
    left_padding = _as_flag(conventions, sizes.left_padding[path])
    shape = conventions.shape(sizes.tables[path].tensor)
    if not isinstance(table, np.ndarray) or conventions.is_traced(left_padding):
        return None
    if left_padding is True and None in shape[1:]:
        return None
    return checked_starts(sizes, path, table, left_padding)


def moved_by_known_starts(conventions: ArrayConventions, batch: Tensor, starts: Array) -> Tensor:
    arrays = conventions.arrays
    for column in np.flatnonzero(starts.any(axis=0)).tolist():
        batch = _rolled(conventions, batch, column + 1, arrays.asarray(starts[:, column], arrays.index_dtype))
    return batch


def moved_by_traced_starts(
    conventions: ArrayConventions, sizes: GivenSizes, path: Path, batch: Tensor, table: Array | Tensor
) -> Tensor:
    arrays = conventions.arrays
    left_padding = _as_flag(conventions, sizes.left_padding[path])
    if left_padding is False:
        return batch
    shape = conventions.shape(batch)
    is_traced_flag = _is_flag_array(conventions, left_padding)
    if left_padding is True or is_traced_flag:
        table = arrays.asarray(table, arrays.index_dtype)
        for axis in range(1, len(shape)):
            full = arrays.asarray(arrays.shape(batch)[axis], arrays.index_dtype)
            starts = full - table[:, axis - 1]
            if is_traced_flag:
                starts = starts * arrays.cast(left_padding, arrays.index_dtype)
            batch = _rolled(conventions, batch, axis, starts)
        return batch

    given = conventions.as_table(left_padding)
    if given is not None and len(shape) == 2 and len(conventions.shape(given)) == 1:
        given = arrays.reshape(given, (-1, 1))
    if given is None or not is_table_for(conventions.shape(given), shape):
        raise wrong_left_padding(left_padding, (shape[0], len(shape) - 1), sizes.name(path))
    for axis in range(1, len(shape)):
        batch = _rolled(conventions, batch, axis, given[:, axis - 1])
    return batch


def _as_flag(conventions: ArrayConventions, left_padding: object) -> object:
    """True or False in place of an array that holds one of them, as after a move to a device."""
    if _is_flag_array(conventions, left_padding) and not conventions.is_traced(left_padding):
        return bool(conventions.read(left_padding))
    return left_padding


def _is_flag_array(conventions: ArrayConventions, value: Tensor) -> bool:
    if not conventions.is_tensor(value) or conventions.shape(value):
        return False
    return dtype_name(value.dtype) == "bool"


def _rolled(conventions: ArrayConventions, batch: Tensor, axis: int, starts: Tensor) -> Tensor:
    arrays = conventions.arrays
    shape = conventions.shape(batch)
    if 0 in shape:
        return batch
    full = arrays.shape(batch)[axis]
    sources = arrays.arange(full)[None, :] + arrays.cast(starts, arrays.index_dtype)[:, None]
    sources = arrays.elementwise("remainder", sources, arrays.asarray(full, arrays.index_dtype))
    return arrays.take_each(batch, sources, axis)
