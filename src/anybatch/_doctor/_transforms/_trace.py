"""Watches a sample go through the dataset's transforms, to find the one that gave it its size.

Python's profiling hook shows each call with its arguments and its result. So nothing is wrapped or replaced, and a
pipeline of any library runs just as it does in training:

    >>> import numpy as np
    >>> def halve(image):
    ...     return image[::2, ::2]
    >>> _, calls = trace_transforms(lambda: halve(np.zeros((64, 48))), [TransformStep(halve, 0, None)])
    >>> print(*calls)
    halve: (64, 48) -> (32, 24)

Nothing is seen inside a `tf.data` graph, or while a profiler is running.
"""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from types import FrameType

from anybatch._backends import Shape
from anybatch._collate import kind_of
from anybatch._core import Tree, children
from anybatch._doctor._scanning import spatial_axes
from anybatch._doctor._transforms._pipeline import TransformStep

_ENTRY_POINTS = ("__call__", "forward")
_MAX_DEPTH = 4
_TINY = 100
"""An array is tiny if another has more than this many times its elements."""


@dataclass
class TransformCall:
    """One step at work, with the shape of the main array that went in and that came out."""

    step: TransformStep
    before: Shape | None
    after: Shape | None = None

    @property
    def resizes(self) -> bool:
        """Whether the size changes, other than by a quarter turn."""
        if not self.before or not self.after:
            return False
        return sorted(height_and_width(self.before)) != sorted(height_and_width(self.after))

    def __str__(self) -> str:
        return f"{self.step.name}: {'no array' if self.before is None else self.before} -> {self.after}"


def height_and_width(shape: Shape) -> Shape:
    return shape if len(shape) < 2 else tuple(shape[axis] for axis in spatial_axes(shape))


def trace_transforms(
    read: Callable[[], Tree], steps: Sequence[TransformStep]
) -> tuple[Tree, list[TransformCall]]:
    """The result of `read()`, and the steps that it called, in the order in which they began."""
    # A step that is both in a list and elsewhere counts as being in the list, so those come last.
    ranked = sorted(steps, key=lambda step: (step.position is not None, step.list_source is not None))
    # A function is recognised by its code, and a callable object by the `self` of its entry point.
    steps_by_id = {id(getattr(step.function, "__code__", step.function)): step for step in ranked}
    calls: list[TransformCall] = []
    running: list[tuple[FrameType, TransformCall]] = []

    def watch(frame: FrameType, event: str, result: object) -> None:
        innermost_frame, innermost = running[-1] if running else (None, None)
        if event == "return" and innermost and frame is innermost_frame:
            innermost.after = _main_shape(result)
            running.pop()
        elif event == "call":
            code = frame.f_code
            step = steps_by_id.get(id(code))
            if step is None and code.co_name in _ENTRY_POINTS and code.co_argcount:
                step = steps_by_id.get(id(frame.f_locals.get(code.co_varnames[0])))
            # A module's `__call__` calls its `forward`, and the two are one call.
            if step is not None and (innermost is None or innermost.step is not step):
                call = TransformCall(step, _main_shape(_arguments(frame)))
                calls.append(call)
                running.append((frame, call))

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
    """The two calls of a step that was given one shape in two reads, and returned two.

    Of several such steps, it is the one that began last: that is the innermost, and no later step evened the
    shapes out.
    """
    second_calls = dict(_numbered(second))
    in_a_list = elsewhere = None
    for key, call in _numbered(first):
        other = second_calls.get(key)
        if other is None or not call.after or not other.after:
            continue
        if call.before != other.before or call.after == other.after:
            continue
        if call.step.position is not None:
            in_a_list = call, other
        elif call.before:  # A function that is given no array is the dataset's whole loading, and not a step.
            elsewhere = call, other
    return in_a_list or elsewhere


def last_resize(calls: Sequence[TransformCall], result: Shape) -> TransformCall | None:
    """The step that gave the height and width of `result`. One that stands in a list is preferred."""
    in_a_list = elsewhere = None
    for call in calls:
        if call.resizes and call.after and height_and_width(call.after) == height_and_width(result):
            if call.step.position is not None:
                in_a_list = call
            else:
                elsewhere = call
    return in_a_list or elsewhere


def _numbered(calls: Sequence[TransformCall]) -> Iterator[tuple[tuple[int, int], TransformCall]]:
    """Each call with a key that finds it in another read: its step, and how often that has been called."""
    counts: Counter[int] = Counter()
    for call in calls:
        counts[id(call.step)] += 1
        yield (id(call.step), counts[id(call.step)]), call


def _arguments(frame: FrameType) -> tuple[object, ...]:
    names, positional, keywords, values = inspect.getargvalues(frame)
    return tuple(values.get(str(name)) for name in (*names, positional, keywords))


def _main_shape(value: Tree) -> Shape | None:
    """The shape of the first array that is not tiny beside the largest."""
    shapes = list(_shapes(value, _MAX_DEPTH))
    largest = max(map(prod, shapes), default=0)
    for shape in shapes:
        if prod(shape) >= largest / _TINY:
            return shape
    return None


def _shapes(value: Tree, depth: int) -> Iterator[Shape]:
    """Unlike a `TreeWalker`, this stops at a depth and never raises: arguments may be cyclic or huge."""
    kind = kind_of(value)
    if kind == "array":
        shape = tuple(value.shape)
        if shape and None not in shape:
            yield shape
    elif kind == "picture":
        yield value.height, value.width
    elif kind == "list" and value and kind_of(value[0]) == "number":
        yield (len(value),)
    elif depth:
        for item in (children(value, lists=True) or {}).values():
            yield from _shapes(item, depth - 1)
