"""Telling faulty samples from ragged ones by their shapes.

Padding can bring any shapes together, so it would hide these faults:

    channels     (3, 40, 60) and (1, 50, 30)                  a grey image among colour ones
    axis order   (3, 40, 60) and (50, 30, 3)                  channels last among channels first
    label size   label (48, 53) beside image (3, 48, 62)      where other labels fit their images

Each rule takes `[B, rank]` sizes and returns `[B]` flags, true for the samples at fault. It is a guess, so it
only ever stops a batch, and a layout overrules it. The collator, the `tf.data` graph and the doctor all run these.
"""

from collections.abc import Sequence

import numpy as np

from anybatch._collate._arithmetic import Arithmetic, Table

MOST_CHANNELS = 4
SMALLEST_SIDE = 8
SHORTEST_SOUND = 1000
_SHORTEST_SEQUENCE = 16
_STRIDES = np.array([1, 2, 4, 8, 16, 32])


def differing(ops: Arithmetic, lengths: Table) -> Table:
    """Of the longest samples and the others, whichever are fewer. None if all are equal."""
    return _fewer(ops, lengths < ops.max(lengths, 0))


def other_channels(ops: Arithmetic, sizes: Table, axis: int) -> Table:
    """Samples that differ along `axis`, if that looks like the channels of an image or a sound."""
    rank, lengths = sizes.shape[1], sizes[:, axis]
    least, most = ops.min(sizes, 0), ops.max(sizes, 0)

    one_long_axis = ops.count(least >= SHORTEST_SOUND, 0) == 1
    nothing_else = ops.count(most > 1, 0) == 2
    sound = one_long_axis & nothing_else & (least[axis] == 1) & (most[axis] == 2)
    if rank == 2:
        return differing(ops, lengths) & sound

    has_plane = ops.count(least >= SMALLEST_SIDE, 0) >= 2
    image = has_plane & ops.all((lengths == 1) | (lengths == 3) | (lengths == 4), 0)
    if rank > 3:
        # A fixed axis may be the channels, and then this one counts frames. Where it is last or holds 1
        # and 3, that takes more evidence: (1, C, H, W) is an image with a batch axis, and (4, C, H, W) a clip.
        axes = np.arange(rank)
        fixed = (least == most) & (most >= 1) & (most <= MOST_CHANNELS)
        grey_and_colour = (least[axis] == 1) & ops.any(lengths == 3, 0)
        convincing = (most == 3) | ((most == 1) & (axes > axis)) | (axes == rank - 1)
        convincing = convincing | (~grey_and_colour & (axis < rank - 1))
        image = image & ~ops.any(fixed & convincing, 0)
    return differing(ops, lengths) & (image | sound)


def moved_channels(ops: Arithmetic, sizes: Table, first: int, second: int) -> Table:
    """Images or clips whose channels are on one of two axes, where the others have them on the other."""
    one, other = sizes[:, first], sizes[:, second]
    on_first = one < other
    few, many = ops.where(on_first, one, other), ops.where(on_first, other, one)
    has_plane = ops.count(sizes >= SMALLEST_SIDE, 1) >= 2
    each_has_channels = ops.all(has_plane & (few >= 1) & (few <= MOST_CHANNELS) & (many > MOST_CHANNELS), 0)
    no_chance = _constant(ops, few) | (ops.min(many, 0) >= _SHORTEST_SEQUENCE)
    return _fewer(ops, on_first) & each_has_channels & no_chance


def transposed(ops: Arithmetic, sizes: Table, first: int, second: int, *, features: bool) -> Table:
    """Matrices such as (80, T) among (T, 80): all share one length, on either of two axes.

    Grey photographs with a fixed short side do so too, as landscapes and portraits. So that length has to be
    small, or the matrices longer than photographs are, unless `features` says that they are no pictures.
    """
    one, other = sizes[:, first], sizes[:, second]
    is_matrix = ops.all(ops.prod(sizes, 1) == one * other, 0)
    shared, odd = _moved_length(ops, one, other)

    long, short = ops.where(one > other, one, other), ops.where(one > other, other, one)
    elongated = (long >= _SHORTEST_SEQUENCE) & (2 * long > 5 * short)
    mostly_elongated = ops.count(elongated, 0) > ops.count(~elongated, 0)
    # Samples of one size and its mirror image are portraits and landscapes, unless they are mere strips.
    unlike_turned = (shared <= MOST_CHANNELS) | ~_constant(ops, one + other) | ops.all(long > 8 * short, 0)
    return odd & is_matrix & ((mostly_elongated & unlike_turned) | features)


def moved_bands(ops: Arithmetic, sizes: Table) -> Table:
    """Stacks such as (64, 64, 13) among (13, 64, 64): all share one length, on the first axis or on the last."""
    _, odd = _moved_length(ops, sizes[:, 0], sizes[:, 2])
    # Two samples may share a length by chance.
    no_chance = (ops.count(sizes[:, 0] >= 0, 0) > 2) | _constant(ops, ops.prod(sizes, 1))
    return odd & no_chance & ops.all(ops.min(sizes, 1) > MOST_CHANNELS, 0)


def _moved_length(ops: Arithmetic, one: Table, other: Table) -> tuple[Table, Table]:
    """The length that every sample has on one of two axes, and the fewer samples that have it on the other."""
    shared = ops.where(ops.all((one == one[0]) | (other == one[0]), 0), one[0], other[0])
    all_share = ops.all((one == shared) | (other == shared), 0) & (shared > 0)
    on_first, on_second = other != shared, one != shared
    firsts, seconds = ops.count(on_first, 0), ops.count(on_second, 0)
    odd = (on_first & (firsts <= seconds)) | (on_second & (seconds <= firsts))
    return shared, odd & all_share


def unlike_image(
    ops: Arithmetic, label: Table, images: Sequence[Table], *, known_to_fit: bool, may_be_photo: bool
) -> Table:
    """Label maps that fit none of their sample's images, where at least as many others do.

    Args:
        known_to_fit: Whether samples outside the batch have shown that this field fits its image.
        may_be_photo: Whether three channels would make the field a second photograph, of any size.
    """
    present = _has_label_and_image(ops, label, images)
    fits = _fits(ops, label, images, 2)
    fitting, misfits = ops.count(fits, 1), ops.count(~fits & present, 1)
    # One label in two may fit at a stride by chance, and labels of one fixed size may.
    strong = (fitting > misfits) & (fitting >= 2) & ~ops.all(ops.min(label, 0) == ops.max(label, 0), 0)
    at_full_size = (((fitting >= misfits) & (fitting >= 1)) | known_to_fit) & (_STRIDES == 1)
    odd = ops.any((strong | at_full_size)[:, None] & ~fits, 0)

    volumes = [image for image in images if image.shape[1] >= 3]
    if volumes and label.shape[1] >= 3:
        fits = _fits(ops, label, volumes, 3)[0]
        fitting = ops.count(fits, 0)
        odd = odd | (~fits & (fitting >= 2) & (fitting > ops.count(~fits & present, 0)))
    if may_be_photo and label.shape[1] >= 3:
        odd = odd & ~ops.all((label[:, -3] == 3) | (label[:, -1] == 3), 0)
    return odd & present


def fitting_share(ops: Arithmetic, label: Table, images: Sequence[Table]) -> Table:
    """For each stride, starting at 1, the share of the label maps that fit an image."""
    present = ops.count(_has_label_and_image(ops, label, images), 0)
    return ops.count(_fits(ops, label, images, 2), 1) / ops.where(present > 0, present, 1)


def _has_label_and_image(ops: Arithmetic, label: Table, images: Sequence[Table]) -> Table:
    has_image = ops.all(images[0] > 0, 1)
    for image in images[1:]:
        has_image = has_image | ops.all(image > 0, 1)
    return has_image & ops.all(label > 0, 1)


def _fits(ops: Arithmetic, label: Table, images: Sequence[Table], depth: int) -> Table:
    """`[strides, B]`: whether the last `depth` spatial axes are an image's, divided by the stride."""
    strides = _STRIDES[:, None, None]
    fits: Table = False
    for own in _spatial(ops, label, depth):
        for image in images:
            for theirs in _spatial(ops, image, depth):
                close = abs(own[None] * strides - theirs[None]) < strides
                fits = ops.all(close & (theirs >= SMALLEST_SIDE) & (own > MOST_CHANNELS), 2) | fits
    return fits & ops.all(label > 0, 1)


def _spatial(ops: Arithmetic, sizes: Table, depth: int) -> list[Table]:
    """The `depth` axes that may be spatial: the last, or those before the channels at the end."""
    if sizes.shape[1] == depth:
        return [sizes]
    last, before_last = sizes[:, -depth:], sizes[:, -depth - 1 : -1]
    if sizes.shape[1] == 3:
        return [last, before_last]  # Any number of bands, classes or objects may stand on either side.
    return [ops.where(ops.max(sizes[:, -1], 0) <= MOST_CHANNELS, before_last, last)]


def _constant(ops: Arithmetic, lengths: Table) -> Table:
    return ops.min(lengths, 0) == ops.max(lengths, 0)


def _fewer(ops: Arithmetic, flags: Table) -> Table:
    """The smaller side of a division of the samples, or both if they are equal."""
    inside, outside = ops.count(flags, 0), ops.count(~flags, 0)
    return (flags & (inside <= outside)) | (~flags & (outside <= inside))
