"""A shortcut for small samples of equal shape, where reading and planning would cost more than the copy.

It takes dicts and tuples of arrays, numbers and strings, and calls the framework's own `stack`. It gives up on
anything else, and leaves every error to the general path.
"""

from collections.abc import Mapping

from anybatch._backends import Backend, backend_of, get_backend
from anybatch._collate._rules import FieldHint
from anybatch._collate._values import numbers_to_array
from anybatch._collate._write import Allocator
from anybatch._core import Path, Tree

# Up to this size malloc reuses its pages. Beyond it the general path is quicker, since it asks for huge ones.
_MAX_BYTES = 32 << 20
_MAX_DEPTH = 4


class _NotPlain(Exception):
    """The samples need the general path."""


def stack_equal_shapes(
    samples: list[Tree], framework: str | None, hints: Mapping[Path, FieldHint], allocator: Allocator
) -> Tree | None:
    """The batch that a collator without layouts would give, or None."""
    if not samples:
        return None
    # The first field decides the framework.
    first = samples[0]
    for _ in range(_MAX_DEPTH):
        if type(first) is dict and first:
            first = next(iter(first.values()))
        elif type(first) is tuple and first:
            first = first[0]
        else:
            break
    backend = get_backend(framework) if framework else backend_of(first)
    if backend is None or not backend.stacks_plain:
        return None
    paths: list[Path] = []
    try:
        batch = _stack(samples, backend, allocator, (), paths)
    except (_NotPlain, KeyError, ValueError):
        return None
    # The hints may know of keys that these samples lack, or of floats where they have whole numbers.
    if hints and (hints.keys() != set(paths) or any(hint.dtype == "float64" for hint in hints.values())):
        return None
    return batch


def _stack(values: Tree, backend: Backend, allocator: Allocator, path: Path, paths: list[Path]) -> Tree:
    """The batch of one value from each sample. Appends the path of each field to `paths`."""
    first = values[0]
    kind = type(first)
    if list(map(type, values)).count(kind) < len(values) or len(path) > _MAX_DEPTH:
        raise _NotPlain
    if kind is tuple:
        entries = []
        for position, column in enumerate(zip(*values, strict=True)):
            entries.append(_stack(column, backend, allocator, (*path, position), paths))
        return tuple(entries)
    if kind is dict and len(set(map(len, values))) == 1:
        items = {}
        for key in first:
            items[key] = _stack([value[key] for value in values], backend, allocator, (*path, key), paths)
        return items

    paths.append(path)
    if kind is int or kind is float or kind is bool:
        return allocator.adopt(backend.from_numpy(numbers_to_array(values)), backend)
    if kind is str:
        return list(values)
    stacked = backend.stack_plain(values, _MAX_BYTES)
    if stacked is None:
        raise _NotPlain
    return allocator.adopt(stacked, backend)
