"""Sizes that change from one read of a sample to the next, and the random transform that causes it.

A few samples are read again. If one gives another shape, it is read under `trace_transforms` until two reads differ.
The step to blame is the last that was given one shape in both and returned two:

    (in)               (512, 512, 3)      (512, 512, 3)
    ResizeStepScaling  (384, 384, 3)      (640, 640, 3)      <- here
    Normalize          (384, 384, 3)      (640, 640, 3)

A report says "observed" only of a step that was seen at work.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import numpy as np

from anybatch._backends import Shape
from anybatch._core import Array, Tree, first_few
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import Severity, Skipped
from anybatch._doctor._scanning import SampleInspector, ScannedField
from anybatch._doctor._transforms import (
    TransformCall,
    TransformStep,
    find_random_step,
    height_and_width,
    trace_transforms,
)

_EVEN_OUT = (
    "If that is meant, pad. If not, end the pipeline with a resize or a crop to one size, which labels and "
    "boxes must follow."
)
_REREADS = 16
_MOST_TRACES = 40
_MOST_STEPS_SHOWN = 12


def report_random_sizes(context: CheckContext, field: ScannedField) -> bool:
    """Add a finding if the field's size changes between reads, and return whether it does."""
    changed = _read_again(context, field)
    if not changed:
        return False
    subject = field.name
    partners = [context.all_fields[path].name for path in context.partners(field.path)]
    if partners:
        subject += f" and {first_few(partners)}"
    message = f"The size of {subject} changes from one read of a sample to the next."
    advice = _EVEN_OUT
    fix = ""
    details = []

    row = next(iter(changed))
    if observed := _observe_cause(context, field, row):
        call, lines = observed
        message += f" {call.step} was observed to cause it, and no later step evens the sizes out."
        details = [f"Two reads of index {row}, step by step:", *lines]
        if call.before and call.after and min(len(call.before), len(call.after)) > 1:
            # A rescale returns sizes around that of its input. A crop's input is larger than anything it returns.
            longest = max(high for _, high in context.extent(field))
            is_rescale = max(height_and_width(call.before)) <= longest
            offer, fix = fixes.even_sizes(context, call, call.before if is_rescale else call.after)
            advice = offer or advice
    else:
        message += " The step responsible was not observed: look for a random resize or crop in the dataset's own code."

    severity: Severity = "warning" if context.user_layout(field.path) is None else "note"
    seen = {row: " then ".join(map(str, shapes[:3])) for row, shapes in changed.items()}
    context.report(
        "changing",
        severity,
        field.path,
        list(changed),
        message,
        advice=advice,
        fix=fix,
        seen=seen,
        details=details,
    )
    return True


def _read_again(context: CheckContext, field: ScannedField) -> dict[int, list[Shape]]:
    """Read a few samples again. Returns those that gave several shapes, with their shapes."""
    rows = context.valid_rows(field)
    shapes = field.shapes[rows]
    unusual = rows[(shapes != np.median(shapes, axis=0)).any(axis=1)]
    question = f"Whether the size of {field.name} changes between reads"
    if context.stream and len(unusual):
        context.skipped.append(Skipped("check", f"{question}, since a stream is read once.", field.path_spec))
    if context.stream or context.file_dataset:
        return {}
    if not len(unusual) and len(rows) > 2 * _REREADS:
        return {}  # So many samples have one size that no random step can be changing it.

    # A transform that acts only now and then has left its mark on the unusual samples, so they go first.
    chosen = _spread(unusual) + _spread(rows)
    reads = {row: [tuple(field.shapes[row].tolist())] for row in chosen}
    rereads = _REREADS if len(rows) < 2 * _REREADS else _REREADS // 2
    for row in islice(cycle(reads), rereads):
        if shape := _shape_in(context, context.sample(row), field):
            reads[row].append(shape)
    changed = {}
    for row in sorted(reads):
        different = list(dict.fromkeys(reads[row]))
        if len(different) > 1:
            changed[row] = different
    if not changed and len(unusual):
        context.note_partial_check(rows, sum(len(seen) > 1 for seen in reads.values()), question)
    return changed


def _spread(rows: Array) -> list[int]:
    """Up to eight of the rows, evenly spaced."""
    return list(rows[:: len(rows) // 8 + 1].tolist())


def _shape_in(context: CheckContext, sample: Tree, field: ScannedField) -> Shape | None:
    """The field's shape in one sample, as the scan would log it."""
    inspector = SampleInspector(context.collator)
    with suppress(Exception):
        inspector.sample(0, sample)
        inspector.log.count = 1
        group = inspector.log.groups()[field.path][0]
        return tuple(group.shapes[0].tolist())
    return None


def _observe_cause(
    context: CheckContext, field: ScannedField, row: int
) -> tuple[TransformCall, list[str]] | None:
    """A call of the step to blame, and a line for each step of the two reads that show it."""
    if not context.pipeline.steps:
        return None
    reads: dict[Shape, list[TransformCall]] = {}
    for _ in range(_MOST_TRACES):
        sample, calls = trace_transforms(partial(context.sample, row), context.pipeline.steps)
        if shape := _shape_in(context, sample, field):
            reads.setdefault(shape, calls)
        if len(reads) == 2:
            break
    else:
        return None
    first_read, second_read = reads.values()
    blamed = find_random_step(first_read, second_read)
    if blamed is None:
        return None
    call = blamed[0]
    pairs = zip(_beside(call.step, first_read), _beside(call.step, second_read))
    shown = [(one, other) for one, other in pairs if one.step is other.step]
    return call, _side_by_side(shown[:_MOST_STEPS_SHOWN] or [blamed], call)


def _beside(step: TransformStep, calls: list[TransformCall]) -> Iterator[TransformCall]:
    """The calls of the steps that are in the same list as this one."""
    for call in calls:
        both_listed_or_neither = (call.step.position is None) == (step.position is None)
        if both_listed_or_neither and call.step.list_source == step.list_source:
            yield call


def _side_by_side(pairs: list[tuple[TransformCall, TransformCall]], blamed: TransformCall) -> list[str]:
    width = max(len(one.step.name) for one, _ in pairs)
    lines = []
    one, other = pairs[0]
    if one.before:
        lines.append(f"  {'(in)':<{width}}  {one.before!s:<18} {other.before}")
    for one, other in pairs:
        line = f"  {one.step.name:<{width}}  {one.after!s:<18} {other.after!s:<18}"
        if one is blamed:
            line += " <- here"
        lines.append(line.rstrip())
    return lines
