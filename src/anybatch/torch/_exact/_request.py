"""One call that the model makes to PyTorch, taken apart into its tensors and the rest."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from anybatch._exact import BATCH
from anybatch.torch._exact._aliases import ALIAS
from anybatch.torch._exact._functions import About
from anybatch.torch._exact._nested import PLAIN, inside, map_nested
from anybatch.torch._exact._size_stand_ins import FloatSize, IntSize, KeptSize, Size
from anybatch.torch._exact._trace import Trace

_TENSOR = object()
_HASHABLE = (*PLAIN, np.number, np.bool_, range, type, torch.Generator)
_HALF_PRECISION_OVERFLOWS = 3e4


class Request:
    varies = False
    """Whether a stand-in is among the arguments."""
    has_sizes = False
    has_batch = False
    has_lists = False
    has_empty = False
    has_infinity = False
    is_cacheable = True

    def __init__(self, about: About, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace) -> None:
        self.about, self.args, self.kwargs, self._trace = about, args, kwargs, trace
        self.tensors: list[Tensor] = []
        self.outline: tuple[Any, ...] = self._outlines(args)
        """The arguments without their tensors. With the specs of those, it is all that a lowering depends on."""
        if kwargs:
            self.outline = self.outline, tuple(kwargs), self._outlines(kwargs.values())

    @property
    def needs_copy(self) -> bool:
        """Whether the arguments must be copied to be kept: a list may change, and a size would count as kept."""
        return self.has_sizes or self.has_lists

    @property
    def writes_first(self) -> bool:
        return self.about.in_place or bool(self.kwargs.get("inplace"))

    @property
    def may_write_any(self) -> bool:
        if self.about.name == "embedding":
            return self.kwargs.get("max_norm") is not None
        return self.about.may_write_any

    def holding(self, tensors: Iterable[Any], size: Callable[[Any], Any] = lambda formula: formula) -> Any:
        """`(args, kwargs)` with these in place of the tensors, and `size(formula)` in place of each size."""
        supply = iter(tensors)

        def replaced(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return next(supply)
            if isinstance(leaf, Size):
                return size(leaf.formula)
            return leaf.value if isinstance(leaf, KeptSize) else leaf

        return map_nested(replaced, (self.args, self.kwargs))

    def _outlines(self, nodes: Iterable[Any]) -> tuple[Any, ...]:
        """The commonest arguments are handled in this loop, as it runs for every call of the model's."""
        outlines: list[Any] = []
        for node in nodes:
            kind = type(node)
            if kind is int or node is None:
                outlines.append(node)
            elif kind is Tensor or kind is Parameter or (kind is not tuple and isinstance(node, Tensor)):
                self.tensors.append(node)
                alias = node.__dict__.get(ALIAS)
                if alias is not None and alias.trace is self._trace:
                    self.varies = True
                    if 0 in alias.variable.spec.shape:
                        self.has_empty = True
                outlines.append(_TENSOR)
            elif kind is tuple or kind is torch.Size:
                outlines.append((tuple, self._outlines(node)))
            elif kind is bool or kind is str:
                outlines.append((kind, node))
            else:
                outlines.append(self._outline(node))
        return tuple(outlines)

    def _outline(self, node: Any) -> Any:
        kind = type(node)
        if kind is list:
            self.has_lists = True
            return kind, self._outlines(node)
        if kind is IntSize or kind is FloatSize:
            self.varies = self.has_sizes = True
            return node.formula
        if kind is KeptSize:
            return self._outlines([node.value])[0]
        if isinstance(node, float):
            self.has_infinity |= not abs(node) < _HALF_PRECISION_OVERFLOWS
            # As text, NaN equals itself and -0.0 differs from 0.0.
            return kind, node.hex()
        if kind is slice:
            return kind, self._outlines((node.start, node.stop, node.step))
        if isinstance(node, _HASHABLE):
            self.has_batch |= node is BATCH
            return kind, node
        entries = inside(node)
        if entries is not None:
            return kind, tuple(entries), self._outlines(entries.values())
        self.is_cacheable = False
        return None
