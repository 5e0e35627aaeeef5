"""Which of a config's transforms leaves images of different sizes, and the line of YAML that adds another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from anybatch._doctor import Call, Case, Step, Track, sides, trace
from anybatch._toolkits.configs._yaml import Items, Table, one_line

_FEWEST_READS, _MOST_READS = 12, 48


@dataclass(frozen=True)
class Cause:
    """Why images differ in size.

    Attributes:
        kind: "changing" for a random step, "aspect" for one that passes on the files' shapes, or else "ragged".
        words: A sentence that names the step and its line.
        details: Two reads, step by step.
        size: The commonest height and width that went into that step, or that came out of a resize.
        last_resize: The position of the last step that changed a size, or -1.
    """

    kind: str
    words: str
    details: list[str]
    size: tuple[int, ...]
    last_resize: int


def unlike_pair(case: Case, track: Track) -> tuple[int, int] | None:
    """The smallest sound sample, and the largest of another shape. None if they all have one shape."""
    rows = np.flatnonzero(track.known & ~case.faulty)
    if not len(rows):
        return None
    table = track.table[rows]
    elements = table.prod(axis=1, dtype=np.float64)
    differs = (table != table[elements.argmin()]).any(axis=1)
    if not differs.any():
        return None
    return int(rows[elements.argmin()]), int(rows[differs][elements[differs].argmax()])


def find_cause(case: Case, rows: Sequence[int], transforms: Sequence[Any], items: Items) -> Cause | None:
    """Watch some reads of these samples. None if they all gave one size. `items` are the transforms' entries."""
    steps = [Step(transform, position, None) for position, transform in enumerate(transforms)]
    reads: list[dict[int, Call]] = []
    for row in islice(cycle(rows), _MOST_READS):
        sample, calls = trace(partial(case.sample, row), steps)
        if sample is not None:
            reads.append({call.step.position or 0: call for call in calls if call.after})
        if len(reads) >= _FEWEST_READS and _random_step(reads):
            break
    positions = _uneven_steps(reads)
    if not positions:
        return None
    resizes = [at for read in reads for at, call in read.items() if _changes_size(call)]
    last_resize = max(resizes, default=-1)

    def named(position: int) -> str:
        return f"{steps[position].name} ({items.places[position]})"

    if found := _random_step(reads):
        position, first, second = found
        words = f"{named(position)} gives another size on each read, and no later step evens the sizes out."
        size = _commonest([read[position].before for read in reads if position in read])
        return Cause("changing", words, _side_by_side(first, second, position), size, last_resize)
    size = _commonest([read[max(read)].after for read in reads if read])
    if last_resize >= positions[0]:
        words = f"The files differ in shape, and {named(last_resize)} does not bring them to one size."
        return Cause("aspect", words, [], size, last_resize)
    return Cause(
        "ragged", "The files differ in size, and no step evens the sizes out.", [], size, last_resize
    )


def _changes_size(call: Call) -> bool:
    return _is_given_an_image(call) and sides(call.before or ()) != sides(call.after or ())


def _is_given_an_image(call: Call) -> bool:
    """False for the step that decodes the file."""
    return call.before is not None and len(call.before) == len(call.after or ())


def _commonest(shapes: Sequence[tuple[int, ...] | None]) -> tuple[int, ...]:
    sizes = [sides(shape) for shape in shapes if shape]
    return max(sizes, key=sizes.count)


def _uneven_steps(reads: Sequence[dict[int, Call]]) -> list[int]:
    """The positions after the last step that always gave one shape."""
    uneven: list[int] = []
    for position in sorted({position for read in reads for position in read}):
        if len({read[position].after for read in reads if position in read}) == 1:
            uneven.clear()
        else:
            uneven.append(position)
    return uneven


def _random_step(reads: Sequence[dict[int, Call]]) -> tuple[int, dict[int, Call], dict[int, Call]] | None:
    """The first uneven step that was given one shape and returned two, with the reads that show it."""
    for position in _uneven_steps(reads):
        by_input: dict[Any, dict[int, Call]] = {}
        for read in reads:
            call = read.get(position)
            if call is not None and _is_given_an_image(call):
                earlier = by_input.setdefault(call.before, read)
                if earlier[position].after != call.after:
                    return position, earlier, read
    return None


def _side_by_side(first: dict[int, Call], second: dict[int, Call], guilty: int) -> list[str]:
    width = max(len(call.step.name) for call in first.values())
    lines = ["Two reads, step by step:"]
    for position in sorted(first.keys() & second.keys()):
        one, other = first[position], second[position]
        if position == guilty:
            lines.append(f"  {'(in)':<{width}}  {one.before!s:<18} {other.before}")
        if position >= guilty:
            mark = " <- here" if position == guilty else ""
            lines.append(f"  {one.step.name:<{width}}  {one.after!s:<18} {other.after!s:<18}{mark}".rstrip())
    return lines


def set_key(config: Table, section: str, key: str, value: Any) -> tuple[str, str]:
    """Words that say where, and the line of YAML that sets a key of a section."""
    line = one_line({key: value})[1:-1]
    if key in config[section]:
        return f"put this in place of the `{key}` at {config[section].places[key]}", line
    return f"add this among the keys of {section} ({config.places[section]})", line


def add_steps(config: Table, section: str, key: str, position: int, *new: dict[str, Any]) -> tuple[str, str]:
    """Words that say where, and the YAML that puts steps at this position of a section's list."""
    items = config[section].get(key) or []
    if not isinstance(items, Items) or not items.is_block:
        return set_key(config, section, key, [*items[:position], *new, *items[position:]])
    lines = "\n".join(f"- {one_line(step)}" for step in new)
    if position < len(items):
        return f"add this to `{key}`, above the step at {items.places[position]}", lines
    return f"add this to `{key}`, after the last step ({items.places[-1]})", lines
