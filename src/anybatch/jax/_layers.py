"""The layers of Flax, Equinox and Keras models: their evaluation mode, their names, and which one is running.

Of these libraries only Flax linen has hooks. So while a model is traced, Python's profiling hook sees each layer
being called, and opens a `jax.named_scope` for it. Every operation in the trace then carries its layer's number,
also under `vmap` and `scan`, and nothing of the model is changed.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import jax

from anybatch._core import Tree
from anybatch.jax._exact import with_models_replaced

_BASES = {"flax.linen": "Module", "flax.nnx": "Module", "equinox": "Module", "keras": "Layer"}
_METHODS = ("__call__", "call")
_SCOPE = "anybatch_layer_"


class LayerInfo(NamedTuple):
    name: str
    """Its path within the outermost layer, or in Keras its own name. Empty for the outermost layer."""
    type_name: str
    is_from_library: bool

    @property
    def title(self) -> str:
        if self.name:
            return f"{self.name!r} ({self.type_name})"
        return f"the model ({self.type_name})"


class _RunningLayer(NamedTuple):
    module: object
    frame: FrameType
    layer: LayerInfo
    scope: AbstractContextManager[object]


def in_evaluation_mode(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """The function with copies of the NNX and Equinox modules behind it, with dropout and batch statistics off."""

    def is_module(value: object) -> bool:
        return _is_from(value, "flax.nnx") or _is_from(value, "equinox")

    return with_models_replaced(function, is_module, lambda modules: list(map(_evaluating_copy, modules)))


def _evaluating_copy(module: object) -> object:
    """It shares the weights' arrays."""
    if _is_from(module, "equinox"):
        return sys.modules["equinox"].nn.inference_mode(module)
    copy = sys.modules["flax.nnx"].clone(module)
    copy.eval()
    return copy


class LayerWatcher:
    """Marks the operations of one trace with their layers."""

    def __init__(self) -> None:
        self._bases = tuple(filter(None, map(_base_class, _BASES)))
        self._layers: list[LayerInfo] = []
        self._running: list[_RunningLayer] = []
        self._paths: dict[int, str] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """If a profiler is at work, it is left alone, and layers go unnamed."""
        if not self._bases or sys.getprofile() is not None:
            yield
            return
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def layer_of(self, name_stack: str) -> LayerInfo | None:
        """The innermost layer among an operation's scopes."""
        numbers = re.findall(rf"{_SCOPE}(\d+)", name_stack)
        if not numbers:
            return None
        return self._layers[int(numbers[-1])]

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event == "call" and code.co_name in _METHODS and code.co_argcount:
            module = frame.f_locals.get(code.co_varnames[0])
            is_same_layer = bool(self._running) and self._running[-1].module is module
            if issubclass(type(module), self._bases) and not is_same_layer:
                self._enter(module, frame)
        elif event == "return" and self._running and self._running[-1].frame is frame:
            self._running.pop().scope.__exit__(None, None, None)

    def _enter(self, module: object, frame: FrameType) -> None:
        library = type(module).__module__.partition(".")[0]
        layer = LayerInfo(self._name(module), type(module).__name__, library in ("flax", "equinox", "keras"))
        scope = jax.named_scope(f"{_SCOPE}{len(self._layers)}")
        scope.__enter__()
        self._layers.append(layer)
        self._running.append(_RunningLayer(module, frame, layer, scope))

    def _name(self, module: Any) -> str:
        if _is_from(module, "flax.linen"):
            return "/".join(module.path) if module.scope is not None else ""
        if _is_from(module, "keras"):
            is_model = not self._running and isinstance(module, sys.modules["keras"].Model)
            return "" if is_model else str(module.name)
        if not self._running or id(module) not in self._paths:
            # A transform hands on a copy of a module, which takes the name of the layer around it.
            outer = self._running[-1].layer.name if self._running else ""
            self._record_paths(module, outer, set())
        return self._paths[id(module)]

    def _record_paths(self, node: object, path: str, seen: set[int]) -> None:
        if id(node) in seen:
            return
        parts: Mapping[Any, Any]
        if isinstance(node, self._bases):
            self._paths[id(node)] = path
            parts = vars(node)
        elif isinstance(node, dict):
            parts = node
        elif isinstance(node, (list, tuple)):
            parts = dict(enumerate(node))
        else:
            return
        seen.add(id(node))
        for key, part in parts.items():
            self._record_paths(part, f"{path}.{key}".lstrip("."), seen)


def _base_class(library: str) -> type | None:
    """None unless the program has imported the library."""
    base: type | None = getattr(sys.modules.get(library), _BASES[library], None)
    return base


def _is_from(model: object, library: str) -> bool:
    return isinstance(model, _base_class(library) or ())
