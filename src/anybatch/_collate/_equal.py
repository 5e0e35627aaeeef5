"""A shortcut for small samples of equal shape, where reading and planning would cost more than the copy.

It gives up on anything that is not plain, and leaves every error to the general path.
"""

from collections.abc import Mapping
from typing import Any

from anybatch._backends import Backend, backend_of, get_backend
from anybatch._collate._context import Allocator
from anybatch._collate._numbers import to_array
from anybatch._collate._rules import Hint
from anybatch._core import Path

# Up to this size malloc reuses its pages. Beyond it the general path is quicker, since it asks for huge ones.
_LIMIT = 32 << 20
_DEPTH = 4


class _NotPlain(Exception):
    pass


def stack_equal(
    samples: list[Any], framework: str | None, hints: Mapping[Path, Hint], allocator: Allocator
) -> Any | None:
    """The batch that a collator without layouts would give, or None."""
    first = samples[0] if samples else None
    for _ in range(_DEPTH):
        if type(first) in (tuple, dict) and first:
            first = next(iter(first.values() if isinstance(first, dict) else first))
    backend = get_backend(framework) if framework else backend_of(first)
    if backend is None or not backend.stacks_plain:
        return None
    paths: list[Path] = []
    try:
        batch = _stack(samples, backend, allocator, (), paths)
    except (_NotPlain, KeyError, ValueError):
        return None
    # A probe may know of keys that these samples lack, or of floats where they have whole numbers.
    if hints and (hints.keys() != set(paths) or any(hint.dtype == "float64" for hint in hints.values())):
        return None
    return batch


def _stack(values: Any, backend: Backend, allocator: Allocator, path: Path, paths: list[Path]) -> Any:
    first = values[0]
    kind = type(first)
    if list(map(type, values)).count(kind) < len(values) or len(path) > _DEPTH:
        raise _NotPlain
    if kind is tuple:
        return tuple(
            [
                _stack(c, backend, allocator, (*path, at), paths)
                for at, c in enumerate(zip(*values, strict=True))
            ]
        )
    if kind is dict and len(set(map(len, values))) == 1:
        return {
            key: _stack([v[key] for v in values], backend, allocator, (*path, key), paths) for key in first
        }
    paths.append(path)
    if kind is int or kind is float or kind is bool:
        return allocator.adopt(backend.from_numpy(to_array(values)), backend)
    if kind is str:
        return list(values)
    if (stacked := backend.stack_plain(values, _LIMIT)) is None:
        raise _NotPlain
    return allocator.adopt(stacked, backend)
