"""Making `type(x)` and `isinstance(x, paddle.pir.Value)` answer in a trace as they do in an eager call.

    if type(height) is int: ...         True in an eager call, but in a trace the height is a `PirSize`

An object can change what `isinstance` says of it through `__class__`, but it cannot hide its real class. So while the
trace runs, the modules whose functions make such tests get globals that shadow the two builtins. In other threads,
and for all other objects, these answer as the builtins do. `open` is shadowed in the same way, to notice that the model
uses a file. The `builtins` module itself is never changed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import GenericAlias
from typing import Any

import paddle

from anybatch.paddle._exact._pir import Value
from anybatch.paddle._exact._search import Reachable
from anybatch.paddle._exact._sizes import SymbolicShape, eager_class
from anybatch.paddle._exact._trace import current_trace


class _LikeType(type):
    """The metaclass that lets `_Type` stand wherever `type` does."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> object:
        if len(args) != 1:
            return type(*args, **kwargs)
        kind = type(args[0])
        if issubclass(kind, Value) and current_trace() is not None:
            return eager_class(args[0])
        if kind is SymbolicShape:
            return paddle.Size
        return cls if kind is type else kind

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type)

    def __getitem__(cls, parameter: object) -> GenericAlias:
        return GenericAlias(type, parameter)


class _Type(type, metaclass=_LikeType):
    """What the model's code finds under the name `type`."""


def _isinstance(item: object, classes: Any, /) -> bool:
    if issubclass(type(item), Value) and current_trace() is not None:
        return issubclass(eager_class(item), classes)
    return isinstance(item, classes)


def _open(*args: Any, **kwargs: Any) -> object:
    trace = current_trace()
    if trace is not None and not trace.recorder.is_paused:
        trace.recorder.stop("uses a file")
    return open(*args, **kwargs)


@contextmanager
def shadowing_builtins(reachable: Reachable) -> Iterator[None]:
    shadows: dict[str, object] = {"type": _Type, "open": _open}
    if "Value" in reachable.names or id(Value) in reachable.objects:
        shadows["isinstance"] = _isinstance
    with ExitStack() as undo:
        for namespace, name in reachable.builtin_uses:
            if name in shadows and name not in namespace:
                namespace[name] = shadows[name]
                undo.callback(namespace.pop, name, None)
        yield
