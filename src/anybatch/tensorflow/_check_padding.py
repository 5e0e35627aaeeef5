"""`check_padding` for TensorFlow, which can also look between Keras layers and `tf.Module`s.

Neither has hooks, and Python finds `__call__` on the class. So for the length of one run the classes of the model's
parts get a `__call__` that reports on those parts, in this thread, and passes every other call on.
"""

import inspect
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from anybatch._check_padding import CHECKED, Fill, Leak, PaddingCheck, Spot, Visit, arrays_in, exact_advice
from anybatch._core import InputSelector, owner_of, read_inputs
from anybatch._exact import prediction
from anybatch.tensorflow._exact import in_inference, keeping_values, unwrapped, variables_of

_one_at_a_time = threading.RLock()


def check_padding(
    model: Any,
    samples: Any,
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = CHECKED,
    tolerance: float | None = None,
) -> Leak:
    """Compare a plain padded batch with each sample alone, and name the first layer or module that differs.

    The arguments are those of `anybatch.check_padding`. The model runs eagerly with `training=False`, and its
    variables are left as they were. A Keras layer is named by its `name`, and a `tf.Module` by its attribute.

    Examples:
        >>> import numpy as np, tensorflow as tf
        >>> from anybatch.tensorflow import check_padding
        >>> layers = tf.keras.layers
        >>> model = tf.keras.Sequential([layers.Dense(4), layers.GlobalAveragePooling1D(name="pool")])
        >>> report = check_padding(model, [np.ones((9, 2), "float32"), np.ones((30, 2), "float32")])
        >>> report.ok, report.module, report.cause
        (False, 'pool', 'amount')
    """
    model = unwrapped(model)
    reader = prediction.SignatureReader(model)
    owner, call = owner_of(model), in_inference(model)

    def run(batch: Any, visit: Visit | None) -> Any:
        args, kwargs = reader.arguments(batch)
        with keeping_values(variables_of(owner)), ExitStack() if visit is None else _watching(owner, visit):
            return call(*args, **kwargs)

    stream = map(reader.taken, read_inputs(samples, inputs))
    return PaddingCheck(run, stream, fill, limit, tolerance, "tensorflow").report(
        exact_advice("tensorflow", inputs)
    )


def _is_part(value: object) -> bool:
    return isinstance(value, (tf.Module, tf.keras.layers.Layer))


def _parts_in(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if _is_part(value):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _parts_in(item, f"{path}.{key}")
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _parts_in(item, f"{path}.{index}")


def _named_parts(model: Any) -> dict[int, tuple[str, Any]]:
    """The model and every layer or module inside it, by `id`, each under its shortest name."""
    found = {id(model): ("", model)}
    waiting = deque(found.values())
    while waiting:
        name, parent = waiting.popleft()
        # A cell sees one step at a time, so the layer that runs it is the one to name.
        if isinstance(parent, tf.keras.layers.RNN):
            continue
        # Lists of a tf.Module are wrappers, and TensorFlow's own bookkeeping repeats them under other names.
        for attribute, value in sorted(getattr(parent, "__dict__", {}).items(), key=_private_last):
            for own, part in _parts_in(value, attribute):
                if isinstance(parent, tf.keras.layers.Layer) and isinstance(part, tf.keras.layers.Layer):
                    own = part.name
                if id(part) not in found:
                    found[id(part)] = (f"{name}.{own}" if name else own, part)
                    waiting.append(found[id(part)])
    return found


def _private_last(item: tuple[str, Any]) -> bool:
    return item[0].startswith("_")


class _Watcher:
    """Shows a `Visit` what each part takes and gives. A new input is the work of the part that calls it."""

    def __init__(self, model: Any, visit: Visit) -> None:
        self.parts = _named_parts(model)
        self._visit = visit
        self._thread = threading.get_ident()
        self._running = [("", f"the model ({type(model).__name__})")]
        self._calls: Counter[tuple[str, str]] = Counter()
        self._shown: dict[int, Any] = {}
        self._entered = 0

    def replacement(self, kind: type, original: Any) -> Callable[..., Any]:
        def call(part: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = original.__get__(part, type(part))
            is_watched = type(part) is kind and id(part) in self.parts
            if not is_watched or threading.get_ident() != self._thread:
                return bound(*args, **kwargs)
            return self._watch(part, bound, args, kwargs)

        return call

    def _watch(self, part: Any, bound: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = self.parts[id(part)][0]
        if not name:
            self._note((args, kwargs))
            return self.show(bound(*args, **kwargs), "", f"in the call of {self._running[0][1]}")
        title = f"{name!r} ({type(part).__name__})"
        outer_name, outer_title = self._running[-1]
        self.show((args, kwargs), outer_name, f"in the call of {outer_title}, before it calls {title}")
        self._entered += 1
        entered = self._entered
        self._running.append((name, title))
        try:
            output = bound(*args, **kwargs)
        finally:
            self._running.pop()
        return self.show(output, name, title if entered == self._entered else f"in the call of {title}")

    def _note(self, values: Any) -> None:
        for _, x in arrays_in(values):
            self._shown[id(x)] = x

    def show(self, values: Any, module: str, label: str) -> Any:
        self._calls[module, label] += 1
        for path, x in arrays_in(values):
            # Inside a loop or a branch of a graph there are no values to look at.
            if isinstance(x, tf.Tensor) and hasattr(x, "numpy") and id(x) not in self._shown:
                self._visit(Spot(module, label, (self._calls[module, label], path)), x)
        self._note(values)
        return values


@contextmanager
def _watching(model: Any, visit: Visit) -> Iterator[None]:
    watcher = _Watcher(model, visit)
    with _one_at_a_time, ExitStack() as undo:
        originals = {}
        for _, part in watcher.parts.values():
            if _is_part(part) and callable(part):
                mro = inspect.getmro(type(part))
                originals[type(part)] = next(
                    vars(base)["__call__"] for base in mro if "__call__" in vars(base)
                )
        for kind, original in originals.items():
            if "__call__" in vars(kind):
                undo.callback(setattr, kind, "__call__", original)
            else:
                undo.callback(delattr, kind, "__call__")
            setattr(kind, "__call__", watcher.replacement(kind, original))  # noqa: B010
        undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        yield
