"""Finding the fields on which a framework's default collator would fail.

That collator walks the samples in step. It stacks arrays, and it transposes lists, so both must have equal shapes:

    >>> samples = [{"size": [2, 3], "words": ["a"]}, {"size": [4, 5], "words": ["b", "c"]}]
    >>> dict(failing_fields(samples))
    {('words',): [['a'], ['b', 'c']]}
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from anybatch._core import Path, Tree, check_depth, is_namedtuple, is_number, is_sequence, path_matches
from anybatch._run._order import SamplingOrder
from anybatch._sizes import load_sample, read_evenly_spaced

_PROBED_SAMPLES = 16


def columns(values: list[Tree]) -> dict[Hashable, list[Tree]]:
    """The values one level down, by key. It is empty unless the default collator would look into these values."""
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        by_key = {}
        for key in keys:
            by_key[key] = [value[key] if key in value else None for value in values]
        return by_key
    first = values[0]
    if all(is_sequence(value) and len(value) == len(first) for value in values):
        positions = first._fields if is_namedtuple(first) else range(len(first))
        return dict(zip(positions, map(list, zip(*values))))
    return {}


def failing_fields(
    values: list[Tree],
    path: Path = (),
    varying: frozenset[Path] = frozenset(),
    filled: Sequence[Path] = (),
    default_collate: Callable[[list[Tree]], Tree] | None = None,
) -> Iterator[tuple[Path, list[Tree]]]:
    """The fields that our collator must batch, each with its values.

    Args:
        values: The samples, or their values at `path`.
        varying: Fields that count as failing, because they fail in other batches.
        filled: The patterns of the fields that have a fill. A list among them counts as failing.
        default_collate: If given, it is tried on each field of equal shapes, to find types that it does not know.
    """
    check_depth(path)
    first = values[0]
    has_fill = isinstance(first, list) and any(path_matches(pattern, path) for pattern in filled)
    if path in varying or has_fill:
        yield path, values
        return

    by_key = columns(values)
    if by_key:
        for key, column in by_key.items():
            # The default collator takes its keys from the first sample.
            if not isinstance(first, Mapping) or key in first or (*path, key) in varying:
                yield from failing_fields(column, (*path, key), varying, filled, default_collate)
    elif not isinstance(first, (str, bytes)) and len(set(map(_stacking_key, values))) > 1:
        yield path, values
    elif default_collate is not None:
        try:
            default_collate(values)
        except TypeError:
            yield path, values


def _stacking_key(value: Tree) -> object:
    """What has to be equal for values to be stacked."""
    if is_number(value):
        return ()
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if is_sequence(value):
        return "sequence", len(value)
    return type(value)


def find_varying_fields(dataset: Any, order: SamplingOrder) -> frozenset[Path]:
    """The fields that fail in some batch, judged by a few samples."""
    batches = (
        _shuffled_batches(dataset) if order.mixes_freely else _sequential_batches(dataset, order.batch_size)
    )
    varying: set[Path] = set()
    for samples in batches:
        varying.update(path for path, _ in failing_fields(samples))
    return frozenset(varying)


def _shuffled_batches(dataset: Any) -> Iterator[list[Tree]]:
    samples = list(read_evenly_spaced(dataset, _PROBED_SAMPLES).values())
    # Each sample takes a turn at being the first, whose keys count.
    for start in range(len(samples)):
        yield samples[start:] + samples[:start]


def _sequential_batches(dataset: Any, batch_size: int) -> Iterator[list[Tree]]:
    """The beginnings of a few of the loader's real batches, spread over the dataset."""
    starts = range(0, len(dataset), batch_size)
    length = min(batch_size, _PROBED_SAMPLES // 2)
    step = math.ceil(len(starts) * length / _PROBED_SAMPLES)
    for start in starts[:: max(step, 1)]:
        indices = range(start, min(start + length, len(dataset)))
        # A sample that cannot be read is for the loader to report.
        with suppress(Exception):
            yield [load_sample(dataset, index, index) for index in indices]
