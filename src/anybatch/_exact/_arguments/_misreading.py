"""Two mistakes that sizes cannot show, but the contents of the tensors can.

A left-padded batch comes with its table of shapes alone, so its padding would be read as data. Or a mask comes
without sizes, so the model would get a mask that is longer than its sample. Both checks guess, and so they only
ever refuse. Each looks at a few elements first, and reads a whole tensor only if those are suspicious.
"""

from collections.abc import Hashable, Mapping
from itertools import combinations

import numpy as np

from anybatch._collate import LEFT_PADDING
from anybatch._core import Array, BatchError, Path, first_few
from anybatch._exact._arguments._conventions import Conventions
from anybatch._exact._arguments._given_sizes import GivenSizes
from anybatch._exact._ir import Tensor

_CHANCE = 1e-3
"""Left padding is refused only if real data would start with such runs less often than this."""
_CHANCE_FOR_FLOATS = 0.02
"""The chance of one repeat, for floats that never repeat in the data."""
_MASKED_SCORE = -1e4
"""An additive mask has this or less where it hides a position."""


def refuse_misread(
    sizes: GivenSizes,
    tables: Mapping[Path, Array],
    starts: Mapping[Path, Array],
    unsized: Mapping[Path, Tensor],
) -> None:
    """`tables` are the shapes of the tensors that have sizes, and `starts` the left padding that is known."""
    conventions = sizes.conventions
    for path in tables:
        if path not in starts:
            _refuse_if_left_mask(path, tables, starts, sizes)
    for path, shapes in tables.items():
        entry = sizes.tables[path]
        if path not in starts and _shows_left_padding(conventions, entry.tensor, shapes, path):
            raise _left_padded(path, shapes, sizes)
    for mask_path, mask in unsized.items():
        if len(conventions.shape(mask)) > 1:
            for path, shapes in tables.items():
                _refuse_if_mask(mask, mask_path, path, shapes, starts.get(path), sizes)


def _shows_left_padding(conventions: Conventions, tensor: Tensor, shapes: Array, path: Path) -> bool:
    """Look at one line of the sample with the most padding, and at the whole batch only if that is suspicious."""
    padding = conventions.shape(tensor)[1:] - shapes
    if not padding.size:
        return False
    row, column = divmod(int(padding.argmax()), padding.shape[1])
    if not shapes[row].all():
        # An empty sample is all padding, on either side.
        padding = padding * shapes.all(axis=1, keepdims=True)
        row, column = divmod(int(padding.argmax()), padding.shape[1])
    width = int(padding[row, column])
    if not width or not conventions.may_read(tensor, path):
        return False

    # The widest margin, on a line that meets the sample if it lies at the end of every axis.
    index: list[int | slice] = [row] + [-1] * padding.shape[1]
    index[column + 1] = slice(None)
    line = conventions.read(tensor, tuple(index))
    if width == 1:
        starts_with_fill = line[0] == 0
        ends_with_fill = line[-1] == 0
    else:
        starts_with_fill = _same(line[0], line[width - 1])
        ends_with_fill = _same(line[-1], line[-2]) and _same(line[-1], line[-width])
    if ends_with_fill or not starts_with_fill:
        return False
    return _is_left_padded(conventions.read(tensor), shapes, column)


def _same(first: complex, second: complex) -> bool:
    """Equality, for which NaN equals itself."""
    return first == second or (first != first and second != second)


def _equal(first: Array, second: Array) -> Array:
    equal: Array = (first == second) | ((first != first) & (second != second))
    return equal


def _is_left_padded(batch: Array, shapes: Array, column: int) -> bool:
    """Whether along one axis the samples start with as much fill as they have padding, and end with none."""
    full = batch.shape[column + 1]
    # Each sample as it would lie if it were padded on the left, as `[steps, features]`, and its padding.
    samples = []
    widths = []
    all_constant = True
    for row, shape in zip(batch, shapes.tolist()):
        if 0 in shape:
            continue
        width = full - shape[column]
        margin = np.moveaxis(row, column, 0)[:width]
        if not _equal(margin, margin[:1]).all():
            return False
        from_start = row[tuple(map(slice, shape))]
        all_constant = all_constant and bool(_equal(from_start, from_start.flat[0]).all())
        region = [slice(-length, None) for length in shape]
        region[column] = slice(None)
        samples.append(np.moveaxis(row[tuple(region)], column, 0).reshape(full, -1))
        widths.append(width)
    padded = [(sample, width) for sample, width in zip(samples, widths) if width]
    # Samples that are each one value start with a run of any length, whatever follows them.
    if all_constant or _ends_with_fill(padded):
        return False

    # A margin is one step repeated. The run is a step longer if the fill repeats the edge or is the first token.
    exact_runs = 0
    repeats = 0
    for sample, width in padded:
        if not _equal(sample[: width + 2], sample[:1]).all():
            exact_runs += 1
        repeats += width - 1
    if 2 * exact_runs <= len(padded):
        return False
    # Zeros are the usual fill, so even a margin of one step counts, unless every sample starts with them.
    margins_are_zeros = not any(sample[0].any() for sample, _ in padded)
    if margins_are_zeros and any(sample[0].any() for sample in samples):
        repeats += len(padded)
    return bool(_chance_of_repeat(samples, widths) ** repeats < _CHANCE)


def _ends_with_fill(padded: list[tuple[Array, int]]) -> bool:
    """Whether the ends look like right padding: one value, one a channel, or a repeated edge."""
    if not all(_equal(sample[-width:], sample[-1:]).all() for sample, width in padded):
        return False
    if any(width > 1 for _, width in padded):
        return True
    corner = padded[0][0][-1, -1]
    is_constant = all(_equal(sample[-1, -1], corner) for sample, _ in padded)
    return is_constant or all(_equal(sample[-1], sample[-2]).all() for sample, _ in padded)


def _chance_of_repeat(samples: list[Array], widths: list[int]) -> float:
    """How likely one more step of real data is to equal the step that a margin repeats, or its neighbour."""
    steps = 0
    as_fill = 0
    as_neighbour = 0
    fill = samples[widths.index(max(widths))][0]
    for sample, width in zip(samples, widths):
        data = sample[width + 1 :]
        steps += len(data)
        as_neighbour += int(_equal(data[1:], data[:-1]).all(axis=1).sum())
        if sample.shape[1] == len(fill):
            as_fill += int(_equal(data, fill).all(axis=1).sum())
    matches = max(as_fill, as_neighbour)
    if not matches and fill.dtype.kind in "fc":
        return _CHANCE_FOR_FLOATS
    return (matches + 1) / (steps + 2)


def _left_padded(path: Path, shapes: Array, sizes: GivenSizes) -> BatchError:
    full = sizes.conventions.shape(sizes.tables[path].tensor)[1:]
    is_padded = (shapes < full).any(axis=1)
    key = (*path, LEFT_PADDING)
    return BatchError(
        f"It looks as if {sizes.name(path)} is padded on the left, in batch items "
        f"{first_few(np.flatnonzero(is_padded).tolist())}, and its sizes do not say so. If it is, pass:\n"
        f"{sizes.fix({key: 'True'})}\n"
        f"If it is padded on the right, pass:\n{sizes.fix({key: 'False'})}"
    )


def _refuse_if_left_mask(
    path: Path, tables: Mapping[Path, Array], starts: Mapping[Path, Array], sizes: GivenSizes
) -> None:
    """Raise if the tensor at `path` is a mask that marks its own padding as being on the left."""
    mask = sizes.tables[path].tensor
    shapes = tables[path]
    conventions = sizes.conventions
    padding = conventions.shape(mask)[1:] - shapes
    if len(tables) == 1 or not _has_flags_at_corners(conventions, mask, shapes, padding, (path, "left")):
        return
    values = conventions.read(mask)
    partners = [other for other, table in tables.items() if np.array_equal(table, shapes)]
    # One short sample in half of its row has the left mask as the inverse of its right one.
    is_ambiguous = _marks(values, shapes, np.zeros_like(padding))
    is_declared = any(other in starts and starts[other].any() for other in partners)
    if not _marks(values, shapes, padding) or (is_ambiguous and not is_declared):
        return
    flags = [(*other, LEFT_PADDING) for other in partners if other not in starts]
    raise BatchError(
        f"It looks as if {sizes.name(path)} is a mask that is padded on the left, and its sizes do not say so. "
        f"If it is, pass:\n{sizes.fix(dict.fromkeys(flags, 'True'))}\n"
        f"If it is padded on the right, pass:\n{sizes.fix({(*path, LEFT_PADDING): 'False'})}"
    )


def _refuse_if_mask(
    mask: Tensor, mask_path: Path, path: Path, shapes: Array, starts: Array | None, sizes: GivenSizes
) -> None:
    """Raise if `mask` has one value on the samples of the tensor at `path`, and another on their padding."""
    entry = sizes.tables[path]
    conventions = sizes.conventions
    full = conventions.shape(entry.tensor)[1:]
    before, core, after = _without_outer_ones(conventions.shape(mask)[1:])
    for axes in combinations(range(len(full)), len(core)):
        columns = list(axes)
        if not core or tuple(full[axis] for axis in axes) != core:
            continue
        lengths = shapes[:, columns]
        padding = core - lengths
        if not _has_flags_at_corners(conventions, mask, lengths, padding, (mask_path, path, axes)):
            continue
        values = conventions.read(mask).reshape(len(shapes), *core)
        on_left = _marks(values, lengths, padding)
        if not on_left and not _marks(values, lengths, np.zeros_like(padding)):
            continue
        added = {mask_path: entry.source()}
        if len(columns) < len(full) or before or after:
            added[mask_path] = conventions.columns_source(
                entry.source(), entry.value, columns, len(full), (before, after)
            )
        # One short sample in half of its row has the left mask as the inverse of its right one.
        if on_left and (starts is not None or not _marks(values, lengths, np.zeros_like(padding))):
            added[(*mask_path, LEFT_PADDING)] = "True"
            if starts is None:
                added[(*path, LEFT_PADDING)] = "True"
        raise BatchError(
            f"It looks as if {sizes.name(mask_path)} is the mask of the padding of {sizes.name(path)}, but it has "
            "no sizes, so the model would get it with its padding. Pass:\n"
            f"{sizes.fix(added)}"
        )


def _without_outer_ones(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...], int]:
    """A mask may have axes of length 1 for broadcasting. Returns their number on each side of the others."""
    long_axes = [axis for axis, length in enumerate(shape) if length != 1]
    if not long_axes:
        return 0, (), 0
    start = long_axes[0]
    stop = long_axes[-1] + 1
    return start, shape[start:stop], len(shape) - stop


def _has_flags_at_corners(
    conventions: Conventions, mask: Tensor, lengths: Array, padding: Array, check: Hashable
) -> bool:
    """Whether a padded row starts and ends with 0 and 1, or with the 0 and very low number that scores are given."""
    shape = conventions.shape(mask)
    if 0 in shape or not padding.any() or not conventions.may_read(mask, check):
        return False
    row = int((padding.any(axis=1) & lengths.all(axis=1)).argmax())
    first: complex = conventions.read(mask, (row, *[0] * (len(shape) - 1))).item()
    last: complex = conventions.read(mask, (row, *[-1] * (len(shape) - 1))).item()
    if (first == 0) == (last == 0):
        return False
    other = first + last
    return other == 1 or other.real <= _MASKED_SCORE


def _marks(values: Array, lengths: Array, starts: Array) -> bool:
    """Whether a mask has one value on samples of these lengths and starts, and another everywhere else."""
    real = np.zeros(values.shape, bool)
    for row, own_starts, own_lengths in zip(real, starts.tolist(), lengths.tolist()):
        region = [slice(start, start + length) for start, length in zip(own_starts, own_lengths)]
        row[tuple(region)] = True
    inner = values[real]
    outer = values[~real]
    if not inner.size:
        return False
    return bool((inner == inner[0]).all() and (outer == outer[0]).all() and inner[0] != outer[0])
