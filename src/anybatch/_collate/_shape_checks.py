"""Which rules about shapes apply to a field, and the error for each.

`checks` decides from what is known before any sizes are read: types, names, layouts, and the least and greatest
length of each axis. The collator then runs each check on NumPy tables, and the graph on tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from anybatch._collate import _shape_rules as rules
from anybatch._collate._advice import pad_fix
from anybatch._collate._arithmetic import NUMPY, Arithmetic, Table
from anybatch._collate._column import Column
from anybatch._collate._layouts import Keep, Pad, Stack
from anybatch._collate._names import key_has, named
from anybatch._core import BatchError, dtype_kind, format_path

Bounds = Sequence[tuple[float, float]]
"""The least and the greatest length that each axis of a field may have."""
SizesOf = Callable[[Column], Table]

_MOST_AXES = 5
"""Of an image, a clip or a volume. Each further axis would add many pairs to a graph."""
_STACKS = r"(^|_)(masks|frames|video|clips?|slices|volume)$"
_FEATURES = r"input_features|mel|fbank|mfcc|spectro|embed|hidden|box|points"
_MAPS = r"label|mask|seg"
_TOKEN_ALIGNED = r"label|mask|_ids$"


@dataclass(frozen=True)
class Check:
    """`find` flags the samples at fault. `fault` words the error, given those flags where they are known."""

    find: Callable[[Arithmetic, SizesOf], Table]
    fault: Callable[[Sequence[bool]], BatchError]


def run_checks(column: Column, columns: Sequence[Column]) -> None:
    """Raise if some samples of a padded field are faulty, not ragged."""
    if column.rank < 2 and column.declared_axes() is None and not column.field.rules.layouts:
        return
    bounds = bounds_of(column)
    if _is_plain_image(column, bounds):
        return
    for check in checks(column, bounds, columns):
        flags = check.find(NUMPY, sizes_of)
        if flags.any():
            raise check.fault(flags.tolist())


def _is_plain_image(column: Column, bounds: Bounds) -> bool:
    """Whether it is no label, has three channels on one axis in every sample, and may vary on the other two."""
    if len(bounds) != 3 or (3, 3) not in (bounds[0], bounds[2]) or column.role is not None:
        return False
    return not key_has(column.field.path, _MAPS) and column.declared_axes() is None


def bounds_of(column: Column) -> Bounds:
    if not column.levels:
        return [(min(lengths), max(lengths)) for lengths in zip(*column.shapes)]
    by_axis = zip(zip(*column.shapes), column.levels)
    return [(min(*boxes, *lists), max(*boxes, *lists)) for boxes, lists in by_axis]


def sizes_of(column: Column) -> Table:
    return np.array(column.shapes, np.int64)


def checks(column: Column, bounds: Bounds, columns: Sequence[Column]) -> Iterator[Check]:
    """The checks for a field under `Pad` or `Stack`. `columns` are all fields of the sample."""
    varying = [axis for axis, (least, most) in enumerate(bounds) if least < most]
    declared = column.declared_axes()
    if declared is None:
        yield from order_checks(column, bounds, columns)
        for axis in varying:
            if check := channel_check(column, bounds, axis):
                yield check
    else:
        for axis in varying:
            if axis not in declared:
                yield Check(partial(_differing, column, axis), partial(_undeclared_axis, column, axis))
    yield from _label_checks(column, columns)
    yield from _side_checks(column, columns)


def channel_check(column: Column, bounds: Bounds, axis: int) -> Check | None:
    """The check that an axis which varies is not the channels, unless it cannot be."""
    rank, field = len(bounds), column.field
    fault = partial(_other_channels, column, axis)
    if column.channel_axis is not None:
        return Check(partial(_differing, column, axis), fault) if axis == column.channel_axis % rank else None
    if rank < 2 or not 1 <= max(bounds[axis][0], 1) < rules.MOST_CHANNELS:
        return None
    if column.role == "mask" or column.dtype == "bool" or (field.hint and axis in field.hint.ragged):
        return None
    if rank == 3 and key_has(field.path, _STACKS if axis == 0 else "masks$"):
        return None
    longest = [most for other, (_, most) in enumerate(bounds) if other != axis]
    has_plane = sum(most >= rules.SMALLEST_SIDE for most in longest) >= 2
    if not has_plane and max(longest) < rules.SHORTEST_SOUND:
        return None
    return Check(lambda ops, sizes: rules.other_channels(ops, sizes(column), axis), fault)


def order_checks(column: Column, bounds: Bounds, columns: Sequence[Column]) -> Iterator[Check]:
    """A check for each pair of axes that some samples might have swapped."""
    field = column.field
    if column.from_lists or column.channel_axis == -1 or len(bounds) > _MOST_AXES:
        return
    has_plane = sum(most >= rules.SMALLEST_SIDE for _, most in bounds) >= 2
    varying = [axis for axis, (least, most) in enumerate(bounds) if least < most]
    for pair in combinations(varying, 2):
        if field.hint and set(pair) <= set(field.hint.ragged):
            continue
        fault = partial(_other_order, column, *pair)
        others = [bounds[axis] for axis in range(len(bounds)) if axis not in pair]
        few_on_both = all(bounds[axis][0] <= rules.MOST_CHANNELS for axis in pair)
        if has_plane and few_on_both and any(most >= rules.SMALLEST_SIDE for _, most in others):
            yield Check(partial(_moved_channels, column, *pair), fault)
        if len(bounds) == 3 and pair == (0, 2) and all(most > rules.MOST_CHANNELS for _, most in bounds):
            yield Check(lambda ops, sizes: rules.moved_bands(ops, sizes(column)), fault)
        is_matrix = len(others) < 2 and all(least <= 1 for least, _ in others)
        if is_matrix and not (column.role or named(field.path) == "image" or images_of(column, columns)):
            yield Check(partial(_transposed, column, *pair), fault)


def images_of(label: Column, columns: Sequence[Column]) -> list[Column]:
    """The fields that may be the image of this one, if it may be a label map."""
    path = label.field.path
    name = named(path)
    if label.rank < 2 or name in ("image", "boxes") or key_has(path, "attention|attn"):
        return []
    is_map = label.role == "mask" or key_has(path, _MAPS)
    said = is_map or name == "label" or key_has(path, "depth")
    is_whole = dtype_kind(label.dtype) in "biu"
    if (label.role == "image" and not is_map) or not (said or name == "position" or is_whole):
        return []
    images = []
    for other in columns:
        if other.field is label.field:
            if said:
                continue
            break  # With no name to tell them apart, the image is the one that comes first.
        theirs = named(other.field.path)
        if other.rank < 2 or other.role == "mask" or theirs in ("label", "boxes"):
            continue
        evident = other.role == "image" or theirs == "image" or other.rank > 2
        # Two matrices of floats are more likely sequences of features, each of its own length.
        if evident or (is_whole and (said or name == "position")) or key_has(path, "mask|seg"):
            images.append(other)
    return images


def _label_checks(label: Column, columns: Sequence[Column]) -> Iterator[Check]:
    field = label.field
    fits_image = field.hint.fits_image if field.hint else None
    if fits_image is False or not isinstance(field.layout, Pad) or field.layout.own_size:
        return
    images = images_of(label, columns)
    if not images:
        return

    def find(ops: Arithmetic, sizes: SizesOf) -> Table:
        return rules.unlike_image(
            ops,
            sizes(label),
            [sizes(image) for image in images],
            known_to_fit=bool(fits_image),
            may_be_photo=label.role != "mask" and not key_has(field.path, _MAPS),
        )

    if not _same_planes(label, images[0]):
        yield Check(find, partial(_unlike_image, label, images[0]))


def _same_planes(label: Column, image: Column) -> bool:
    """Whether a map plainly fits its image in every sample. This spares sound batches the rule."""
    if None in label.shapes[0] or None in image.shapes[0]:
        return False
    for own, theirs in zip(label.shapes, image.shapes):
        is_flat = len(own) == 2 or min(theirs[-3:]) <= rules.MOST_CHANNELS
        fits = own[-2:] in (theirs[-2:], theirs[-3:-1]) if is_flat else own[-3:] == theirs[-3:]
        if not fits:
            return False
    return True


def _side_checks(column: Column, columns: Sequence[Column]) -> Iterator[Check]:
    """A tokenizer's mask or labels must not be padded on the right, by default, beside ids padded on the left."""
    if column.field.written or not key_has(column.field.path, _TOKEN_ALIGNED):
        return
    for left in columns:
        if getattr(left.field.layout, "side", None) == "left" and left.rank == column.rank:
            yield Check(partial(_in_step, column, left), partial(_other_side, column, left))


def _differing(column: Column, axis: int, ops: Arithmetic, sizes: SizesOf) -> Table:
    if column.levels:
        return np.ones(len(column.shapes), bool)  # The lists within one sample differ already.
    return rules.differing(ops, sizes(column)[:, axis])


def _moved_channels(column: Column, first: int, second: int, ops: Arithmetic, sizes: SizesOf) -> Table:
    return rules.moved_channels(ops, sizes(column), first, second)


def _transposed(column: Column, first: int, second: int, ops: Arithmetic, sizes: SizesOf) -> Table:
    features = key_has(column.field.path, _FEATURES)
    return rules.transposed(ops, sizes(column), first, second, features=features)


def _in_step(column: Column, other: Column, ops: Arithmetic, sizes: SizesOf) -> Table:
    """The padded samples, if the two fields have the same sizes throughout."""
    own = sizes(column)
    same = ops.all(ops.all(own == sizes(other), 1), 0)
    return ops.any(own < ops.max(own, 0), 1) & same


def _undeclared_axis(column: Column, axis: int, flags: Sequence[bool]) -> BatchError:
    field = column.field
    layout = Pad() if isinstance(field.layout, Stack) else field.own_layout
    declared = column.declared_axes() or ()
    axes = sorted({*declared, *column.ragged_axes(), axis})
    multiples = None
    if layout.multiple_of is not None:
        given = dict(zip(declared, np.broadcast_to(layout.multiple_of, len(declared)).tolist()))
        multiples = [given.get(at, 1) for at in axes]
    fix = pad_fix(column, layout, axes=axes, multiple_of=multiples, shapes=None)
    problem = f"its samples differ along axis {axis}, which {field.layout!r} does not allow"
    gives_up = ", and give up the static shapes" if layout.shapes is not None else ""
    advice = f"Mend the odd samples in the dataset, or pad that axis too{gives_up}:\n{fix}"
    return field.fault(problem, column.seen(), advice, odd=True, by=flags)


def _other_channels(column: Column, axis: int, flags: Sequence[bool]) -> BatchError:
    if column.rank == 2:
        mend = "Mix the stereo samples down to mono in the dataset, with a mean over that axis."
    elif named(column.field.path) == "label":
        mend = "Save every label with one channel of class numbers."
    else:
        mend = "In the dataset, repeat the channel of a grey image three times, and drop an alpha channel."
    fix = pad_fix(column, axes=range(column.rank))
    advice = f"{mend}\nIf the axis counts something else, declare it ragged:\n{fix}"
    problem = f"axis {axis} differs as channels do, and padding would invent some"
    return column.field.fault(problem, column.seen(), advice, verb="pad", odd=True, by=flags)


def _other_order(column: Column, first: int, second: int, flags: Sequence[bool]) -> BatchError:
    fix = pad_fix(column, axes=range(column.rank))
    advice = (
        "Move the axes of the odd samples in the dataset, with a transpose and not a reshape.\n"
        f"If both axes do vary, declare them ragged:\n{fix}"
    )
    problem = (
        f"some samples have their axes in another order: axis {first} of some is axis {second} of others"
    )
    return column.field.fault(problem, column.seen(), advice, verb="pad", odd=True, by=flags)


def _unlike_image(label: Column, image: Column, flags: Sequence[bool]) -> BatchError:
    field, name = label.field, format_path(image.field.path)
    seen = []
    for at, text in enumerate(label.seen()):
        shown = flags[at] if flags else True
        seen.append(f"{text}, and {name!r} is {tuple(image.shapes[at])}" if shown else "")
    advice = (
        "Padding would hide that pixels and labels do not line up. Export the label again at its image's size,\n"
        "or resize both together. Swapped height and width point to an EXIF rotation.\n"
        f"If the field is meant to have a size of its own, say so:\n{pad_fix(label, own_size=True)}"
    )
    if field.can_keep:
        advice += f"\nOr keep each sample's own:\n{field.fix(Keep())}"
    problem = f"its size is not that of {name!r}, although the two agree in other samples"
    return field.fault(problem, seen, advice, verb="pad", odd=True)


def _other_side(column: Column, left: Column, flags: Sequence[bool]) -> BatchError:
    name = format_path(left.field.path)
    problem = f"it has the sizes of {name!r}, which is padded on the left, so the two would not line up"
    advice = f'Pad it on that side too, or with side="right" if they are unrelated:\n{pad_fix(column, side="left")}'
    return column.field.fault(problem, column.seen(), advice, verb="pad")
