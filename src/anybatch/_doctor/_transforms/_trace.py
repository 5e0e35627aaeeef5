"""Watching a sample go through the dataset's transforms.

Python's profiling hook shows each call with its arguments and its result, so nothing is wrapped or replaced,
and a pipeline of any library runs just as it does in training.
"""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from types import FrameType
from typing import Any

from anybatch._backends import Shape
from anybatch._collate import kind_of
from anybatch._doctor._scanning import spatial_axes
from anybatch._doctor._transforms._pipeline import TransformStep

_ENTRY_POINTS = ("__call__", "forward")


@dataclass
class TransformCall:
    """One step at work, with the shape of the main array that went in and that came out."""

    step: TransformStep
    before: Shape | None
    after: Shape | None = None

    @property
    def resizes(self) -> bool:
        sizes = [sorted(height_and_width(shape)) for shape in (self.before, self.after) if shape]
        return len(sizes) == 2 and sizes[0] != sizes[1]

    def __str__(self) -> str:
        return f"{self.step.name}: {'no array' if self.before is None else self.before} -> {self.after}"


def height_and_width(shape: Shape) -> Shape:
    return shape if len(shape) < 2 else tuple(shape[axis] for axis in spatial_axes(shape))


def trace_transforms(
    read: Callable[[], Any], steps: Sequence[TransformStep]
) -> tuple[Any, list[TransformCall]]:
    """The result of `read()`, and the steps that it called, in the order in which they began."""
    # A step that is both in a list and elsewhere counts as being in the list.
    ranked = sorted(steps, key=lambda step: (step.position is not None, step.home is not None))
    known = {id(getattr(step.function, "__code__", step.function)): step for step in ranked}
    calls: list[TransformCall] = []
    running: list[tuple[FrameType, TransformCall]] = []

    def watch(frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            code = frame.f_code
            step = known.get(id(code))
            if step is None and code.co_name in _ENTRY_POINTS and code.co_argcount:
                step = known.get(id(frame.f_locals.get(code.co_varnames[0])))
            if step is not None and not (running and running[-1][1].step is step):
                names, rest, keywords, values = inspect.getargvalues(frame)
                calls.append(
                    TransformCall(
                        step, _main_shape(tuple(values.get(str(n)) for n in (*names, rest, keywords)))
                    )
                )
                running.append((frame, calls[-1]))
        elif event == "return" and running and running[-1][0] is frame:
            running.pop()[1].after = _main_shape(result)

    if sys.getprofile() is not None:  # A profiler is running, and could not be put back.
        return read(), calls
    sys.setprofile(watch)
    try:
        return read(), calls
    finally:
        sys.setprofile(None)


def find_random_step(
    first: Sequence[TransformCall], second: Sequence[TransformCall]
) -> tuple[TransformCall, TransformCall] | None:
    """The step that was given one shape in two reads and returned two.

    Of several, the one that began last: it is the innermost, and no later step evened the shapes out.
    """
    others = dict(_numbered(second))
    pairs = [(call, others[key]) for key, call in _numbered(first) if key in others]
    guilty = [(a, b) for a, b in pairs if a.before == b.before and a.after != b.after and a.after and b.after]
    listed = [pair for pair in guilty if pair[0].step.position is not None]
    # A function that is given no array and stands in no list is the dataset's whole loading, not a step.
    return next(reversed(listed or [pair for pair in guilty if pair[0].before]), None)


def last_resize(calls: Sequence[TransformCall], result: Shape) -> TransformCall | None:
    """The step that gave the height and width of `result`."""
    found = [
        c for c in calls if c.resizes and c.after and height_and_width(c.after) == height_and_width(result)
    ]
    listed = [call for call in found if call.step.position is not None]
    return (listed or found)[-1] if found else None


def _numbered(calls: Sequence[TransformCall]) -> Iterator[tuple[tuple[int, int], TransformCall]]:
    counts: Counter[int] = Counter()
    for call in calls:
        counts[id(call.step)] += 1
        yield (id(call.step), counts[id(call.step)]), call


def _main_shape(value: Any) -> Shape | None:
    """The shape of the first array that is not tiny beside the largest."""
    shapes = list(_shapes(value, 4))
    largest = max(map(prod, shapes), default=0)
    return next((shape for shape in shapes if 100 * prod(shape) >= largest), None)


def _shapes(value: Any, depth: int) -> Iterator[Shape]:
    what = kind_of(value)
    if what == "array" and None not in (shape := tuple(value.shape)) and shape:
        yield shape
    elif what == "picture":
        yield value.height, value.width
    elif what == "list" and value and kind_of(value[0]) == "number":
        yield (len(value),)
    elif depth and what in ("mapping", "list", "tuple", "record"):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items if hasattr(items, "__iter__") else getattr(value, "__dict__", {}).values():
            yield from _shapes(item, depth - 1)
