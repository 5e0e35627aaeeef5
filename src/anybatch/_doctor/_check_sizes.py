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
from anybatch._doctor._case import Case
from anybatch._doctor._even_sizes import even_sizes
from anybatch._doctor._inspect import Inspector
from anybatch._doctor._skipped import Skipped
from anybatch._doctor._trace import Call, blame, last_resize, sides, trace
from anybatch._doctor._track import Track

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


def check_sizes(case: Case) -> None:
    survey = case.survey()
    main = [case.all_tracks[path] for path in survey.choose()]
    if case.image is not None and case.image.path in survey.tables and case.image not in main:
        main.insert(0, case.image)
    del survey
    told: set[Path] = set()
    for track in main:
        if track.path in told or track.role == "boxes" or not (track.known & ~case.faulty).any():
            continue
        told.update(partners(case, track.path))
        if _changing(case, track):
            continue
        _huge(case, track)
        if case.source and not case.source.has_one_size:
            continue
        if not _few_differ(case, track):
            _keeps_aspect(case, track)


def partners(case: Case, path: Path) -> list[Path]:
    """The other fields that share an axis with this one."""
    groups = (group for group in case.links if any(own == path for own, _ in group))
    return list(dict.fromkeys(other for group in groups for other, _ in group if other != path))


def _sound(case: Case, track: Track) -> tuple[Array, Array]:
    rows = np.flatnonzero(track.known & ~case.faulty).astype(np.uint32)
    return rows, track.table[rows]


def _shape_in(case: Case, sample: object, track: Track) -> Shape | None:
    inspector = Inspector(case.collator)
    with suppress(Exception):
        inspector.sample(0, sample)
        inspector.ledger.count = 1
        return tuple(inspector.ledger.groups()[track.path][0].shapes[0].tolist())
    return None


def _changing(case: Case, track: Track) -> bool:
    rows, table = _sound(case, track)
    unlike = rows[(table != np.median(table, axis=0)).any(axis=1)]
    if case.stream and len(unlike):
        message = f"Whether the size of {track.name} changes between reads, since a stream is read once."
        case.skipped.append(Skipped("check", message, track.spelling))
    if case.stream or case.source or (not len(unlike) and len(rows) > 2 * _REREADS):
        return False
    # A transform that acts only now and then has left its mark on the samples that are unlike the rest.
    chosen = dict.fromkeys(row for some_ in (unlike, rows) for row in some_[:: len(some_) // 8 + 1].tolist())
    shapes = {row: [tuple(track.table[row].tolist())] for row in chosen}
    for row in islice(cycle(chosen), _REREADS if len(rows) < 2 * _REREADS else _REREADS // 2):
        if shape := _shape_in(case, case.sample(row), track):
            shapes[row].append(shape)
    changed = {row: list(dict.fromkeys(seen)) for row, seen in sorted(shapes.items()) if len(set(seen)) > 1}
    if not changed:
        reread = sum(len(seen) > 1 for seen in shapes.values())
        if len(unlike):
            case.checked_some(rows, reread, f"Whether the size of {track.name} changes between reads")
        return False
    row = next(iter(changed))
    names = [case.all_tracks[path].name for path in partners(case, track.path)]
    fields = track.name + (f" and {first_few(names)}" if names else "")
    message = f"The size of {fields} changes from one read of a sample to the next."
    advice, fix, details = _EVEN_OUT, "", []
    if found := _responsible(case, track, row):
        first, steps = found
        message += f" {first.step} was observed to cause it, and no later step evens the sizes out."
        details = [f"Two reads of index {row}, step by step:", *steps]
        if first.before and first.after and min(len(first.before), len(first.after)) > 1:
            before = first.before if _one_size(case, track, first) else first.after
            offer, fix = even_sizes(case, first, before)
            advice = offer or advice
    else:
        message += " The step responsible was not observed: look for a random resize or crop in the dataset's own code."
    meant = case.declared(track.path) is not None
    seen = {row: " then ".join(map(str, shapes[:3])) for row, shapes in changed.items()}
    case.report(
        "changing",
        "note" if meant else "warning",
        track.path,
        list(changed),
        message,
        advice=advice,
        fix=fix,
        seen=seen,
        details=details,
    )
    return True


def _one_size(case: Case, track: Track, call: Call) -> bool:
    """Whether the step's input size is within what it returns, as for a rescale, and unlike a crop."""
    largest = max(high for _, high in track.extent(~case.faulty))
    return call.before is not None and max(sides(call.before)) <= largest


def _responsible(case: Case, track: Track, row: int) -> tuple[Call, list[str]] | None:
    """An observed call of the step to blame, and a line for each step of the two reads that show it."""
    reads: dict[Shape | None, list[Call]] = {}
    for _ in range(_TRACES if case.pipeline.steps else 0):
        sample, calls = trace(partial(case.sample, row), case.pipeline.steps)
        if shape := _shape_in(case, sample, track):
            reads.setdefault(shape, calls)
        if len(reads) > 1:
            break
    if len(reads) < 2 or not (pair := blame(*reads.values())):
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


def _huge(case: Case, track: Track) -> None:
    rows, table = _sound(case, track)
    elements = table.prod(axis=1, dtype=np.float64)
    top = np.sort(elements)[-max(len(rows) // 20, 1) - 1 :]
    median = max(float(np.median(elements)), 1)
    gaps = np.flatnonzero((top[1:] >= _APART * top[:-1]) & (top[1:] >= _HUGE * median))
    if len(rows) < 4 or not len(gaps):
        return
    huge = rows[elements > top[gaps[0]]]
    message = (
        f"{track.name} is huge in {case.share(huge)}: up to {top[-1] / median:,.0f} times the median, where no "
        f"other is above {top[gaps[0]] / median:,.1f} times. A batch that holds one is padded to its size."
    )
    advice = "Resize or split these, or bound each batch with budget= in place of batch_size=."
    case.report("outlier", "warning", track.path, huge, message, advice=advice, leave_out=True)


def _few_differ(case: Case, track: Track) -> bool:
    """Samples that miss the one size of nearly all others."""
    rows, table = _sound(case, track)
    usual = np.sort(table, axis=0)[(len(table) - 1) // 2]
    odd = (table != usual).any(axis=1)
    lengths, share = table[odd], 1 - odd.mean()
    if (
        not odd.any()
        or usual[(lengths != usual).any(axis=0)].min() < SMALLEST_SIDE
        or case.declared(track.path)
    ):
        return False
    shape, advice, fix = (
        tuple(usual.tolist()),
        "If that is not meant, resize or crop them. The loader call pads them.",
        "",
    )
    gridded = len(shape) > 2 or track.role in ("image", "mask")
    if np.abs(lengths - usual).max() == 1 and share >= (0.5 if gridded else 0.75):
        name, problem = "off-by-one", "is off by one"
        if (lengths >= usual).all() and _can_trim(case, track):
            advice, fix = (
                "Rounding is the usual cause. The loader call pads; or trim every sample:",
                fixes.trim(track.usual, shape),
            )
    elif share < _NEARLY_ALL and (odd.sum() > 1 or len(rows) < 5):
        return False
    elif not gridded and (lengths <= usual).all():
        return False  # Texts and sounds are often cut to a limit that some do not reach.
    elif _resized(case, track, int(rows[odd][0])):
        return False
    else:
        name, problem = "size", "has another size"
        if gridded and (track.sides()[rows[odd]] == track.sides()[rows[~odd][0], ::-1]).all():
            name, problem = (
                "exif",
                "has height and width swapped, as an EXIF rotation or a portrait photograph gives,",
            )
    message = f"{track.name} {problem} in {case.share(rows[odd])}. The rest are {shape}."
    case.report(name, "warning", track.path, rows[odd], message, advice=advice, fix=fix)
    return True


def _can_trim(case: Case, track: Track) -> bool:
    """Whether the last row can go. A token there ends the text, and another field may match or index it."""
    is_measured = track.role in ("image", "mask") or dtype_kind(track.usual.dtype or "int64") == "f"
    if (
        not is_measured
        or track.usual.kind == "numbers"
        or track.role == "boxes"
        or partners(case, track.path)
    ):
        return False
    return not any(_INDICES.search(str(other.path[-1:]).lower()) for other in case.tracks if other.is_array)


def _resized(case: Case, track: Track, row: int) -> Call | None:
    """The step that gave this sample its size, if it kept the aspect ratio."""
    if case.stream or case.source or track.role != "image" or not case.pipeline.steps:
        return None
    calls = trace(partial(case.sample, row), case.pipeline.steps)[1]
    call = last_resize(calls, tuple(track.sides()[row].tolist()))
    if call is None or call.before is None or call.after is None or len(call.before) < 2:
        return None
    (height, width), (new_height, new_width) = sides(call.before), sides(call.after)
    return call if abs(new_height * width - new_width * height) <= height + width else None


def _keeps_aspect(case: Case, track: Track) -> None:
    if track.role != "image" or case.source:
        return
    rows = _sound(case, track)[0]
    sizes = track.sides()[rows]
    short, long = sizes.min(axis=1), sizes.max(axis=1)
    at_short, at_long = short == short.max(), long == long.max()
    if (sizes == sizes[0]).all() or not (at_short | at_long).all():
        return
    examples = sorted(
        {int(rows[pick(sizes[:, 0] / sizes[:, 1].clip(min=1))]) for pick in (np.argmin, np.argmax)}
    )
    call = _resized(case, track, examples[0]) or _resized(case, track, examples[-1])
    if not call and len({*(sizes[:, 0] > sizes[:, 1]).tolist()}) < 2:
        return
    if at_short.all():
        rule = f"The short side of {track.name} is always {short.max()}"
    elif not call and (len(rows) < 4 or at_short.sum() < 2):
        return
    elif at_long.all():
        rule = f"The long side of {track.name} is always {long.max()}"
    else:
        rule = f"{track.name} always has a short side of {short.max()} or a long side of {long.max()}"
    cause = f"{call.step} was observed to keep" if call else "That is the mark of a resize that keeps"
    advice = "A fixed size would distort the images. Pad them, in batches of like shape."
    message = f"{rule}. {cause} the aspect ratio, so portrait and landscape images cannot be stacked."
    case.report(
        "aspect", "note", track.path, examples, message, advice=advice, details=[str(call)] if call else []
    )


def note_ragged(case: Case) -> None:
    """Fields that vary and have no finding that says why."""
    explained = {f.path for f in case.findings if f.kind in ("changing", "aspect", "size", "off-by-one")}
    told: set[Path] = set()
    for track in case.leaders_first:
        if track.path in told | case.kept or not (track.is_array or track.usual.kind == "entries"):
            continue
        varied = [
            (axis, low, high) for axis, (low, high) in enumerate(track.extent(~case.faulty)) if low < high
        ]
        others = partners(case, track.path)
        rows, table = _sound(case, track)
        if varied:
            told.update(others)
        if not varied or not len(rows) or track.spelling in explained:
            continue
        if track.kept:
            message = f"{track.name} is a list of {varied[0][1]:,} to {varied[0][2]:,} entries."
            advice = (
                "Stock collators need lists of one length, so use the loader call, which keeps each whole."
            )
        else:
            ranges = ", and ".join(f"axis {axis} from {low:,} to {high:,}" for axis, low, high in varied)
            message, advice = (
                f"{track.name} varies on {ranges}.",
                "Stock collators can only stack, so use the loader call, which pads.",
            )
        if others:
            names = first_few([case.all_tracks[path].name for path in others], 6)
            message += f" {names} {'vary' if others[1:] else 'varies'} with it."
        if track.role == "boxes" and hasattr(case.dataset, "roidbs"):
            advice += _PADDLEDET
        elements = table.prod(axis=1, dtype=np.float64)
        different = rows[(table != table[elements.argmin()]).any(axis=1)]
        ends = {
            int(rows[elements.argmin()]),
            int(different[track.table[different].prod(axis=1, dtype=np.float64).argmax()]),
        }
        case.report("ragged", "note", track.path, sorted(ends), message, advice=advice)
