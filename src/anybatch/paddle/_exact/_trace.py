"""One run of the model's Python on the values of a program, and the methods that are replaced meanwhile.

`paddle.jit.to_static` would rewrite the model's source and replace its `forward`. Here the model's own code runs, and
Paddle's classes are made to behave towards it as they do in a plain call. The replacements act only in the thread that
traces, and are taken back when the trace ends.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any

from anybatch._exact import traced
from anybatch.paddle._exact._recorder import Recorder
from anybatch.paddle._exact._sizes import Sizes
from anybatch.paddle._exact._state import Kept, State

_MISSING = object()
# Paddle builds one program at a time.
_lock = threading.RLock()
_local = threading.local()
_replacements: list[tuple[Any, str, Callable[..., Any]]] = []


class Trace:
    def __init__(self, builder: traced.Builder, state: State, names: dict[int, str], kept: Kept) -> None:
        self.recorder = Recorder(builder)
        self.sizes = Sizes(self.recorder)
        self._variables = state.variables
        self.layers = state.layers
        """Those that were there before the call, by identity."""
        self.names = names
        self.kept = kept
        self.attributes: dict[tuple[int, str], Any] = {}
        """What the model has set on those layers. The layers themselves are not changed."""
        self.attributes_read: set[tuple[int, str]] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        with _lock, _interrupts_held_back(), ExitStack() as undo:
            functions = {}
            for owner, name, method in _replacements:
                original = _found_on(owner, name)
                replacement = _in_a_trace(original, method)
                undo.callback(_put_back, owner, name, vars(owner).get(name, _MISSING))
                setattr(owner, name, replacement)
                if isinstance(owner, ModuleType):
                    functions[id(original)] = replacement
            # The model's modules may have imported these by name.
            for namespace, name in self._variables:
                original = namespace.get(name)
                if id(original) in functions:
                    undo.callback(namespace.__setitem__, name, original)
                    namespace[name] = functions[id(original)]
            undo.enter_context(self.recorder.program.building(self.recorder.on_operand))
            undo.callback(setattr, _local, "trace", None)
            _local.trace = self
            yield


@contextmanager
def _interrupts_held_back() -> Iterator[None]:
    """Ctrl-C takes effect when the trace ends, or when it is pressed again.

    Paddle 3.3 calls Python from C++ for each operation that it builds, and crashes if that raises.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            held.clear()
            handler(number, frame)
        else:
            held.append(frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held.pop())


def replaces(owner: Any, *names: str) -> Callable[[Any], Any]:
    """Register `method(trace, original, *args)` for methods of a class or functions of a module."""

    def register(method: Any) -> Any:
        _replacements.extend((owner, name, method) for name in names)
        return method

    return register


def _found_on(owner: Any, name: str) -> Any:
    for base in getattr(owner, "__mro__", [owner]):
        if name in vars(base):
            return vars(base)[name]
    return _MISSING


def _put_back(owner: Any, name: str, original: Any) -> None:
    if original is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


def _in_a_trace(original: Any, method: Any) -> Any:
    if isinstance(method, classmethod):

        def on_class(kind: type, *args: Any, **kwargs: Any) -> Any:
            return original.__get__(None, kind)(*args, **kwargs)

        return classmethod(_in_a_trace(on_class, method.__func__))

    def replacement(*args: Any, **kwargs: Any) -> Any:
        trace: Trace | None = getattr(_local, "trace", None)
        if trace is not None and not trace.recorder.is_paused:
            return method(trace, original, *args, **kwargs)
        if original is _MISSING:
            raise TypeError("A value of a program does not support this.")
        return original(*args, **kwargs)

    return replacement
