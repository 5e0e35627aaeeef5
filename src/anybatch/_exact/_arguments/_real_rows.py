"""The keyword `real_rows`, which says which rows of size 0 hold a sample.

Sizes alone cannot always say that. A filler row has 0 for all its sizes, and so has an empty list of tokens:

    sizes        [3]      [0]      [0]
    real_rows    True     True     False      a sample, an empty sample and a filler

A row that has a size always runs, whatever its flag. A rank that has no sample left repeats one in such a row.
"""

import numpy as np

from anybatch._core import Array, BatchError
from anybatch._exact._arguments._containers import ArrayConventions
from anybatch._exact._arguments._tables import may_be_equal
from anybatch._exact._ir import Tensor

REAL_ROWS = "real_rows"


def checked_real_rows(given: Tensor, rows: int | None, conventions: ArrayConventions) -> Array | Tensor:
    """A boolean for each row, or one for all. It is a NumPy array unless it is traced."""
    if conventions.is_traced(given):
        flags = conventions.arrays.asarray(given)
        is_boolean = conventions.arrays.category(flags.dtype) == "bool"
    else:
        flags = np.asarray(conventions.read_table(given) if conventions.is_tensor(given) else given)
        is_boolean = flags.dtype == bool
    shape = conventions.shape(flags)
    is_one_for_each = len(shape) == 1 and may_be_equal(shape[0], rows)
    if not is_boolean or not (shape == () or is_one_for_each):
        raise BatchError(
            f"{REAL_ROWS} takes the batch's `real` flags, one boolean for each row, or True if no row is a filler. "
            f"It has shape {shape} and type {flags.dtype}, in a batch of {rows}."
        )
    return flags
