"""Checking tables of sizes and of left padding against the shape of their tensor."""

import numpy as np

from anybatch._collate import LEFT_PADDING
from anybatch._core import Array, BatchError, Path, first_few
from anybatch._exact._arguments._conventions import Shape
from anybatch._exact._arguments._given_sizes import PAD_FIX, USAGE, GivenSizes

_ANY_LENGTH = np.iinfo(np.int64).max


def checked_shapes(sizes: GivenSizes, path: Path) -> Array:
    """The int64 `[B, ndim]` shapes of the samples of the tensor at `path`."""
    entry = sizes.tables[path]
    name = sizes.name(path)
    shape = sizes.conventions.shape(entry.tensor)
    given = sizes.conventions.integers(entry.value)
    if given is None:
        raise not_a_table(entry.value, name)
    table = _as_columns(given, shape)
    if not is_table_for(table.shape, shape):
        raise wrong_table_shape(given.shape, shape, name, is_packed=_adds_up_to(table, shape))
    # Read as unsigned, a negative size is too large.
    misfits = table.view(np.uint64) > _padded_lengths(shape).view(np.uint64)
    if misfits.any():
        raise BatchError(
            f"These sizes do not fit {name}, whose samples are padded to {shape[1:]}:"
            f"{_listed(table, misfits)}\n{USAGE}"
        )
    return table


def checked_starts(sizes: GivenSizes, path: Path, shapes: Array, left_padding: object) -> Array:
    """Where each sample starts along each axis. `left_padding` is that table, or True for all the padding."""
    name = sizes.name(path)
    shape = sizes.conventions.shape(sizes.tables[path].tensor)
    room = _padded_lengths(shape) - shapes
    if isinstance(left_padding, bool):
        starts: Array = room * left_padding
        return starts
    given = sizes.conventions.integers(left_padding)
    if given is None or _as_columns(given, shape).shape != shapes.shape:
        raise wrong_left_padding(left_padding, shapes.shape, name)
    starts = given.reshape(shapes.shape)
    misfits = (starts < 0) | (starts > room)
    if misfits.any():
        raise BatchError(
            f"After this {LEFT_PADDING}, samples do not fit {name}, which is padded to "
            f"{shape[1:]}:{_listed(starts, misfits)}\n"
            "If all its padding is on the left, give True in place of that table."
        )
    return starts


def is_table_for(table_shape: Shape, shape: Shape) -> bool:
    """Whether a table can have a row for each sample of a batch of this shape, and a column for each other axis."""
    if len(table_shape) != 2:
        return False
    return may_be_equal(table_shape[0], shape[0]) and may_be_equal(table_shape[1], len(shape) - 1)


def may_be_equal(first: int | None, second: int | None) -> bool:
    return first is None or second is None or first == second


def not_a_table(value: object, name: str) -> BatchError:
    return BatchError(f"The sizes of {name} must be a table of integers, not {value!r:.80}.\n{USAGE}")


def wrong_table_shape(given: Shape, shape: Shape, name: str, *, is_packed: bool = False) -> BatchError:
    advice = USAGE
    if is_packed:
        advice = f"If {name} is packed, pad it instead:\n{PAD_FIX}"
    return BatchError(
        f"As {name} has shape {shape}, its sizes need shape {(shape[0], len(shape) - 1)}: the "
        f"whole shape of each sample. They have shape {given}.\n{advice}"
    )


def wrong_left_padding(left_padding: object, table_shape: Shape, name: str) -> BatchError:
    return BatchError(
        f"The {LEFT_PADDING} of {name} must be True, False, or a table of integers of shape "
        f"{table_shape}, not {left_padding!r:.80}."
    )


def left_padding_without_sizes(name: str) -> BatchError:
    return BatchError(f"sizes gives the left padding of {name}, but not its sizes.\n{USAGE}")


def _padded_lengths(shape: Shape) -> Array:
    """Any size fits a length that a trace leaves open."""
    lengths = [_ANY_LENGTH if length is None else length for length in shape[1:]]
    return np.array(lengths, np.int64)


def _listed(table: Array, misfits: Array) -> str:
    rows = np.flatnonzero(misfits.any(axis=1))
    return first_few([f"\n  batch item {row}: {tuple(table[row].tolist())}" for row in rows])


def _as_columns(table: Array, shape: Shape) -> Array:
    """Samples with one axis may give their lengths as `[B]`."""
    if table.ndim == 1 and len(shape) == 2:
        return table[:, None]
    return table


def _adds_up_to(table: Array, shape: Shape) -> bool:
    """Whether samples of these shapes can have been packed into an array of this shape."""
    if table.ndim != 2 or not table.size or None in shape:
        return False
    largest = table.max(axis=0)
    if table.shape[1] == len(shape) - 1:
        # Packed rows are fewer than their samples, and longer than any.
        return bool(len(table) > shape[0] and table.prod(axis=1).sum() <= np.prod(shape))
    if table.shape[1] != len(shape):
        return False
    for axis, total in enumerate(table.sum(axis=0)):
        others_agree = np.array_equal(np.delete(largest, axis), np.delete(shape, axis))
        if others_agree and total <= shape[axis]:
            return True
    return False
