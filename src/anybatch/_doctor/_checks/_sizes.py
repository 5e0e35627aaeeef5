"""Why sizes vary: a random transform, a few odd samples, a resize that keeps the aspect ratio, or the data."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import numpy as np

from anybatch._backends import Shape
from anybatch._collate import SMALLEST_SIDE
from anybatch._core import Array, Path, dtype_kind, first_few
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._context import CheckContext
from anybatch._doctor._fixes import even_sizes
from anybatch._doctor._results import Skipped
from anybatch._doctor._scanning import SampleInspector, ScannedField
from anybatch._doctor._transforms import (
    TransformCall,
    find_random_step,
    height_and_width,
    last_resize,
    trace_transforms,
)

_PADDLEDET = (
    " In PaddleDetection's own reader use PadGT or `collate_batch: false`; PadBatch pads images only."
)
_EVEN_OUT = (
    "If that is meant, pad. If not, end the pipeline with a resize or a crop to one size, which labels and "
    "boxes must follow."
)
_REREADS = 16
_INDICES = re.compile(r"index|indices|idx|edge|face|span|start|end\b|offset|position")
_TRACES = 40
_NEARLY_ALL = 0.9
_HUGE, _APART = 16, 5
"""An outlier has this many times the median's elements, and this many times those of any ordinary sample."""


def check_sizes(context: CheckContext) -> None:
    survey = context.survey()
    main = [context.all_fields[path] for path in survey.choose()]
    if context.image is not None and context.image.path in survey.tables and context.image not in main:
        main.insert(0, context.image)
    del survey
    reported: set[Path] = set()
    for field in main:
        if field.path in reported or field.role == "boxes" or not (field.has_shape & ~context.faulty).any():
            continue
        reported.update(context.partners(field.path))
        if _changing(context, field):
            continue
        _huge(context, field)
        if context.file_dataset and not context.file_dataset.has_one_size:
            continue
        if not _few_differ(context, field):
            _keeps_aspect(context, field)


def _valid_shapes(context: CheckContext, field: ScannedField) -> tuple[Array, Array]:
    rows = np.flatnonzero(field.has_shape & ~context.faulty).astype(np.uint32)
    return rows, field.shapes[rows]


def _shape_in(context: CheckContext, sample: object, field: ScannedField) -> Shape | None:
    inspector = SampleInspector(context.collator)
    with suppress(Exception):
        inspector.sample(0, sample)
        inspector.log.count = 1
        return tuple(inspector.log.groups()[field.path][0].shapes[0].tolist())
    return None


def _changing(context: CheckContext, field: ScannedField) -> bool:
    rows, table = _valid_shapes(context, field)
    unlike = rows[(table != np.median(table, axis=0)).any(axis=1)]
    if context.stream and len(unlike):
        message = f"Whether the size of {field.name} changes between reads, since a stream is read once."
        context.skipped.append(Skipped("check", message, field.path_spec))
    if context.stream or context.file_dataset or (not len(unlike) and len(rows) > 2 * _REREADS):
        return False
    # A transform that acts only now and then has left its mark on the samples that are unlike the rest.
    chosen = dict.fromkeys(row for some_ in (unlike, rows) for row in some_[:: len(some_) // 8 + 1].tolist())
    shapes = {row: [tuple(field.shapes[row].tolist())] for row in chosen}
    for row in islice(cycle(chosen), _REREADS if len(rows) < 2 * _REREADS else _REREADS // 2):
        if shape := _shape_in(context, context.sample(row), field):
            shapes[row].append(shape)
    changed = {row: list(dict.fromkeys(seen)) for row, seen in sorted(shapes.items()) if len(set(seen)) > 1}
    if not changed:
        reread = sum(len(seen) > 1 for seen in shapes.values())
        if len(unlike):
            context.note_partial_check(
                rows, reread, f"Whether the size of {field.name} changes between reads"
            )
        return False
    row = next(iter(changed))
    names = [context.all_fields[path].name for path in context.partners(field.path)]
    fields = field.name + (f" and {first_few(names)}" if names else "")
    message = f"The size of {fields} changes from one read of a sample to the next."
    advice, fix, details = _EVEN_OUT, "", []
    if found := _responsible(context, field, row):
        first, steps = found
        message += f" {first.step} was observed to cause it, and no later step evens the sizes out."
        details = [f"Two reads of index {row}, step by step:", *steps]
        if first.before and first.after and min(len(first.before), len(first.after)) > 1:
            before = first.before if _one_size(context, field, first) else first.after
            offer, fix = even_sizes(context, first, before)
            advice = offer or advice
    else:
        message += " The step responsible was not observed: look for a random resize or crop in the dataset's own code."
    meant = context.user_layout(field.path) is not None
    seen = {row: " then ".join(map(str, shapes[:3])) for row, shapes in changed.items()}
    context.report(
        "changing",
        "note" if meant else "warning",
        field.path,
        list(changed),
        message,
        advice=advice,
        fix=fix,
        seen=seen,
        details=details,
    )
    return True


def _one_size(context: CheckContext, field: ScannedField, call: TransformCall) -> bool:
    """Whether the step's input size is within what it returns, as for a rescale, and unlike a crop."""
    largest = max(high for _, high in field.extent(~context.faulty))
    return call.before is not None and max(height_and_width(call.before)) <= largest


def _responsible(
    context: CheckContext, field: ScannedField, row: int
) -> tuple[TransformCall, list[str]] | None:
    """An observed call of the step to blame, and a line for each step of the two reads that show it."""
    reads: dict[Shape | None, list[TransformCall]] = {}
    for _ in range(_TRACES if context.pipeline.steps else 0):
        sample, calls = trace_transforms(partial(context.sample, row), context.pipeline.steps)
        if shape := _shape_in(context, sample, field):
            reads.setdefault(shape, calls)
        if len(reads) > 1:
            break
    if len(reads) < 2 or not (pair := find_random_step(*reads.values())):
        return None
    first, second = (
        [
            call
            for call in calls
            if call.step.home == pair[0].step.home
            and (call.step.position is None) == (pair[0].step.position is None)
        ]
        for calls in reads.values()
    )
    together = [(a, b) for a, b in zip(first, second) if a.step is b.step][:12] or [pair]
    width = max(len(a.step.name) for a, _ in together)
    lines = [f"  {'(in)':<{width}}  {together[0][0].before!s:<18} {together[0][1].before}"] * bool(
        together[0][0].before
    )
    for a, b in together:
        lines.append(
            f"  {a.step.name:<{width}}  {a.after!s:<18} {b.after!s:<18}{' <- here' * (a is pair[0])}".rstrip()
        )
    return pair[0], lines


def _huge(context: CheckContext, field: ScannedField) -> None:
    rows, table = _valid_shapes(context, field)
    elements = table.prod(axis=1, dtype=np.float64)
    top = np.sort(elements)[-max(len(rows) // 20, 1) - 1 :]
    median = max(float(np.median(elements)), 1)
    gaps = np.flatnonzero((top[1:] >= _APART * top[:-1]) & (top[1:] >= _HUGE * median))
    if len(rows) < 4 or not len(gaps):
        return
    huge = rows[elements > top[gaps[0]]]
    message = (
        f"{field.name} is huge in {context.share(huge)}: up to {top[-1] / median:,.0f} times the median, where no "
        f"other is above {top[gaps[0]] / median:,.1f} times. A batch that holds one is padded to its size."
    )
    advice = "Resize or split these, or bound each batch with budget= in place of batch_size=."
    context.report("outlier", "warning", field.path, huge, message, advice=advice, leave_out=True)


def _few_differ(context: CheckContext, field: ScannedField) -> bool:
    """Samples that miss the one size of nearly all others."""
    rows, table = _valid_shapes(context, field)
    usual = np.sort(table, axis=0)[(len(table) - 1) // 2]
    odd = (table != usual).any(axis=1)
    lengths, share = table[odd], 1 - odd.mean()
    if (
        not odd.any()
        or usual[(lengths != usual).any(axis=0)].min() < SMALLEST_SIDE
        or context.user_layout(field.path)
    ):
        return False
    shape, advice, fix = (
        tuple(usual.tolist()),
        "If that is not meant, resize or crop them. The loader call pads them.",
        "",
    )
    gridded = len(shape) > 2 or field.role in ("image", "mask")
    if np.abs(lengths - usual).max() == 1 and share >= (0.5 if gridded else 0.75):
        name, problem = "off-by-one", "is off by one"
        if (lengths >= usual).all() and _can_trim(context, field):
            advice, fix = (
                "Rounding is the usual cause. The loader call pads; or trim every sample:",
                fixes.trim(field.usual, shape),
            )
    elif share < _NEARLY_ALL and (odd.sum() > 1 or len(rows) < 5):
        return False
    elif not gridded and (lengths <= usual).all():
        return False  # Texts and sounds are often cut to a limit that some do not reach.
    elif _resized(context, field, int(rows[odd][0])):
        return False
    else:
        name, problem = "size", "has another size"
        if gridded and (field.sides()[rows[odd]] == field.sides()[rows[~odd][0], ::-1]).all():
            name, problem = (
                "exif",
                "has height and width swapped, as an EXIF rotation or a portrait photograph gives,",
            )
    message = f"{field.name} {problem} in {context.share(rows[odd])}. The rest are {shape}."
    context.report(name, "warning", field.path, rows[odd], message, advice=advice, fix=fix)
    return True


def _can_trim(context: CheckContext, field: ScannedField) -> bool:
    """Whether the last row can go. A token there ends the text, and another field may match or index it."""
    is_measured = field.role in ("image", "mask") or dtype_kind(field.usual.dtype or "int64") == "f"
    if (
        not is_measured
        or field.usual.kind == "numbers"
        or field.role == "boxes"
        or context.partners(field.path)
    ):
        return False
    return not any(
        _INDICES.search(str(other.path[-1:]).lower()) for other in context.fields if other.is_array
    )


def _resized(context: CheckContext, field: ScannedField, row: int) -> TransformCall | None:
    """The step that gave this sample its size, if it kept the aspect ratio."""
    if context.stream or context.file_dataset or field.role != "image" or not context.pipeline.steps:
        return None
    calls = trace_transforms(partial(context.sample, row), context.pipeline.steps)[1]
    call = last_resize(calls, tuple(field.sides()[row].tolist()))
    if call is None or call.before is None or call.after is None or len(call.before) < 2:
        return None
    (height, width), (new_height, new_width) = height_and_width(call.before), height_and_width(call.after)
    return call if abs(new_height * width - new_width * height) <= height + width else None


def _keeps_aspect(context: CheckContext, field: ScannedField) -> None:
    if field.role != "image" or context.file_dataset:
        return
    rows = _valid_shapes(context, field)[0]
    sizes = field.sides()[rows]
    short, long = sizes.min(axis=1), sizes.max(axis=1)
    at_short, at_long = short == short.max(), long == long.max()
    if (sizes == sizes[0]).all() or not (at_short | at_long).all():
        return
    examples = sorted(
        {int(rows[pick(sizes[:, 0] / sizes[:, 1].clip(min=1))]) for pick in (np.argmin, np.argmax)}
    )
    call = _resized(context, field, examples[0]) or _resized(context, field, examples[-1])
    if not call and len({*(sizes[:, 0] > sizes[:, 1]).tolist()}) < 2:
        return
    if at_short.all():
        rule = f"The short side of {field.name} is always {short.max()}"
    elif not call and (len(rows) < 4 or at_short.sum() < 2):
        return
    elif at_long.all():
        rule = f"The long side of {field.name} is always {long.max()}"
    else:
        rule = f"{field.name} always has a short side of {short.max()} or a long side of {long.max()}"
    cause = f"{call.step} was observed to keep" if call else "That is the mark of a resize that keeps"
    advice = "A fixed size would distort the images. Pad them, in batches of like shape."
    message = f"{rule}. {cause} the aspect ratio, so portrait and landscape images cannot be stacked."
    context.report(
        "aspect", "note", field.path, examples, message, advice=advice, details=[str(call)] if call else []
    )


def note_ragged(context: CheckContext) -> None:
    """Fields that vary and have no finding that says why."""
    explained = {f.path for f in context.findings if f.kind in ("changing", "aspect", "size", "off-by-one")}
    reported: set[Path] = set()
    for field in context.fields_images_first:
        if field.path in reported | context.kept or not (field.is_array or field.usual.kind == "entries"):
            continue
        varied = [
            (axis, low, high) for axis, (low, high) in enumerate(field.extent(~context.faulty)) if low < high
        ]
        others = context.partners(field.path)
        rows, table = _valid_shapes(context, field)
        if varied:
            reported.update(others)
        if not varied or not len(rows) or field.path_spec in explained:
            continue
        if field.stays_list:
            message = f"{field.name} is a list of {varied[0][1]:,} to {varied[0][2]:,} entries."
            advice = (
                "Stock collators need lists of one length, so use the loader call, which keeps each whole."
            )
        else:
            ranges = ", and ".join(f"axis {axis} from {low:,} to {high:,}" for axis, low, high in varied)
            message, advice = (
                f"{field.name} varies on {ranges}.",
                "Stock collators can only stack, so use the loader call, which pads.",
            )
        if others:
            names = first_few([context.all_fields[path].name for path in others], 6)
            message += f" {names} {'vary' if others[1:] else 'varies'} with it."
        if field.role == "boxes" and hasattr(context.dataset, "roidbs"):
            advice += _PADDLEDET
        elements = table.prod(axis=1, dtype=np.float64)
        different = rows[(table != table[elements.argmin()]).any(axis=1)]
        ends = {
            int(rows[elements.argmin()]),
            int(different[field.shapes[different].prod(axis=1, dtype=np.float64).argmax()]),
        }
        context.report("ragged", "note", field.path, sorted(ends), message, advice=advice)
