"""`check_padding` for TensorFlow, which can also look between Keras layers and `tf.Module`s.

Neither has hooks, and Python finds `__call__` on the class. So for the length of one run the classes of the model's
modules get a `__call__` that reports on those modules, in this thread, and passes every other call on.
"""

import inspect
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

import tensorflow as tf

from anybatch._check_padding import (
    DEFAULT_LIMIT,
    ArrayLocation,
    ArrayVisitor,
    Fill,
    Leak,
    PaddingCheck,
    arrays_in,
    exact_advice,
)
from anybatch._core import Children, InputSelector, Tree, TreeWalker, owner_of, read_inputs
from anybatch._exact import prediction
from anybatch.tensorflow._exact import (
    in_inference,
    preserving_state,
    running_functions_eagerly,
    unwrapped,
    variables_of,
)

_patch_lock = threading.RLock()


def check_padding(
    model: Callable[..., Tree],
    samples: object,
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = DEFAULT_LIMIT,
    tolerance: float | None = None,
) -> Leak:
    """Compare a plain padded batch with each sample alone, and name the first layer or module that differs.

    The model runs eagerly with `training=False`, and its variables are left as they were.
    `Leak.module` names a Keras layer by its `name`, and a `tf.Module` by its attribute.

    Args:
        model: A Keras model, a `tf.Module`, a function of a batch, or `exact` of one.
        samples: A dataset or any iterable of samples, with no batch axis. Their sizes must differ.
        inputs: The path of the model's input within a sample, or a function that gives it.
        fill: What to pad with, at the end of each axis: a number, or numbers by path with 0 for the rest.
        limit: How many of the first samples to use, 8 by default.
        tolerance: The `error` that still counts as equal. By default 1e-4, and 2e-2 in half precision.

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
    owner = owner_of(model)
    call = in_inference(model)

    def run(batch: Tree, visit: ArrayVisitor | None) -> Tree:
        args, kwargs = reader.arguments(batch)
        watching = nullcontext() if visit is None else _watching(owner, visit)
        with preserving_state(variables_of(owner)), watching:
            return call(*args, **kwargs)

    stream = map(reader.taken, read_inputs(samples, inputs))
    check = PaddingCheck(run, stream, fill, limit, tolerance, "tensorflow")
    return check.report(exact_advice("tensorflow", inputs))


def _is_module(value: object) -> bool:
    return isinstance(value, (tf.Module, tf.keras.layers.Layer))


class _AttributeWalker(TreeWalker):
    """Enters the mappings, lists and tuples in a module's attributes, and stops at each submodule."""

    limits_depth = False

    def children(self, node: Tree) -> Children | None:
        if _is_module(node):
            return None
        if isinstance(node, Mapping):
            return node
        if isinstance(node, (list, tuple)):
            return dict(enumerate(node))
        return None


def _submodules(parent: object) -> Iterator[tuple[str, tf.Module]]:
    """Each module in the parent's attributes, with its name there."""
    # Lists of a tf.Module are wrappers, and TensorFlow's own bookkeeping repeats them under private names.
    attributes = sorted(getattr(parent, "__dict__", {}).items(), key=lambda item: item[0].startswith("_"))
    for path, value in _AttributeWalker().leaves_with_paths(dict(attributes)):
        if isinstance(parent, tf.keras.layers.Layer) and isinstance(value, tf.keras.layers.Layer):
            yield value.name, value
        elif _is_module(value):
            yield ".".join(map(str, path)), value


def _named_modules(model: object) -> dict[int, tuple[str, object]]:
    """The model and every layer or module inside it, by `id`, each under its shortest name."""
    found = {id(model): ("", model)}
    queue = deque(found.values())
    while queue:
        name, parent = queue.popleft()
        # A cell sees one step at a time, so the layer that runs it is the one to name.
        if isinstance(parent, tf.keras.layers.RNN):
            continue
        for child_name, module in _submodules(parent):
            if id(module) not in found:
                full_name = f"{name}.{child_name}" if name else child_name
                found[id(module)] = (full_name, module)
                queue.append((full_name, module))
    return found


class _CallWatcher:
    """Shows an `ArrayVisitor` what each module takes and gives. A new input is the work of the module that calls it."""

    def __init__(self, model: object, visit: ArrayVisitor) -> None:
        self.modules = _named_modules(model)
        self._visit = visit
        self._thread = threading.get_ident()
        self._running = [("", f"the model ({type(model).__name__})")]
        self._calls: Counter[tuple[str, str]] = Counter()
        self._shown: dict[int, object] = {}
        self._entered = 0

    def replacement(self, module_class: type, original: Callable[..., Tree]) -> Callable[..., Tree]:
        def call(module: object, /, *args: object, **kwargs: object) -> Tree:
            bound = original.__get__(module, type(module))
            is_watched = type(module) is module_class and id(module) in self.modules
            if not is_watched or threading.get_ident() != self._thread:
                return bound(*args, **kwargs)
            return self._watch(module, bound, args, kwargs)

        return call

    def _watch(
        self, module: object, bound: Callable[..., Tree], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tree:
        name = self.modules[id(module)][0]
        if not name:
            self._mark_shown((args, kwargs))
            return self.show(bound(*args, **kwargs), "", f"in the call of {self._running[0][1]}")
        title = f"{name!r} ({type(module).__name__})"
        outer_name, outer_title = self._running[-1]
        self.show((args, kwargs), outer_name, f"in the call of {outer_title}, before it calls {title}")
        self._entered += 1
        entered = self._entered
        self._running.append((name, title))
        try:
            output = bound(*args, **kwargs)
        finally:
            self._running.pop()
        has_called_others = entered != self._entered
        return self.show(output, name, f"in the call of {title}" if has_called_others else title)

    def _mark_shown(self, values: Tree) -> None:
        for _, x in arrays_in(values):
            self._shown[id(x)] = x

    def show(self, values: Tree, module: str, label: str) -> Tree:
        self._calls[module, label] += 1
        for path, x in arrays_in(values):
            # Inside a loop or a branch of a graph there are no values to look at.
            if isinstance(x, tf.Tensor) and hasattr(x, "numpy") and id(x) not in self._shown:
                self._visit(ArrayLocation(module, label, (self._calls[module, label], path)), x)
        self._mark_shown(values)
        return values


@contextmanager
def _watching(model: object, visit: ArrayVisitor) -> Iterator[None]:
    watcher = _CallWatcher(model, visit)
    with _patch_lock, running_functions_eagerly(), ExitStack() as undo:
        originals: dict[type, Callable[..., Tree]] = {}
        for _, module in watcher.modules.values():
            if _is_module(module) and callable(module):
                originals[type(module)] = inspect.getattr_static(type(module), "__call__")
        for module_class, original in originals.items():
            if "__call__" in vars(module_class):
                undo.callback(setattr, module_class, "__call__", original)
            else:
                undo.callback(delattr, module_class, "__call__")
            setattr(module_class, "__call__", watcher.replacement(module_class, original))  # noqa: B010
        yield
