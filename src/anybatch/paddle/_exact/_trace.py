"""One run of the model's Python on the values of a program, and the methods that are replaced meanwhile.

`paddle.jit.to_static` would rewrite the model's source and replace its `forward`. Here the model's own code runs, and
Paddle's classes are made to behave towards it as they do in an eager call. Other modules register the replacements:

    @replaces(Value, "view_as")
    def _view_as(trace, original, value, other):
        return value.reshape(other.shape)

They act only in the thread that traces, and are taken back when the trace ends.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any, TypeAlias, TypeVar

from anybatch._exact import traced
from anybatch.paddle._exact._holders import ABSENT, set_or_delete
from anybatch.paddle._exact._recorder import PirRecorder
from anybatch.paddle._exact._search import Reachable, TensorAttributes
from anybatch.paddle._exact._sizes import SizeFactory

Original: TypeAlias = Callable[..., Any]
"""The method or function that a replacement stands in for."""
_Replacement = TypeVar("_Replacement")

# Paddle builds one program at a time.
_lock = threading.RLock()
_local = threading.local()
_replacements: list[tuple[type | ModuleType, str, Any]] = []


class PaddleTrace:
    """What the replacements share while the model's Python runs.

    Attributes:
        recorder: Reads the program that the model builds.
        sizes: Makes the objects that the model gets for ragged lengths.
        layers: The layers that existed before the call, by identity.
        layer_names: Their names in the model, by identity.
        tensor_attributes: The attributes that earlier traces have found the model to set to tensors.
        attributes_set: What the model has set on those layers, by the layer's identity and the name. The layers
            themselves are not changed.
        attributes_read: The same keys, for what the model has read from the layers themselves.
    """

    def __init__(
        self,
        builder: traced.Builder,
        reachable: Reachable,
        layer_names: dict[int, str],
        tensor_attributes: TensorAttributes,
    ) -> None:
        self.recorder = PirRecorder(builder)
        self.sizes = SizeFactory(self.recorder)
        self.layers = reachable.layers
        self.layer_names = layer_names
        self.tensor_attributes = tensor_attributes
        self.attributes_set: dict[tuple[int, str], object] = {}
        self.attributes_read: set[tuple[int, str]] = set()
        self._variables = reachable.variables

    @contextmanager
    def running(self) -> Iterator[None]:
        with _lock, _interrupts_deferred(), ExitStack() as undo:
            self._install_replacements(undo)
            undo.enter_context(self.recorder.program.building(self.recorder.on_operand))
            undo.callback(setattr, _local, "trace", None)
            _local.trace = self
            yield

    def _install_replacements(self, undo: ExitStack) -> None:
        replaced_functions = {}
        for owner, name, method in _replacements:
            original = _look_up(owner, name)
            wrapper = _only_in_a_trace(original, method)
            undo.callback(set_or_delete, owner, name, vars(owner).get(name, ABSENT))
            setattr(owner, name, wrapper)
            if isinstance(owner, ModuleType):
                replaced_functions[id(original)] = wrapper

        # The model's modules may have imported these functions by name.
        for namespace, name in self._variables:
            original = namespace.get(name)
            if id(original) in replaced_functions and isinstance(namespace, dict):
                undo.callback(namespace.__setitem__, name, original)
                namespace[name] = replaced_functions[id(original)]


def current_trace() -> PaddleTrace | None:
    """The trace that this thread is running, if any."""
    return getattr(_local, "trace", None)


def replaces(owner: type | ModuleType, *names: str) -> Callable[[_Replacement], _Replacement]:
    """Register `method(trace, original, *args)` for methods of a class or functions of a module."""

    def register(method: _Replacement) -> _Replacement:
        for name in names:
            _replacements.append((owner, name, method))
        return method

    return register


def _look_up(owner: type | ModuleType, name: str) -> Any:
    """An attribute as it is stored, without binding it."""
    for base in getattr(owner, "__mro__", [owner]):
        if name in vars(base):
            return vars(base)[name]
    return ABSENT


def _only_in_a_trace(original: Any, method: Any) -> Any:
    """A function that calls `method` in the tracing thread, and `original` everywhere else."""
    if isinstance(method, classmethod):

        def unbound(kind: type, *args: object, **kwargs: object) -> object:
            return original.__get__(None, kind)(*args, **kwargs)

        return classmethod(_only_in_a_trace(unbound, method.__func__))

    def wrapper(*args: object, **kwargs: object) -> object:
        trace: PaddleTrace | None = getattr(_local, "trace", None)
        if trace is not None and not trace.recorder.is_paused:
            return method(trace, original, *args, **kwargs)
        if original is ABSENT:
            raise TypeError("A value of a program does not support this.")
        return original(*args, **kwargs)

    return wrapper


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect when the trace ends, or when it is pressed again.

    Paddle 3.3 calls Python from C++ for each operation that it builds, and crashes if that raises.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    deferred: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if deferred:
            deferred.clear()
            handler(number, frame)
        else:
            deferred.append(frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred:
            handler(signal.SIGINT, deferred.pop())
