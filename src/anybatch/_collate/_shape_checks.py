"""Step 3: refusing samples whose shapes differ by mistake, before padding hides that.

    >>> import anybatch as ab
    >>> ab.collate([np.ones((3, 40, 60)), np.ones((3, 20, 30)), np.ones((1, 50, 30))])
    Traceback (most recent call last):
    anybatch.BatchError: Cannot pad the samples: axis 0 differs as channels do, and padding would invent some.
    ...

This module chooses the rules of `_shape_rules.py` that apply to a field, and words the error for each. The choice
uses only what a `tf.data` graph knows before it runs: types, names, layouts, and the range of lengths of each
axis. The collator then runs each check on NumPy arrays, and the graph runs it on tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import TypeAlias

import numpy as np

from anybatch._backends import NativeArray
from anybatch._collate import _shape_rules as rules
from anybatch._collate._field import Column
from anybatch._collate._fixes import pad_fix
from anybatch._collate._layouts import Keep, Pad
from anybatch._collate._names import key_matches, role_from_key
from anybatch._collate._shape_rules import (
    MAX_CHANNELS,
    MIN_AUDIO_LENGTH,
    MIN_IMAGE_SIDE,
    NUMPY_SIZE_OPS,
    SizeOps,
)
from anybatch._core import Array, BatchError, dtype_kind, format_path

LengthRanges: TypeAlias = Sequence[tuple[float, float]]
"""The least and the greatest length that each axis of a field may have."""
SizesOf: TypeAlias = Callable[[Column], NativeArray]
"""Gives the `[B, rank]` sizes of a field."""

# The rank of a clip or a volume. Each further axis would add many pairs of axes to a graph.
_MAX_RANK = 5
_STACK_KEYS = r"(^|_)(masks|frames|video|clips?|slices|volume)$"
_FEATURE_KEYS = r"input_features|mel|fbank|mfcc|spectro|embed|hidden|box|points"
_LABEL_MAP_KEYS = r"label|mask|seg"
_PER_TOKEN_KEYS = r"label|mask|_ids$"


@dataclass(frozen=True)
class ShapeCheck:
    find: Callable[[SizeOps, SizesOf], NativeArray]
    """Gives `[B]` flags, true for the faulty samples."""
    error: Callable[[Sequence[bool]], BatchError]
    """Words the error from those flags. A graph does not know them yet, and passes none."""


def check_shapes(column: Column, columns: Sequence[Column]) -> None:
    """Raise if some samples of a padded field are faulty. `columns` are all fields of the batch."""
    if column.rank < 2 and column.declared_axes() is None and not column.field.rules.layouts:
        return
    ranges = length_ranges(column)
    if _is_plain_image(column, ranges):
        return
    for check in shape_checks_for(column, ranges, columns):
        flags = check.find(NUMPY_SIZE_OPS, sizes_of)
        if flags.any():
            raise check.error(flags.tolist())


def _is_plain_image(column: Column, ranges: LengthRanges) -> bool:
    """Whether it is no label, has three channels on one axis in every sample, and may vary on the other two."""
    if len(ranges) != 3 or (3, 3) not in (ranges[0], ranges[2]) or column.role is not None:
        return False
    return not key_matches(column.field.path, _LABEL_MAP_KEYS) and column.declared_axes() is None


def length_ranges(column: Column) -> LengthRanges:
    lengths_by_axis = list(zip(*column.shapes))
    if column.levels:
        lengths_by_axis = [(*lengths, *level) for lengths, level in zip(lengths_by_axis, column.levels)]
    return [(min(lengths), max(lengths)) for lengths in lengths_by_axis]


def sizes_of(column: Column) -> Array:
    return np.array(column.shapes, np.int64)


def shape_checks_for(column: Column, ranges: LengthRanges, columns: Sequence[Column]) -> Iterator[ShapeCheck]:
    """The checks for a field under `Pad` or `Stack`. `columns` are all fields of the sample."""
    varying = [axis for axis, (least, most) in enumerate(ranges) if least < most]
    declared = column.declared_axes()
    if declared is None:
        yield from axis_order_checks(column, ranges, columns)
        for axis in varying:
            if check := channel_check(column, ranges, axis):
                yield check
    else:
        for axis in varying:
            if axis not in declared:
                find = partial(_find_odd_lengths, column, axis)
                yield ShapeCheck(find, partial(_undeclared_axis_error, column, axis))
    yield from _label_checks(column, columns)
    yield from _side_checks(column, columns)


def channel_check(column: Column, ranges: LengthRanges, axis: int) -> ShapeCheck | None:
    """The check that an axis which varies is not the channels. None if it cannot be."""
    rank = len(ranges)
    field = column.field
    error = partial(_channels_error, column, axis)
    if column.channel_axis is not None:
        if axis != column.channel_axis % rank:
            return None
        return ShapeCheck(partial(_find_odd_lengths, column, axis), error)
    if rank < 2 or ranges[axis][0] >= MAX_CHANNELS:
        return None
    if column.role == "mask" or column.dtype == "bool" or (field.hint and axis in field.hint.ragged):
        return None
    if rank == 3 and key_matches(field.path, _STACK_KEYS if axis == 0 else "masks$"):
        return None
    other_lengths = [most for other, (_, most) in enumerate(ranges) if other != axis]
    has_plane = sum(length >= MIN_IMAGE_SIDE for length in other_lengths) >= 2
    if not has_plane and max(other_lengths) < MIN_AUDIO_LENGTH:
        return None
    return ShapeCheck(lambda ops, sizes: rules.odd_channels(ops, sizes(column), axis), error)


def axis_order_checks(
    column: Column, ranges: LengthRanges, columns: Sequence[Column]
) -> Iterator[ShapeCheck]:
    """A check for each pair of axes that some samples might have swapped."""
    field = column.field
    rank = len(ranges)
    is_from_lists = column.flat is not None
    if is_from_lists or column.channel_axis == -1 or rank > _MAX_RANK:
        return
    has_plane = sum(most >= MIN_IMAGE_SIDE for _, most in ranges) >= 2
    varying = [axis for axis, (least, most) in enumerate(ranges) if least < most]
    for pair in combinations(varying, 2):
        if field.hint and set(pair) <= set(field.hint.ragged):
            continue
        error = partial(_axis_order_error, column, *pair)
        other_ranges = [ranges[axis] for axis in range(rank) if axis not in pair]

        both_may_be_channels = all(ranges[axis][0] <= MAX_CHANNELS for axis in pair)
        if has_plane and both_may_be_channels and any(most >= MIN_IMAGE_SIDE for _, most in other_ranges):
            yield ShapeCheck(partial(_find_moved_channels, column, *pair), error)

        if rank == 3 and pair == (0, 2) and all(most > MAX_CHANNELS for _, most in ranges):
            yield ShapeCheck(lambda ops, sizes: rules.moved_bands(ops, sizes(column)), error)

        is_matrix = len(other_ranges) < 2 and all(least <= 1 for least, _ in other_ranges)
        if is_matrix and not (
            column.role or role_from_key(field.path) == "image" or candidate_images(column, columns)
        ):
            yield ShapeCheck(partial(_find_transposed, column, *pair), error)


def candidate_images(label: Column, columns: Sequence[Column]) -> list[Column]:
    """The fields that may be the image of this one. None of them, unless it may be a label map."""
    path = label.field.path
    key_role = role_from_key(path)
    if label.rank < 2 or key_role in ("image", "boxes") or key_matches(path, "attention|attn"):
        return []
    is_label_map = label.role == "mask" or key_matches(path, _LABEL_MAP_KEYS)
    if label.role == "image" and not is_label_map:
        return []
    is_declared_label = is_label_map or key_role == "label" or key_matches(path, "depth")
    may_be_label = is_declared_label or key_role == "position"
    is_discrete = dtype_kind(label.dtype) in "biu"
    if not may_be_label and not is_discrete:
        return []

    images = []
    for other in columns:
        if other.field is label.field:
            if is_declared_label:
                continue
            break  # With no name to tell them apart, the image is the one that comes first.
        other_key_role = role_from_key(other.field.path)
        if other.rank < 2 or other.role == "mask" or other_key_role in ("label", "boxes"):
            continue
        is_image = other.role == "image" or other_key_role == "image" or other.rank > 2
        # Two matrices of floats are more likely sequences of features, each of its own length.
        if is_image or (is_discrete and may_be_label) or key_matches(path, "mask|seg"):
            images.append(other)
    return images


def _label_checks(label: Column, columns: Sequence[Column]) -> Iterator[ShapeCheck]:
    """A label map must have the height and width of its image, if it does in other samples."""
    field = label.field
    fits_image = field.hint.fits_image if field.hint else None
    if fits_image is False or not isinstance(field.layout, Pad) or field.layout.own_size:
        return
    images = candidate_images(label, columns)
    if not images or _always_fits(label, images[0]):
        return

    def find(ops: SizeOps, sizes: SizesOf) -> NativeArray:
        return rules.mismatched_labels(
            ops,
            sizes(label),
            [sizes(image) for image in images],
            known_to_fit=bool(fits_image),
            may_be_photo=label.role != "mask" and not key_matches(field.path, _LABEL_MAP_KEYS),
        )

    yield ShapeCheck(find, partial(_label_size_error, label, images[0]))


def _always_fits(label: Column, image: Column) -> bool:
    """Whether a map plainly fits its image in every sample. This spares good batches the cost of the rule."""
    if None in label.shapes[0] or None in image.shapes[0]:
        return False
    for label_shape, image_shape in zip(label.shapes, image.shapes):
        is_2d = len(label_shape) == 2 or min(image_shape[-3:]) <= MAX_CHANNELS
        if is_2d:
            fits = label_shape[-2:] in (image_shape[-2:], image_shape[-3:-1])
        else:
            fits = label_shape[-3:] == image_shape[-3:]
        if not fits:
            return False
    return True


def _side_checks(column: Column, columns: Sequence[Column]) -> Iterator[ShapeCheck]:
    """A tokenizer's mask or labels must not be padded on the right, by default, beside ids padded on the left."""
    if column.field.written or not key_matches(column.field.path, _PER_TOKEN_KEYS):
        return
    for other in columns:
        if getattr(other.field.layout, "side", None) == "left" and other.rank == column.rank:
            yield ShapeCheck(partial(_find_padded_alike, column, other), partial(_side_error, column, other))


def _find_odd_lengths(column: Column, axis: int, ops: SizeOps, sizes: SizesOf) -> NativeArray:
    if column.levels:
        return np.ones(len(column.shapes), bool)  # The lists within one sample differ already.
    return rules.odd_lengths(ops, sizes(column)[:, axis])


def _find_moved_channels(
    column: Column, first: int, second: int, ops: SizeOps, sizes: SizesOf
) -> NativeArray:
    return rules.moved_channels(ops, sizes(column), first, second)


def _find_transposed(column: Column, first: int, second: int, ops: SizeOps, sizes: SizesOf) -> NativeArray:
    features = key_matches(column.field.path, _FEATURE_KEYS)
    return rules.transposed(ops, sizes(column), first, second, features=features)


def _find_padded_alike(column: Column, other: Column, ops: SizeOps, sizes: SizesOf) -> NativeArray:
    """The samples that get padding, if the two fields have the same sizes in all samples."""
    own_sizes = sizes(column)
    same_sizes = ops.all(ops.all(own_sizes == sizes(other), 1), 0)
    return ops.any(own_sizes < ops.max(own_sizes, 0), 1) & same_sizes


def _undeclared_axis_error(column: Column, axis: int, flags: Sequence[bool]) -> BatchError:
    field = column.field
    layout = field.own_layout if isinstance(field.layout, Pad) else Pad()
    declared = column.declared_axes() or ()
    axes = sorted({*declared, *column.ragged_axes(), axis})
    multiples = None
    if layout.multiple_of is not None:
        multiple_by_axis = dict(zip(declared, np.broadcast_to(layout.multiple_of, len(declared)).tolist()))
        multiples = [multiple_by_axis.get(each, 1) for each in axes]
    fix = pad_fix(column, layout, axes=axes, multiple_of=multiples, shapes=None)

    problem = f"its samples differ along axis {axis}, which {field.layout!r} does not allow"
    advice = "Correct the odd samples in the dataset, or pad that axis too"
    if layout.shapes is not None:
        advice += ", and give up the static shapes"
    return field.error(problem, column.descriptions(), f"{advice}:\n{fix}", bad_data=True, group_by=flags)


def _channels_error(column: Column, axis: int, flags: Sequence[bool]) -> BatchError:
    if column.rank == 2:
        advice = "Mix the stereo samples down to mono in the dataset, with a mean over that axis."
    elif role_from_key(column.field.path) == "label":
        advice = "Save every label with one channel of class numbers."
    else:
        advice = "In the dataset, repeat the channel of a grey image three times, and drop an alpha channel."
    fix = pad_fix(column, axes=range(column.rank))
    advice += f"\nIf the axis counts something else, declare it ragged:\n{fix}"
    problem = f"axis {axis} differs as channels do, and padding would invent some"
    return column.field.error(
        problem, column.descriptions(), advice, verb="pad", bad_data=True, group_by=flags
    )


def _axis_order_error(column: Column, first: int, second: int, flags: Sequence[bool]) -> BatchError:
    fix = pad_fix(column, axes=range(column.rank))
    advice = (
        "Move the axes of the odd samples in the dataset, with a transpose and not a reshape.\n"
        f"If both axes do vary, declare them ragged:\n{fix}"
    )
    problem = (
        f"some samples have their axes in another order: axis {first} of some is axis {second} of others"
    )
    return column.field.error(
        problem, column.descriptions(), advice, verb="pad", bad_data=True, group_by=flags
    )


def _label_size_error(label: Column, image: Column, flags: Sequence[bool]) -> BatchError:
    field = label.field
    image_name = format_path(image.field.path)
    descriptions = []
    for item, description in enumerate(label.descriptions()):
        if not flags or flags[item]:
            descriptions.append(f"{description}, and {image_name!r} is {tuple(image.shapes[item])}")
        else:
            descriptions.append("")
    advice = (
        "Padding would hide that pixels and labels do not line up. Export the label again at its image's size,\n"
        "or resize both together. Swapped height and width point to an EXIF rotation.\n"
        f"If the field is meant to have a size of its own, say so:\n{pad_fix(label, own_size=True)}"
    )
    if field.can_keep:
        advice += f"\nOr keep each sample's own:\n{field.fix(Keep())}"
    problem = f"its size is not that of {image_name!r}, although the two agree in other samples"
    return field.error(problem, descriptions, advice, verb="pad", bad_data=True)


def _side_error(column: Column, left_padded: Column, flags: Sequence[bool]) -> BatchError:
    name = format_path(left_padded.field.path)
    problem = f"it has the sizes of {name!r}, which is padded on the left, so the two would not line up"
    fix = pad_fix(column, side="left")
    advice = f'Pad it on that side too, or with side="right" if they are unrelated:\n{fix}'
    return column.field.error(problem, column.descriptions(), advice, verb="pad")
