"""Python that reads `x.shape[1]`, which is None in the trace and a number for a sample alone.

    b, h, w, c = x.shape             harmless while only c is used
    x / x.shape[1]                   raises in the trace, so the samples run one at a time
    if x.shape[1] == 1: ...          takes the other path, and nothing raises

So a trace notes where code outside the frameworks is handed a None for a length. Only if there is such a place, the
trace is compared with plain calls of the model. The watch is on `tf.TensorShape` itself, since nothing else sees
these reads. It changes no answer, and ends with the last trace that is running.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

_WATCHED = ("__getitem__", "__iter__", "__eq__", "as_list")
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "anybatch", "optree", "collections", "numpy")
# With an unknown number of steps, Keras 3.16 takes the batch size for it: test_time_distributed_is_right_or_refused.
_MISTRUSTED = ".layers.rnn.time_distributed"
_LONGEST_CONSTANT = 1024


@dataclass
class ShapeReads:
    places: list[str] = field(default_factory=list)
    constants: set[int] = field(default_factory=set)
    """The integers in the code at those places, which are the lengths that it most likely treats apart."""


class _Watch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_thread: dict[int, ShapeReads] = {}
        self._originals: dict[str, Any] = {}

    @contextmanager
    def __call__(self) -> Iterator[ShapeReads]:
        thread, reads = threading.get_ident(), ShapeReads()
        with self._lock:
            if not self._by_thread:
                for name in _WATCHED:
                    self._originals[name] = vars(tf.TensorShape)[name]
                    setattr(tf.TensorShape, name, self._watching(name))
            outer = self._by_thread.get(thread)
            self._by_thread[thread] = reads
        try:
            yield reads
        finally:
            with self._lock:
                del self._by_thread[thread]
                if outer is not None:
                    self._by_thread[thread] = outer
                if not self._by_thread:
                    for name in _WATCHED:
                        setattr(tf.TensorShape, name, self._originals[name])

    def _watching(self, name: str) -> Callable[..., Any]:
        original = self._originals[name]

        @wraps(original)
        def method(shape: tf.TensorShape, *args: Any) -> Any:
            answer = original(shape, *args)
            # A slice is another shape, which is watched in its turn.
            is_unknown = answer is None if name == "__getitem__" else not shape.is_fully_defined()
            reads = self._by_thread.get(threading.get_ident()) if is_unknown else None
            if reads is not None:
                _note(reads, sys._getframe(1))
            return answer

        return method


watching_shapes = _Watch()


def _note(reads: ShapeReads, frame: FrameType) -> None:
    # Autograph makes the model's calls for it, and `int_shape` of Keras 2 only hands the shape on.
    while frame.f_back is not None and (
        ".autograph." in _module(frame) or frame.f_code.co_name == "int_shape"
    ):
        frame = frame.f_back
    if _module(frame).partition(".")[0] in _FRAMEWORKS and not _module(frame).endswith(_MISTRUSTED):
        return
    place = f"{frame.f_code.co_name.removeprefix('tf__')}() in {_module(frame)}"
    if place not in reads.places:
        reads.places.append(place)
    for constant in tf.nest.flatten(frame.f_code.co_consts):
        if type(constant) is int and 0 < constant <= _LONGEST_CONSTANT:
            reads.constants.add(constant)


def _module(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name


def variables_of(model: Any) -> list[Any]:
    # Keras 2 raises when it is asked for the variables of a model that is not built.
    return list(getattr(model, "variables", ())) if getattr(model, "built", True) else []


@contextmanager
def keeping_values(variables: Sequence[Any]) -> Iterator[None]:
    """Put back those variables that a call may move: running statistics, seeds, counters and metrics."""
    saved = [(variable, tf.identity(variable)) for variable in variables if not variable.trainable]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)


def agree(traced: Sequence[tf.Tensor], plain: Sequence[tf.Tensor], *, in_values: bool) -> bool:
    if [(x.shape, x.dtype) for x in traced] != [(x.shape, x.dtype) for x in plain]:
        return False
    for ours, theirs in zip(traced, plain) if in_values else ():
        if not ours.dtype.is_floating:
            if not np.array_equal(ours, theirs):
                return False
            continue
        found, expected = (tf.cast(x, tf.float64).numpy() for x in (ours, theirs))
        scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        tolerance = 1e-4 if ours.dtype.size >= 4 else 2e-2
        if not np.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True):
            return False
    return True
