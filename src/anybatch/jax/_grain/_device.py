"""A collated batch as arrays that `jit` accepts, with no value changed on the way."""

import jax
import numpy as np

from anybatch._backends import narrow_for_jax
from anybatch._collate import Collator, Drop, Field, Keep, Layout, SampleOrigin, describe_value
from anybatch._core import BatchError, Path, Tree, format_path, map_leaves


def to_jax(result: Tree, collator: Collator) -> Tree:
    """Call this in the main process: a worker must not start a JAX backend, and does not inherit the x64 flag."""
    rules = collator._rules

    def fix(path: Path, layout: Layout) -> str:
        return Field(path, [], None, SampleOrigin((), None), rules=rules).fix(layout)

    def to_device(path: Path, value: object) -> object:
        if isinstance(value, np.ndarray):
            try:
                return jax.device_put(narrow_for_jax(np.asarray(value), repr(format_path(path))))
            except ValueError as error:
                raise BatchError(
                    f"Cannot batch {format_path(path)!r}: {error}.\n"
                    f"Turn that on, or keep the field out of JAX:\n{fix(path, Keep())}"
                ) from error
        if isinstance(rules.layout(path), Keep):
            return value
        raise BatchError(
            f"Cannot batch {format_path(path)!r} for jit, which takes only arrays: "
            f"it holds {describe_value(_example_of(value))}.\n"
            f"Leave it out:\n{fix(path, Drop())}\n"
            f"Or keep it as a list, and take it out of the batch before jit:\n{fix(path, Keep())}"
        )

    if result is None or isinstance(rules.layout(()), Keep):
        return result
    if not collator.with_sizes:
        return map_leaves(to_device, result)
    batch, sizes = result
    return map_leaves(to_device, batch), {name: to_device((name,), table) for name, table in sizes.items()}


def _example_of(kept: object) -> object:
    """One sample's value, from a list of all of them."""
    if type(kept) is not list:
        return kept
    for value in kept:
        if value is not None:
            return value
    return None
