"""The arithmetic that tells a faulty sample from a ragged one by its shape.

Padding can bring any shapes together, so it would hide these mistakes:

    channels     (3, 40, 60) and (1, 50, 30)                  a grey image among colour ones
    axis order   (3, 40, 60) and (50, 30, 3)                  channels last among channels first
    label size   label (48, 53) beside image (3, 48, 62)      where other labels fit their images

Each rule takes `[B, rank]` sizes and returns `[B]` flags, true for the faulty samples. It is a guess, so it only
ever stops a batch, and a layout overrules it. `_shape_checks.py` chooses the rules for a field.

The collator and the doctor run the rules on NumPy arrays, and `tf.data` runs them on symbolic tensors. So a rule
uses only Python's operators and the functions in `ops`, and never branches on a size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from anybatch._backends import NativeArray

MAX_CHANNELS = 4
"""A longer axis is never taken for channels."""
MIN_IMAGE_SIDE = 8
"""A shorter axis is never taken for the height or width of an image."""
MIN_AUDIO_LENGTH = 1000
"""A shorter axis is never taken for the samples of a waveform."""
_MIN_SEQUENCE_LENGTH = 16
_STRIDES = np.array([1, 2, 4, 8, 16, 32])


@dataclass(frozen=True)
class SizeOps:
    """The operations that NumPy and TensorFlow name differently. Each reduction takes an array and an axis."""

    all: Callable[[NativeArray, int], NativeArray]
    any: Callable[[NativeArray, int], NativeArray]
    min: Callable[[NativeArray, int], NativeArray]
    max: Callable[[NativeArray, int], NativeArray]
    prod: Callable[[NativeArray, int], NativeArray]
    count: Callable[[NativeArray, int], NativeArray]
    """The number of entries that are true."""
    where: Callable[[NativeArray, NativeArray, NativeArray], NativeArray]


NUMPY_SIZE_OPS = SizeOps(
    all=np.logical_and.reduce,
    any=np.logical_or.reduce,
    min=np.minimum.reduce,
    max=np.maximum.reduce,
    prod=np.multiply.reduce,
    count=np.add.reduce,
    where=np.where,
)


def odd_lengths(ops: SizeOps, lengths: NativeArray) -> NativeArray:
    """The longest samples or the others, whichever are fewer. No sample is flagged if all are equal."""
    return _minority(ops, lengths < ops.max(lengths, 0))


def odd_channels(ops: SizeOps, sizes: NativeArray, axis: int) -> NativeArray:
    """Samples that differ along `axis`, if that looks like the channels of an image or a sound.

    That is 1, 3 or 4 beside two axes of `MIN_IMAGE_SIDE` or more, or 1 or 2 beside one of `MIN_AUDIO_LENGTH` or more.
    Colour clips of 3 and 4 frames pass, because another, fixed axis is their channels.
    """
    rank = sizes.shape[1]
    lengths = sizes[:, axis]
    least, most = ops.min(sizes, 0), ops.max(sizes, 0)

    one_long_axis = ops.count(least >= MIN_AUDIO_LENGTH, 0) == 1
    nothing_else = ops.count(most > 1, 0) == 2
    sound = one_long_axis & nothing_else & (least[axis] == 1) & (most[axis] == 2)
    if rank == 2:
        return odd_lengths(ops, lengths) & sound

    has_plane = ops.count(least >= MIN_IMAGE_SIDE, 0) >= 2
    image = has_plane & ops.all((lengths == 1) | (lengths == 3) | (lengths == 4), 0)
    if rank > 3:
        # A fixed axis may be the channels, and then this one counts frames. Where it is last or holds 1
        # and 3, that takes more evidence: (1, C, H, W) is an image with a batch axis, and (4, C, H, W) a clip.
        axes = np.arange(rank)
        fixed = (least == most) & (most >= 1) & (most <= MAX_CHANNELS)
        grey_and_colour = (least[axis] == 1) & ops.any(lengths == 3, 0)
        may_be_channels = (most == 3) | ((most == 1) & (axes > axis)) | (axes == rank - 1)
        may_be_channels = may_be_channels | (~grey_and_colour & (axis < rank - 1))
        image = image & ~ops.any(fixed & may_be_channels, 0)
    return odd_lengths(ops, lengths) & (image | sound)


def moved_channels(ops: SizeOps, sizes: NativeArray, first: int, second: int) -> NativeArray:
    """Images or clips whose channels are on one of two axes, where the others have them on the other."""
    first_lengths, second_lengths = sizes[:, first], sizes[:, second]
    on_first = first_lengths < second_lengths
    few, many = (
        ops.where(on_first, first_lengths, second_lengths),
        ops.where(on_first, second_lengths, first_lengths),
    )
    has_plane = ops.count(sizes >= MIN_IMAGE_SIDE, 1) >= 2
    each_has_channels = ops.all(has_plane & (few >= 1) & (few <= MAX_CHANNELS) & (many > MAX_CHANNELS), 0)
    beyond_chance = _all_equal(ops, few) | (ops.min(many, 0) >= _MIN_SEQUENCE_LENGTH)
    return _minority(ops, on_first) & each_has_channels & beyond_chance


def transposed(ops: SizeOps, sizes: NativeArray, first: int, second: int, *, features: bool) -> NativeArray:
    """Matrices such as (80, T) among (T, 80): all share one length, on either of two axes.

    Grey photographs with a fixed short side do so too, as landscapes and portraits. So that length has to be
    small, or the matrices longer than photographs are, unless `features` says that they are no pictures.
    """
    first_lengths, second_lengths = sizes[:, first], sizes[:, second]
    is_matrix = ops.all(ops.prod(sizes, 1) == first_lengths * second_lengths, 0)
    shared, odd = _moved_length(ops, first_lengths, second_lengths)

    long, short = (
        ops.where(first_lengths > second_lengths, first_lengths, second_lengths),
        ops.where(first_lengths > second_lengths, second_lengths, first_lengths),
    )
    # The ratios are written in integers: more than 2.5 times as long as wide.
    elongated = (long >= _MIN_SEQUENCE_LENGTH) & (2 * long > 5 * short)
    mostly_elongated = ops.count(elongated, 0) > ops.count(~elongated, 0)
    # Samples of one size and its mirror image are portraits and landscapes, unless they are mere strips.
    not_rotated = (
        (shared <= MAX_CHANNELS)
        | ~_all_equal(ops, first_lengths + second_lengths)
        | ops.all(long > 8 * short, 0)
    )
    return odd & is_matrix & ((mostly_elongated & not_rotated) | features)


def moved_bands(ops: SizeOps, sizes: NativeArray) -> NativeArray:
    """Stacks such as (64, 64, 13) among (13, 64, 64): all share one length, on the first axis or on the last."""
    _, odd = _moved_length(ops, sizes[:, 0], sizes[:, 2])
    # Two samples may share a length by chance.
    beyond_chance = (ops.count(sizes[:, 0] >= 0, 0) > 2) | _all_equal(ops, ops.prod(sizes, 1))
    return odd & beyond_chance & ops.all(ops.min(sizes, 1) > MAX_CHANNELS, 0)


def _moved_length(
    ops: SizeOps, first_lengths: NativeArray, second_lengths: NativeArray
) -> tuple[NativeArray, NativeArray]:
    """The length that every sample has on one of two axes, and the fewer samples that have it on the other."""
    shared = ops.where(
        ops.all((first_lengths == first_lengths[0]) | (second_lengths == first_lengths[0]), 0),
        first_lengths[0],
        second_lengths[0],
    )
    all_share = ops.all((first_lengths == shared) | (second_lengths == shared), 0) & (shared > 0)
    on_first, on_second = second_lengths != shared, first_lengths != shared
    firsts, seconds = ops.count(on_first, 0), ops.count(on_second, 0)
    odd = (on_first & (firsts <= seconds)) | (on_second & (seconds <= firsts))
    return shared, odd & all_share


def mismatched_labels(
    ops: SizeOps,
    label: NativeArray,
    images: Sequence[NativeArray],
    *,
    known_to_fit: bool,
    may_be_photo: bool,
) -> NativeArray:
    """Label maps that fit none of their sample's images, where at least as many others do.

    Args:
        known_to_fit: Whether samples outside the batch have shown that this field fits its image.
        may_be_photo: Whether three channels would make the field a second photograph, of any size.
    """
    present = _has_label_and_image(ops, label, images)
    fits = _fits(ops, label, images, 2)
    fitting, misfits = ops.count(fits, 1), ops.count(~fits & present, 1)
    # One label in two may fit at a stride by chance, and labels of one fixed size may.
    fits_at_stride = (
        (fitting > misfits) & (fitting >= 2) & ~ops.all(ops.min(label, 0) == ops.max(label, 0), 0)
    )
    at_full_size = (((fitting >= misfits) & (fitting >= 1)) | known_to_fit) & (_STRIDES == 1)
    odd = ops.any((fits_at_stride | at_full_size)[:, None] & ~fits, 0)

    volumes = [image for image in images if image.shape[1] >= 3]
    if volumes and label.shape[1] >= 3:
        fits = _fits(ops, label, volumes, 3)[0]
        fitting = ops.count(fits, 0)
        odd = odd | (~fits & (fitting >= 2) & (fitting > ops.count(~fits & present, 0)))
    if may_be_photo and label.shape[1] >= 3:
        odd = odd & ~ops.all((label[:, -3] == 3) | (label[:, -1] == 3), 0)
    return odd & present


def fitting_share(ops: SizeOps, label: NativeArray, images: Sequence[NativeArray]) -> NativeArray:
    """For each stride, starting at 1, the share of the label maps that fit an image."""
    present = ops.count(_has_label_and_image(ops, label, images), 0)
    return ops.count(_fits(ops, label, images, 2), 1) / ops.where(present > 0, present, 1)


def _has_label_and_image(ops: SizeOps, label: NativeArray, images: Sequence[NativeArray]) -> NativeArray:
    has_image = ops.all(images[0] > 0, 1)
    for image in images[1:]:
        has_image = has_image | ops.all(image > 0, 1)
    return has_image & ops.all(label > 0, 1)


def _fits(ops: SizeOps, label: NativeArray, images: Sequence[NativeArray], depth: int) -> NativeArray:
    """`[strides, B]`: whether the last `depth` spatial axes are an image's, divided by the stride."""
    strides = _STRIDES[:, None, None]
    fits: NativeArray = False
    for label_sides in _spatial_sizes(ops, label, depth):
        for image in images:
            for image_sides in _spatial_sizes(ops, image, depth):
                close = abs(label_sides[None] * strides - image_sides[None]) < strides
                fits = (
                    ops.all(close & (image_sides >= MIN_IMAGE_SIDE) & (label_sides > MAX_CHANNELS), 2) | fits
                )
    return fits & ops.all(label > 0, 1)


def _spatial_sizes(ops: SizeOps, sizes: NativeArray, depth: int) -> list[NativeArray]:
    """The `depth` axes that may be spatial: the last, or those before the channels at the end."""
    if sizes.shape[1] == depth:
        return [sizes]
    last, before_last = sizes[:, -depth:], sizes[:, -depth - 1 : -1]
    if sizes.shape[1] == 3:
        return [last, before_last]  # Any number of bands, classes or objects may stand on either side.
    return [ops.where(ops.max(sizes[:, -1], 0) <= MAX_CHANNELS, before_last, last)]


def _all_equal(ops: SizeOps, lengths: NativeArray) -> NativeArray:
    return ops.min(lengths, 0) == ops.max(lengths, 0)


def _minority(ops: SizeOps, flags: NativeArray) -> NativeArray:
    """The flagged samples or the others, whichever are fewer. In a tie, all samples."""
    flagged, unflagged = ops.count(flags, 0), ops.count(~flags, 0)
    return (flags & (flagged <= unflagged)) | (~flags & (unflagged <= flagged))
