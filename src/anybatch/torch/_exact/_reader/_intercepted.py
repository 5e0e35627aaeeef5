"""One call that the model makes to PyTorch, split into its tensors and a cache key for its other arguments.

    F.pad(x, (0, 2), value=0.5)    tensors = [x]
                                   cache_key = the positions of the tensors, the tuple (0, 2), and value=0.5

Two calls with the same key, on tensors with the same specs, share one lowering.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from anybatch._core import Tree
from anybatch._exact import BATCH, Expr
from anybatch.torch._exact._nested import IMMUTABLE_TYPES, Arguments, children_of, map_nested
from anybatch.torch._exact._reader._function_info import FunctionInfo
from anybatch.torch._exact._stand_ins import ALIAS, FloatSize, IntSize, ResolvedSize, SizeStandIn
from anybatch.torch._exact._tracing import TorchTrace

_TENSOR = object()
_HASHABLE = (*IMMUTABLE_TYPES, np.number, np.bool_, range, type, torch.Generator)
_HALF_PRECISION_OVERFLOWS = 3e4


class InterceptedCall:
    """One is made for every call of the model, so the flags have their defaults on the class."""

    has_stand_ins = False
    has_sizes = False
    """Whether a symbolic size is among the arguments."""
    has_batch_length = False
    """Whether the length of the batch axis is among them, as in `torch.zeros(x.shape[0], 4)`."""
    has_lists = False
    has_empty = False
    """Whether a stand-in has an axis of length 0."""
    has_infinity = False
    """Whether a number is so large that it is infinite in half precision."""
    is_cacheable = True
    """False if an argument is an object that cannot be part of a key."""

    def __init__(
        self, info: FunctionInfo, args: tuple[Tree, ...], kwargs: dict[str, Tree], trace: TorchTrace
    ) -> None:
        self.info = info
        self.args = args
        self.kwargs = kwargs
        self._trace = trace
        self.tensors: list[Tensor] = []
        self.cache_key: tuple[object, ...] = self._keys(args)
        """The arguments without their tensors. With the specs of those, it is all that a lowering depends on."""
        if kwargs:
            self.cache_key = self.cache_key, tuple(kwargs), self._keys(kwargs.values())

    @property
    def needs_copy(self) -> bool:
        """Whether the arguments must be copied to be stored: a list may change, and a size would look retained."""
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
        self, tensors: Iterable[object], size: Callable[[Expr], object] = lambda formula: formula
    ) -> Arguments:
        """The arguments with these in place of the tensors, and `size(formula)` in place of each symbolic size."""
        remaining = iter(tensors)

        def replace_leaf(leaf: object) -> object:
            if isinstance(leaf, Tensor):
                return next(remaining)
            if isinstance(leaf, SizeStandIn):
                return size(leaf.formula)
            if isinstance(leaf, ResolvedSize):
                return leaf.value
            return leaf

        arguments: Arguments = map_nested(replace_leaf, (self.args, self.kwargs))
        return arguments

    def _keys(self, nodes: Iterable[Tree]) -> tuple[object, ...]:
        """The key of each argument. This also collects the tensors, and handles the commonest types without a call."""
        keys: list[object] = []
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

    def _key(self, node: Tree) -> object:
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
