"""A collated batch as arrays that `jit` accepts, with no value changed on the way."""

from typing import Any

import jax
import numpy as np

from anybatch._backends import narrow_for_jax
from anybatch._collate import Collator, Drop, Field, Keep, SampleOrigin, describe
from anybatch._core import BatchError, Path, format_path, map_leaves


def to_jax(result: Any, collator: Collator) -> Any:
    """Run in the main process: a worker must not start a JAX backend, and does not inherit the x64 flag."""

    def place(path: Path, value: Any) -> Any:
        field = Field(path, [], None, SampleOrigin((), None), rules=collator._rules)
        if isinstance(value, np.ndarray):
            try:
                return jax.device_put(narrow_for_jax(np.asarray(value), repr(format_path(path))))
            except ValueError as error:
                raise BatchError(
                    f"Cannot batch {format_path(path)!r}: {error}.\n"
                    f"Turn that on, or keep the field out of JAX:\n{field.fix(Keep())}"
                ) from error
        if not isinstance(collator._rules.layout(path), Keep):
            example = (
                next((item for item in value if item is not None), None) if type(value) is list else value
            )
            raise BatchError(
                f"Cannot batch {format_path(path)!r} for jit, which takes only arrays: it holds {describe(example)}.\n"
                f"Leave it out:\n{field.fix(Drop())}\n"
                f"Or keep it as a list, and take it out of the batch before jit:\n{field.fix(Keep())}"
            )
        return value

    if result is None or isinstance(collator._rules.layout(()), Keep):
        return result
    if not collator.with_sizes:
        return map_leaves(place, result)
    batch, sizes = result
    return map_leaves(place, batch), {name: place((name,), table) for name, table in sizes.items()}
