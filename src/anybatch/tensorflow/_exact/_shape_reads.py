"""Noticing Python that reads `x.shape[1]`, which is None in the trace and a number for a sample alone.

    b, h, w, c = x.shape             harmless while only c is used
    x / x.shape[1]                   raises in the trace, so the samples run one at a time
    if x.shape[1] == 1: ...          takes the other path, and nothing raises

`ShapeReads` watches a trace, and notes where code outside the frameworks is handed a None for a length.
`LengthComparisons` watches a plain call, and notes where that code compares such a length with something.
`_shape_check` draws the conclusions.

Both watch `tf.TensorShape` itself, since nothing else sees these reads. Its methods are restored when the last
watch ends, and other threads get their usual answers meanwhile.
"""

from __future__ import annotations

import math
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from anybatch.tensorflow._exact._internals import called_graphs

_WATCHED_METHODS = ("__getitem__", "__iter__", "__eq__", "as_list")
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "anybatch", "optree", "collections", "numpy")
# With an unknown number of steps, Keras 3.16 takes the batch size for it: test_time_distributed_is_right_or_refused.
_MISTRUSTED_MODULE = ".layers.rnn.time_distributed"
_LONGEST_CONSTANT = 1024


class ShapeReads:
    """The reads of unknown lengths in one trace."""

    def __init__(self) -> None:
        self.places: list[str] = []
        """The functions that read one, as messages name them."""
        self.shapes: list[tf.TensorShape] = []
        self.constants: set[int] = set()
        """The integers in those functions, which are the lengths that they most likely treat differently."""
        self.has_nested_functions = False
        """Whether some of the reads are inside a `tf.function` that the model calls."""

    def observe(self, method: str, shape: tf.TensorShape, args: tuple[object, ...], answer: Any) -> Any:
        # A slice is another shape, which is watched in its turn.
        is_unknown = answer is None if method == "__getitem__" else not shape.is_fully_defined()
        frame = _users_frame(sys._getframe(2)) if is_unknown else None
        if frame is not None:
            self._note(frame, shape)
            graph = tf.compat.v1.get_default_graph()
            _reads_by_graph.setdefault(graph, ShapeReads())._note(frame, shape)
        return answer

    def _note(self, frame: FrameType, shape: tf.TensorShape) -> None:
        place = _place_of(frame)
        if place not in self.places:
            self.places.append(place)
        self.shapes.append(shape)
        for constant in tf.nest.flatten(frame.f_code.co_consts):
            if _is_likely_length(constant):
                self.constants.add(constant)

    def add_nested(self, graph: tf.Graph, *, is_in_function: bool = False) -> None:
        """Add the reads of the graphs that this one calls. A `tf.function` that is cached has run no Python now."""
        if not _reads_by_graph:
            return
        for op in graph.get_operations():
            for inner in called_graphs(op):
                is_function = is_in_function or op.type.endswith("PartitionedCall")
                reads = _reads_by_graph.get(inner)
                if reads is not None and is_function:
                    self.places += [place for place in reads.places if place not in self.places]
                    self.shapes += reads.shapes
                    self.constants |= reads.constants
                    self.has_nested_functions = True
                self.add_nested(inner, is_in_function=is_function)


_reads_by_graph: weakref.WeakKeyDictionary[tf.Graph, ShapeReads] = weakref.WeakKeyDictionary()


class Comparison(NamedTuple):
    """One instruction of the model's Python."""

    code: CodeType
    offset: int
    place: str


class LengthComparisons:
    """The comparisons that plain calls make with lengths that were None in the trace."""

    def __init__(self, reads: ShapeReads, *, inverted: Comparison | None = None) -> None:
        """`inverted` is a comparison that is to get the wrong answer, to see what the model then does."""
        self._unknown_shapes = reads.shapes
        self._inverted = inverted
        self.answers: dict[Comparison, set[bool]] = {}
        self.constants: set[int] = set()
        """The numbers that lengths were compared with, or divided by for a remainder."""
        self.converted: dict[Comparison, list[float]] = {}
        """The numbers that each instruction has passed to `int`, `float` or NumPy, where the watch ends."""

    def observe(self, method: str, shape: tf.TensorShape, args: tuple[Any, ...], answer: Any) -> Any:
        frame = _users_frame(sys._getframe(2))
        axes = self._unknown_axes(shape) if frame is not None else set()
        if not axes or answer is NotImplemented or isinstance(answer, tf.TensorShape):
            return answer
        if method == "__eq__":
            return self.record(sys._getframe(2), answer)

        lengths = shape.as_list()
        for axis in axes:
            lengths[axis] = _WatchedInt.of(lengths[axis], self, is_derived=False)
        if method == "__getitem__":
            return lengths[args[0]]
        return iter(lengths) if method == "__iter__" else lengths

    def _unknown_axes(self, shape: tf.TensorShape) -> set[int]:
        """The axes that were None in a shape of the trace which this one fits."""
        axes: set[int] = set()
        if not shape.is_fully_defined() or not shape.rank:
            return axes
        for unknown in self._unknown_shapes:
            if unknown.rank is not None and unknown.is_compatible_with(shape):
                axes.update(axis for axis, length in enumerate(unknown.as_list()) if length is None)
        # The batch size is 1 in every plain call, so comparing the results covers it.
        if shape[0] == 1:
            axes.discard(0)
        return axes

    def record_conversion(self, caller: FrameType, number: float) -> None:
        frame = _users_frame(caller)
        if frame is not None:
            instruction = Comparison(frame.f_code, frame.f_lasti, _place_of(frame))
            self.converted.setdefault(instruction, []).append(number)

    def record(self, caller: FrameType, answer: bool, other: object = None) -> bool:
        frame = _users_frame(caller)
        if frame is None:
            return answer
        comparison = Comparison(frame.f_code, frame.f_lasti, _place_of(frame))
        self.answers.setdefault(comparison, set()).add(answer)
        if _is_likely_length(other):
            assert isinstance(other, int)
            self.constants.add(other)
        if comparison == self._inverted and tf.executing_eagerly():
            # In a graph the wrong answer would stay in the cache of a `tf.function`.
            return not answer
        return answer


def _plain(value: Any) -> Any:
    if isinstance(value, _WatchedInt):
        return int.__int__(value)
    if isinstance(value, _WatchedFloat):
        return float.__float__(value)
    return value


def _watched_comparison(compare: Callable[[Any, Any], Any]) -> Callable[[_WatchedNumber, object], Any]:
    def method(self: _WatchedNumber, other: object) -> Any:
        answer = compare(_plain(self), _plain(other))
        if not isinstance(other, (int, float)):
            return answer
        # `h > 0` and `h != -1` have one answer for every sample.
        if not self.is_derived and not isinstance(other, _WatchedNumber) and other <= 0:
            return answer
        return self.comparisons.record(sys._getframe(1), answer, other)

    return method


def _derived(result: Any, comparisons: LengthComparisons) -> Any:
    if type(result) is int:
        return _WatchedInt.of(result, comparisons, is_derived=True)
    if type(result) is float:
        return _WatchedFloat.of(result, comparisons, is_derived=True)
    if type(result) is tuple:
        return tuple(_derived(part, comparisons) for part in result)
    return result


def _watched_function(compute: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _WatchedNumber, *args: object) -> Any:
        return _derived(compute(_plain(self), *map(_plain, args)), self.comparisons)

    return method


def _watched_arithmetic(compute: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator's method, and its reflected one."""

    def reflected(self: _WatchedNumber, other: object) -> Any:
        return _derived(compute(_plain(other), _plain(self)), self.comparisons)

    return _watched_function(compute), reflected


def _watched_conversion(convert: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose result is no longer watched."""

    def method(self: _WatchedNumber, *args: object, **kwargs: object) -> Any:
        self.comparisons.record_conversion(sys._getframe(1), _plain(self))
        return convert(_plain(self), *map(_plain, args), **kwargs)

    return method


class _WatchedNumber:
    """A length, or a number computed from one, that reports each comparison."""

    comparisons: LengthComparisons
    is_derived: bool

    @classmethod
    def of(cls: Any, value: float, comparisons: LengthComparisons, *, is_derived: bool) -> Any:
        number = cls(value)
        number.comparisons = comparisons
        number.is_derived = is_derived
        return number

    __eq__ = _watched_comparison(operator.eq)
    __ne__ = _watched_comparison(operator.ne)
    __lt__ = _watched_comparison(operator.lt)
    __le__ = _watched_comparison(operator.le)
    __gt__ = _watched_comparison(operator.gt)
    __ge__ = _watched_comparison(operator.ge)
    __add__, __radd__ = _watched_arithmetic(operator.add)
    __sub__, __rsub__ = _watched_arithmetic(operator.sub)
    __mul__, __rmul__ = _watched_arithmetic(operator.mul)
    _remainder, __rmod__ = _watched_arithmetic(operator.mod)
    __floordiv__, __rfloordiv__ = _watched_arithmetic(operator.floordiv)
    __truediv__, __rtruediv__ = _watched_arithmetic(operator.truediv)
    __pow__, __rpow__ = _watched_arithmetic(operator.pow)
    __divmod__, __rdivmod__ = _watched_arithmetic(divmod)
    __abs__ = _watched_function(abs)
    __neg__ = _watched_function(operator.neg)
    __round__ = _watched_function(round)
    __ceil__ = _watched_function(math.ceil)
    __floor__ = _watched_function(math.floor)
    __int__ = _watched_conversion(int)
    __float__ = _watched_conversion(float)
    __array__ = _watched_conversion(np.array)

    def __mod__(self, other: Any) -> Any:
        """A comparison of a remainder takes both answers for the lengths around the divisor."""
        if _is_likely_length(other):
            self.comparisons.constants.add(other)
        return self._remainder(other)

    def __bool__(self) -> bool:
        """`if h % 2:` is a comparison. `h or tf.shape(x)[1]` only asks whether the length is known."""
        answer = bool(_plain(self))
        if not self.is_derived:
            return answer
        return self.comparisons.record(sys._getframe(1), answer)

    def __hash__(self) -> int:
        """A look-up in a set or a dict compares with keys that are never seen here."""
        self.comparisons.record(sys._getframe(1), True)
        return hash(_plain(self))

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[float]]:
        """A model that has kept the number can still be copied and saved."""
        return type(_plain(self)), (_plain(self),)


class _WatchedInt(_WatchedNumber, int):
    pass


class _WatchedFloat(_WatchedNumber, float):
    pass


def _is_likely_length(value: object) -> bool:
    return type(value) is int and 0 < value <= _LONGEST_CONSTANT


def _module_of(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name


def _users_frame(frame: FrameType) -> FrameType | None:
    """The frame for which this one acts, or None if that is a framework's."""
    # Autograph makes the model's calls for it, and `int_shape` of Keras 2 only hands the shape on.
    while frame.f_back is not None and (
        ".autograph." in _module_of(frame) or frame.f_code.co_name == "int_shape"
    ):
        frame = frame.f_back
    module = _module_of(frame)
    if module.partition(".")[0] in _FRAMEWORKS and not module.endswith(_MISTRUSTED_MODULE):
        return None
    return frame


def _place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_name.removeprefix('tf__')}() in {_module_of(frame)}"


class _TensorShapeWatch:
    """Shows each read of a `tf.TensorShape` to the observer of the thread that makes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._observers: dict[int, ShapeReads | LengthComparisons] = {}
        self._originals: dict[str, Callable[..., object]] = {}

    @contextmanager
    def __call__(self, observer: ShapeReads | LengthComparisons) -> Iterator[None]:
        thread = threading.get_ident()
        with self._lock:
            if not self._observers:
                for name in _WATCHED_METHODS:
                    self._originals[name] = vars(tf.TensorShape)[name]
                    setattr(tf.TensorShape, name, self._watched_method(name))
            outer = self._observers.get(thread)
            self._observers[thread] = observer
        try:
            yield
        finally:
            with self._lock:
                del self._observers[thread]
                if outer is not None:
                    self._observers[thread] = outer
                if not self._observers:
                    for name in _WATCHED_METHODS:
                        setattr(tf.TensorShape, name, self._originals[name])

    def _watched_method(self, name: str) -> Callable[..., object]:
        original = self._originals[name]

        @wraps(original)
        def method(shape: tf.TensorShape, *args: object) -> object:
            answer = original(shape, *args)
            observer = self._observers.get(threading.get_ident())
            if observer is None:
                return answer
            return observer.observe(name, shape, args, answer)

        return method


watching_shapes = _TensorShapeWatch()
