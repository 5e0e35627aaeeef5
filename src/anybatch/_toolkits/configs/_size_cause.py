"""Finding which of a config's transforms leaves images of different sizes.

A few samples are read again and again, and the image's shape is noted before and after each transform:

                          one read          another
    (in)                  (48, 48, 3)       (48, 48, 3)
    ResizeStepScaling     (36, 36, 3)       (72, 72, 3)     <- one shape went in and two came out
    Normalize             (36, 36, 3)       (72, 72, 3)

Only the steps after the last one that always gives the same shape, such as a crop, can be the cause.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple, TypeAlias

import numpy as np

from anybatch._doctor import (
    CheckContext,
    ScannedField,
    TransformCall,
    TransformStep,
    height_and_width,
    trace_transforms,
)
from anybatch._toolkits.configs._yaml import YamlList

_FEWEST_READS = 12
_MOST_READS = 48

_TracedRead: TypeAlias = dict[int, TransformCall]
"""One read of a sample: the call of each transform, by its position."""


@dataclass(frozen=True)
class SizeCause:
    """Why images differ in size.

    Attributes:
        kind: "changing" for a random step, "aspect" for one that passes on the files' shapes, or else "ragged".
        explanation: A sentence that names the step and its line.
        details: Two reads, step by step.
        size: The commonest height and width that went into that step, or that came out of a resize.
        last_resize: The position of the last step that changed a size, or -1.
    """

    kind: str
    explanation: str
    details: list[str]
    size: tuple[int, ...]
    last_resize: int


class _RandomStep(NamedTuple):
    """A step that was given one shape and returned two, with the reads that show it."""

    position: int
    first: _TracedRead
    second: _TracedRead


def unlike_pair(context: CheckContext, field: ScannedField) -> tuple[int, int] | None:
    """The smallest valid sample, and the largest of another shape. None if they all have one shape."""
    rows = np.flatnonzero(field.has_shape & ~context.faulty)
    if not len(rows):
        return None
    shapes = field.shapes[rows]
    elements = shapes.prod(axis=1, dtype=np.float64)
    smallest = elements.argmin()
    differs = (shapes != shapes[smallest]).any(axis=1)
    if not differs.any():
        return None
    largest_other = rows[differs][elements[differs].argmax()]
    return int(rows[smallest]), int(largest_other)


def find_size_cause(
    context: CheckContext, rows: Sequence[int], transforms: Sequence[object], entries: object
) -> SizeCause | None:
    """None if all reads of these samples gave one size, or if the config's `entries` do not list the transforms."""
    if not isinstance(entries, YamlList) or len(entries) != len(transforms):
        return None
    steps = [TransformStep(transform, position, None) for position, transform in enumerate(transforms)]
    names = [f"{step.name} ({line})" for step, line in zip(steps, entries.lines)]
    reads = _trace_reads(context, rows, steps)
    uneven = _uneven_steps(reads)
    if not uneven:
        return None
    last_resize = _last_resize(reads)

    random_step = _find_random_step(reads)
    if random_step is not None:
        position = random_step.position
        explanation = (
            f"{names[position]} gives another size on each read, and no later step evens the sizes out."
        )
        size = _commonest_size([read[position].before for read in reads if position in read])
        return SizeCause("changing", explanation, _side_by_side(random_step), size, last_resize)

    size = _commonest_size([read[max(read)].after for read in reads if read])
    if last_resize >= uneven[0]:
        explanation = f"The files differ in shape, and {names[last_resize]} does not bring them to one size."
        return SizeCause("aspect", explanation, [], size, last_resize)
    explanation = "The files differ in size, and no step evens the sizes out."
    return SizeCause("ragged", explanation, [], size, last_resize)


def _trace_reads(context: CheckContext, rows: Sequence[int], steps: list[TransformStep]) -> list[_TracedRead]:
    reads: list[_TracedRead] = []
    for row in islice(cycle(rows), _MOST_READS):
        sample, calls = trace_transforms(partial(context.sample, row), steps)
        if sample is not None:
            reads.append({call.step.position or 0: call for call in calls if call.after})
        if len(reads) >= _FEWEST_READS and _find_random_step(reads):
            break
    return reads


def _last_resize(reads: Sequence[_TracedRead]) -> int:
    last = -1
    for read in reads:
        for position, call in read.items():
            if _changes_size(call):
                last = max(last, position)
    return last


def _changes_size(call: TransformCall) -> bool:
    if not _is_given_an_image(call):
        return False
    return height_and_width(call.before or ()) != height_and_width(call.after or ())


def _is_given_an_image(call: TransformCall) -> bool:
    """False for the step that decodes the file."""
    return call.before is not None and len(call.before) == len(call.after or ())


def _commonest_size(shapes: Sequence[tuple[int, ...] | None]) -> tuple[int, ...]:
    sizes = [height_and_width(shape) for shape in shapes if shape]
    return max(sizes, key=sizes.count)


def _uneven_steps(reads: Sequence[_TracedRead]) -> list[int]:
    """The positions after the last step that always gave one shape."""
    uneven: list[int] = []
    for position in sorted(set().union(*reads)):
        shapes = {read[position].after for read in reads if position in read}
        if len(shapes) == 1:
            uneven.clear()
        else:
            uneven.append(position)
    return uneven


def _find_random_step(reads: Sequence[_TracedRead]) -> _RandomStep | None:
    for position in _uneven_steps(reads):
        read_by_input: dict[tuple[int, ...] | None, _TracedRead] = {}
        for read in reads:
            call = read.get(position)
            if call is not None and _is_given_an_image(call):
                earlier = read_by_input.setdefault(call.before, read)
                if earlier[position].after != call.after:
                    return _RandomStep(position, earlier, read)
    return None


def _side_by_side(step: _RandomStep) -> list[str]:
    width = max(len(call.step.name) for call in step.first.values())
    lines = ["Two reads, step by step:"]
    for position in sorted(step.first.keys() & step.second.keys()):
        if position < step.position:
            continue
        one, other = step.first[position], step.second[position]
        line = f"  {one.step.name:<{width}}  {one.after!s:<18} {other.after!s:<18}"
        if position == step.position:
            lines.append(f"  {'(in)':<{width}}  {one.before!s:<18} {other.before}")
            line += " <- here"
        lines.append(line.rstrip())
    return lines
