"""One call that the model makes to PyTorch, taken apart into its tensors and the rest."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from anybatch._exact import BATCH
from anybatch.torch._exact._nested import IMMUTABLE_TYPES, children_of, map_nested
from anybatch.torch._exact._reader._function_info import FunctionInfo
from anybatch.torch._exact._stand_ins import ALIAS, FloatSize, IntSize, ResolvedSize, SymbolicSize
from anybatch.torch._exact._tracing import TorchTrace

_TENSOR = object()
_HASHABLE = (*IMMUTABLE_TYPES, np.number, np.bool_, range, type, torch.Generator)
_HALF_PRECISION_OVERFLOWS = 3e4


class InterceptedCall:
    has_stand_ins = False
    """Whether a stand-in is among the arguments."""
    has_sizes = False
    has_batch_length = False
    has_lists = False
    has_empty = False
    has_infinity = False
    is_cacheable = True

    def __init__(
        self, info: FunctionInfo, args: tuple[Any, ...], kwargs: dict[str, Any], trace: TorchTrace
    ) -> None:
        self.info, self.args, self.kwargs, self._trace = info, args, kwargs, trace
        self.tensors: list[Tensor] = []
        self.cache_key: tuple[Any, ...] = self._keys(args)
        """The arguments without their tensors. With the specs of those, it is all that a lowering depends on."""
        if kwargs:
            self.cache_key = self.cache_key, tuple(kwargs), self._keys(kwargs.values())

    @property
    def needs_copy(self) -> bool:
        """Whether the arguments must be copied to be kept: a list may change, and a size would count as kept."""
        return self.has_sizes or self.has_lists

    @property
    def writes_first(self) -> bool:
        return self.info.in_place or bool(self.kwargs.get("inplace"))

    @property
    def may_write_any(self) -> bool:
        if self.info.name == "embedding":
            return self.kwargs.get("max_norm") is not None
        return self.info.may_write_any

    def with_tensors(
        self, tensors: Iterable[Any], size: Callable[[Any], Any] = lambda formula: formula
    ) -> Any:
        """`(args, kwargs)` with these in place of the tensors, and `size(formula)` in place of each size."""
        remaining = iter(tensors)

        def replaced(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return next(remaining)
            if isinstance(leaf, SymbolicSize):
                return size(leaf.formula)
            return leaf.value if isinstance(leaf, ResolvedSize) else leaf

        return map_nested(replaced, (self.args, self.kwargs))

    def _keys(self, nodes: Iterable[Any]) -> tuple[Any, ...]:
        """The commonest arguments are handled in this loop, as it runs for every call of the model's."""
        keys: list[Any] = []
        for node in nodes:
            kind = type(node)
            if kind is int or node is None:
                keys.append(node)
            elif kind is Tensor or kind is Parameter or (kind is not tuple and isinstance(node, Tensor)):
                self.tensors.append(node)
                alias = node.__dict__.get(ALIAS)
                if alias is not None and alias.trace is self._trace:
                    self.has_stand_ins = True
                    if 0 in alias.variable.spec.shape:
                        self.has_empty = True
                keys.append(_TENSOR)
            elif kind is tuple or kind is torch.Size:
                keys.append((tuple, self._keys(node)))
            elif kind is bool or kind is str:
                keys.append((kind, node))
            else:
                keys.append(self._key(node))
        return tuple(keys)

    def _key(self, node: Any) -> Any:
        kind = type(node)
        if kind is list:
            self.has_lists = True
            return kind, self._keys(node)
        if kind is IntSize or kind is FloatSize:
            self.has_stand_ins = self.has_sizes = True
            return node.formula
        if kind is ResolvedSize:
            return self._keys([node.value])[0]
        if isinstance(node, float):
            self.has_infinity |= not abs(node) < _HALF_PRECISION_OVERFLOWS
            # As text, NaN equals itself and -0.0 differs from 0.0.
            return kind, node.hex()
        if kind is slice:
            return kind, self._keys((node.start, node.stop, node.step))
        if isinstance(node, _HASHABLE):
            self.has_batch_length |= node is BATCH
            return kind, node
        entries = children_of(node)
        if entries is not None:
            return kind, tuple(entries), self._keys(entries.values())
        self.is_cacheable = False
        return None
