"""Why sizes vary: a random transform, a few odd samples, a resize that keeps the aspect ratio, or the data."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from anybatch._collate import MIN_IMAGE_SIDE
from anybatch._core import Array, Path, dtype_kind, first_few
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._checks._random_sizes import report_random_sizes
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import ScannedField
from anybatch._doctor._transforms import TransformCall, height_and_width, last_resize, trace_transforms

_PADDLEDET = (
    " In PaddleDetection's own reader use PadGT or `collate_batch: false`; PadBatch pads images only."
)
_INDICES = re.compile(r"index|indices|idx|edge|face|span|start|end\b|offset|position")
_NEARLY_ALL = 0.9
_HUGE, _APART = 16, 5
"""An outlier has this many times the median's elements, and this many times those of any ordinary sample."""


def check_sizes(context: CheckContext) -> None:
    covered: set[Path] = set()
    for field in _main_fields(context):
        if field.path in covered or field.role == "boxes" or not len(context.valid_rows(field)):
            continue
        covered.update(context.partners(field.path))
        if report_random_sizes(context, field):
            continue
        _report_outliers(context, field)
        if context.file_dataset and not context.file_dataset.has_one_size:
            continue
        if not _report_few_differ(context, field):
            _report_aspect(context, field)


def _main_fields(context: CheckContext) -> list[ScannedField]:
    """The image, and the fields that a loader would plan on."""
    survey = context.survey()
    fields = [context.all_fields[path] for path in survey.choose()]
    if context.image is not None and context.image.path in survey.tables and context.image not in fields:
        fields.insert(0, context.image)
    return fields


def _valid_shapes(context: CheckContext, field: ScannedField) -> tuple[Array, Array]:
    """The indices of the valid samples, and their shapes."""
    rows = context.valid_rows(field).astype(np.uint32)
    return rows, field.shapes[rows]


def _report_outliers(context: CheckContext, field: ScannedField) -> None:
    rows, shapes = _valid_shapes(context, field)
    elements = shapes.prod(axis=1, dtype=np.float64)
    median = max(float(np.median(elements)), 1)
    # Outliers are the samples above a wide gap, among the largest twentieth.
    most_outliers = max(len(rows) // 20, 1)
    largest = np.sort(elements)[-most_outliers - 1 :]
    gaps = np.flatnonzero((largest[1:] >= _APART * largest[:-1]) & (largest[1:] >= _HUGE * median))
    if len(rows) < 4 or not len(gaps):
        return
    largest_ordinary = largest[gaps[0]]
    huge = rows[elements > largest_ordinary]
    message = (
        f"{field.name} is huge in {context.share(huge)}: up to {largest[-1] / median:,.0f} times the median, where "
        f"no other is above {largest_ordinary / median:,.1f} times. A batch that holds one is padded to its size."
    )
    advice = "Resize or split these, or bound each batch with budget= in place of batch_size=."
    context.report("outlier", "warning", field.path, huge, message, advice=advice, leave_out=True)


def _report_few_differ(context: CheckContext, field: ScannedField) -> bool:
    """Add a finding if a few samples miss the one size of nearly all others, and return whether they do."""
    rows, shapes = _valid_shapes(context, field)
    usual = np.sort(shapes, axis=0)[(len(shapes) - 1) // 2]
    is_odd = (shapes != usual).any(axis=1)
    if not is_odd.any() or context.user_layout(field.path):
        return False
    odd_rows, odd_shapes = rows[is_odd], shapes[is_odd]
    differing_axes = (odd_shapes != usual).any(axis=0)
    if usual[differing_axes].min() < MIN_IMAGE_SIDE:
        return False  # Such an axis counts things, such as boxes.

    usual_shape = tuple(usual.tolist())
    usual_share = 1 - is_odd.mean()
    is_grid = len(usual_shape) > 2 or field.role in ("image", "mask")
    advice = "If that is not meant, resize or crop them. The loader call pads them."
    fix = ""
    if np.abs(odd_shapes - usual).max() == 1 and usual_share >= (0.5 if is_grid else 0.75):
        kind, problem = "off-by-one", "is off by one"
        if (odd_shapes >= usual).all() and _can_trim(context, field):
            advice = "Rounding is the usual cause. The loader call pads; or trim every sample:"
            fix = fixes.trim(field.usual, usual_shape)
    elif usual_share < _NEARLY_ALL and (len(odd_rows) > 1 or len(rows) < 5):
        return False
    elif not is_grid and (odd_shapes <= usual).all():
        return False  # Texts and sounds are often cut to a limit that some do not reach.
    elif _proportional_resize(context, field, int(odd_rows[0])):
        return False
    elif is_grid and (field.sides()[odd_rows] == field.sides()[rows[~is_odd][0], ::-1]).all():
        kind, problem = (
            "exif",
            "has height and width swapped, as an EXIF rotation or a portrait photograph gives,",
        )
    else:
        kind, problem = "size", "has another size"
    message = f"{field.name} {problem} in {context.share(odd_rows)}. The rest are {usual_shape}."
    context.report(kind, "warning", field.path, odd_rows, message, advice=advice, fix=fix)
    return True


def _can_trim(context: CheckContext, field: ScannedField) -> bool:
    """Whether the last row can go. A token there ends the text, and another field may match or index it."""
    is_measurement = field.role in ("image", "mask") or dtype_kind(field.usual.dtype or "int64") == "f"
    if not is_measurement or field.usual.kind == "numbers" or field.role == "boxes":
        return False
    if context.partners(field.path):
        return False
    keys = [str(other.path[-1:]).lower() for other in context.fields if other.is_array]
    return not any(map(_INDICES.search, keys))


def _proportional_resize(context: CheckContext, field: ScannedField, row: int) -> TransformCall | None:
    """The step that gave this sample its size, if it kept the aspect ratio."""
    if context.stream or context.file_dataset or field.role != "image" or not context.pipeline.steps:
        return None
    _, calls = trace_transforms(partial(context.sample, row), context.pipeline.steps)
    call = last_resize(calls, tuple(field.sides()[row].tolist()))
    if call is None or call.before is None or call.after is None or len(call.before) < 2:
        return None
    height, width = height_and_width(call.before)
    new_height, new_width = height_and_width(call.after)
    # The two ratios are equal, apart from rounding to whole pixels.
    keeps_ratio = abs(new_height * width - new_width * height) <= height + width
    return call if keeps_ratio else None


def _report_aspect(context: CheckContext, field: ScannedField) -> None:
    """Images that all have one short side or one long side."""
    if field.role != "image" or context.file_dataset:
        return
    rows = context.valid_rows(field)
    sizes = field.sides()[rows]
    short, long = sizes.min(axis=1), sizes.max(axis=1)
    at_short, at_long = short == short.max(), long == long.max()
    if (sizes == sizes[0]).all() or not (at_short | at_long).all():
        return
    heights, widths = sizes.T
    ratios = heights / widths.clip(min=1)
    examples = sorted({int(rows[ratios.argmin()]), int(rows[ratios.argmax()])})
    call = _proportional_resize(context, field, examples[0]) or _proportional_resize(
        context, field, examples[-1]
    )
    is_portrait = heights > widths
    if not call and (is_portrait.all() or not is_portrait.any()):
        return
    if at_short.all():
        rule = f"The short side of {field.name} is always {short.max()}"
    elif not call and (len(rows) < 4 or at_short.sum() < 2):
        return
    elif at_long.all():
        rule = f"The long side of {field.name} is always {long.max()}"
    else:
        rule = f"{field.name} always has a short side of {short.max()} or a long side of {long.max()}"

    cause = "That is the mark of a resize that keeps"
    details = []
    if call:
        cause = f"{call.step} was observed to keep"
        details.append(str(call))
    message = f"{rule}. {cause} the aspect ratio, so portrait and landscape images cannot be stacked."
    advice = "A fixed size would distort the images. Pad them, in batches of like shape."
    context.report("aspect", "note", field.path, examples, message, advice=advice, details=details)


def note_ragged(context: CheckContext) -> None:
    """Add a note for each field that varies and has no finding that says why. One note covers its partners too."""
    explanations = ("changing", "aspect", "size", "off-by-one")
    explained = {finding.path for finding in context.findings if finding.kind in explanations}
    covered: set[Path] = set()
    for field in context.fields_images_first:
        if field.path in covered or field.path in context.kept:
            continue
        if not (field.is_array or field.usual.kind == "entries") or not context.ragged_axes(field):
            continue
        covered.update(context.partners(field.path))
        if field.path_spec not in explained and len(context.valid_rows(field)):
            _report_ragged(context, field)


def _report_ragged(context: CheckContext, field: ScannedField) -> None:
    extent = context.extent(field)
    ranges = {axis: "{:,} to {:,}".format(*extent[axis]) for axis in context.ragged_axes(field)}
    if field.stays_list:
        message = f"{field.name} is a list of {ranges[0]} entries."
        advice = "Stock collators need lists of one length, so use the loader call, which keeps each whole."
    else:
        axes = ", and ".join(f"axis {axis} from {lengths}" for axis, lengths in ranges.items())
        message = f"{field.name} varies on {axes}."
        advice = "Stock collators can only stack, so use the loader call, which pads."
    partners = [context.all_fields[path].name for path in context.partners(field.path)]
    if partners:
        verb = "vary" if len(partners) > 1 else "varies"
        message += f" {first_few(partners, 6)} {verb} with it."
    if field.role == "boxes" and hasattr(context.dataset, "roidbs"):
        advice += _PADDLEDET

    # The examples are the smallest sample, and the largest that has another shape.
    rows, shapes = _valid_shapes(context, field)
    elements = shapes.prod(axis=1, dtype=np.float64)
    smallest = elements.argmin()
    differs = (shapes != shapes[smallest]).any(axis=1)
    examples = [int(rows[smallest]), int(rows[differs][elements[differs].argmax()])]
    context.report("ragged", "note", field.path, sorted(examples), message, advice=advice)
