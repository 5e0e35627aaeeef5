"""Maps each of Paddle's operations to the rules that all frameworks share. There is one module for each family.

To support another operation:

1. Find its name and arguments. `exact(model, strict=True)` names the operation that has no rule, and
   `paddle/include/paddle/phi/api/include/api.h` declares its arguments.
2. Write a function in the family's module, and register it with `@reads`. It applies rules from `anybatch._exact`,
   and calls `require` for what it does not cover:

       @reads("flip")
       def flip(builder, operation):
           x = operation["x"]
           return builder.apply(rules.flip, x, operation.axes("axis", x.rank))

3. Add a case to tests/paddle_exact/test_operations.py, which compares it with a loop over the samples.

`_dispatch` chooses how an operation is lowered, `_table` holds the registry, `_numbers` computes with sizes, and
`_eager_call` turns an operation back into a call of Paddle's eager function.
"""

from anybatch.paddle._exact._operations import (  # noqa: F401  They register their readers.
    _creation,
    _normalisation,
    _products,
    _reductions,
    _shapes,
    _windows,
)
from anybatch.paddle._exact._operations._dispatch import lower_operation
from anybatch.paddle._exact._operations._indexing import OutOfBounds, read_index, write_index
from anybatch.paddle._exact._operations._operators import (
    ARITHMETIC,
    COMPARISONS,
    PythonOperator,
    lower_operator,
)
from anybatch.paddle._exact._operations._pointwise import detached
from anybatch.paddle._exact._operations._table import READERS, PirOperation, ResultType

__all__ = [
    "ARITHMETIC",
    "COMPARISONS",
    "READERS",
    "OutOfBounds",
    "PirOperation",
    "PythonOperator",
    "ResultType",
    "detached",
    "lower_operation",
    "lower_operator",
    "read_index",
    "write_index",
]
