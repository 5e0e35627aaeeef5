"""The tables of entries and rewrites, and the decorators that fill them. `__init__.py` explains how to use those."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Expr, OpCall, Unsupported, Value, rules
from anybatch.torch._exact._operations._arguments import as_lengths

_Function = TypeVar("_Function", bound=Callable[..., Tree])

Rewritten: TypeAlias = Any
"""What a rewrite returns: the function's usual result, or `NotImplemented` to leave the call to the next way."""
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
"""PyTorch accepts these in place of its own names."""


@dataclass
class TorchRule:
    """The entry for some functions."""

    record: Callable[..., Value | Sequence[Value]]
    dry_run: Callable[..., Tree] | None = None
    """Runs on the dummies in place of the function, where those are no valid input."""
    checked: bool = True
    """False for a user's rule, whose first use is compared with one sample run alone."""

    def __call__(
        self, call: OpCall, args: Sequence[Tree], kwargs: dict[str, Tree]
    ) -> Value | Sequence[Value]:
        keywords = _bind(self.record, (call, *args), kwargs)
        if keywords is None:
            raise Unsupported
        return self.record(call, *args, **keywords)


class Rewrite(NamedTuple):
    apply: Callable[..., Rewritten]
    tensors: int
    """The fewest tensors in a call that it may apply to."""


class RuleTable:
    """The entry of each function."""

    def __init__(self) -> None:
        self.version = 0
        """Part of every plan's key, so that plans which were made under an older table are not used."""
        self.operators: dict[str, TorchRule] = {}
        """Entries by name, for the operators of libraries that may not be imported yet."""
        self._by_function: dict[object, TorchRule] = {}

    def add(self, functions: Iterable[object], entry: TorchRule) -> None:
        self._by_function.update(dict.fromkeys(functions, entry))
        self.version += 1

    def get(self, function: object) -> TorchRule | None:
        if function in self._by_function:
            return self._by_function[function]
        packet = getattr(function, "overloadpacket", function)
        return self.operators.get(getattr(packet, "_qualified_op_name", ""))


RULES = RuleTable()
REWRITES: dict[object, Rewrite] = {}


def functions_named(names: str, *namespaces: object) -> list[Callable[..., Tree]]:
    """The functions of these names in any of the namespaces. Names that this version lacks are left out."""
    functions = []
    for name in names.split():
        for namespace in namespaces:
            if hasattr(namespace, name):
                functions.append(getattr(namespace, name))
    return functions


@cache
def property_getter(name: str) -> Callable[[Tensor], object]:
    """The function that stands for reading a property of a tensor."""
    return lambda tensor: getattr(tensor, name)


def rule(*functions: object, dry_run: Callable[..., Tree] | None = None) -> Callable[[_Function], _Function]:
    """Register the decorated function for these PyTorch functions. It takes an `OpCall`, then their arguments."""

    def register(record: _Function) -> _Function:
        RULES.add(functions, TorchRule(record, dry_run))
        return record

    return register


def rewrite(*functions: object, tensors: int = 0) -> Callable[[_Function], _Function]:
    """Define these PyTorch functions by the decorated one, which is model code for one sample.

    It may return `NotImplemented`. The function's earlier rewrites are then tried, and at last its entry. It is not
    asked about a call with fewer than `tensors` tensors, which spares the commonest calls its cost.
    """

    def register(body: _Function) -> _Function:
        for function in functions:
            earlier = REWRITES.get(function)
            if earlier is None:
                REWRITES[function] = Rewrite(_chain(body, None), tensors)
            else:
                REWRITES[function] = Rewrite(_chain(body, earlier.apply), min(tensors, earlier.tensors))
        return body

    return register


def _chain(
    body: Callable[..., Rewritten], earlier: Callable[..., Rewritten] | None
) -> Callable[..., Rewritten]:
    def apply(*args: Tree, **kwargs: Tree) -> Rewritten:
        keywords = _bind(body, args, kwargs)
        result = NotImplemented if keywords is None else body(*args, **keywords)
        if result is NotImplemented and earlier is not None:
            return earlier(*args, **kwargs)
        return result

    return apply


def _bind(
    function: Callable[..., object], args: Sequence[Tree], kwargs: dict[str, Tree]
) -> dict[str, Tree] | None:
    """The keywords under their usual names, or None if the call does not fit the function's signature."""
    kwargs = {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    return kwargs if _fits(function, len(args), tuple(kwargs)) else None


@cache
def _fits(function: Callable[..., object], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def register_rule(
    function: Callable[..., Tensor],
    *,
    fill: float | None = None,
    shape: Callable[..., Sequence[int | Expr]] | None = None,
) -> None:
    """Tell `exact` that a function may run on a padded batch, rather than once for each sample.

    The function takes a tensor whose first axis is the batch, then arguments that all samples share, and
    returns a new tensor with its real values at the start of each axis.
    The rule's first use is compared with one sample run alone, which catches most wrong rules.

    Args:
        function: A PyTorch function or `Tensor` method, a custom operator, or a function of your own that is
            decorated with `torch.overrides.wrap_torch_function`.
        fill: What the padding must hold for the real results to be right. None: they never read it.
        shape: `shape(input_shape, *args, **kwargs)` gives the result's shape, using `+`, `-`, `*` and `//`.
            By default it is the input's.

    Examples:
        >>> import torch
        >>> from anybatch.torch import register_rule
        >>> register_rule(torch.nn.functional.local_response_norm)
    """
    if not callable(function) or not (shape is None or callable(shape)):
        raise TypeError("register_rule takes a function, and for shape a function of the input's shape.")

    def record(call: OpCall, x: Value, /, *args: Tree, **kwargs: Tree) -> Value:
        call.tape.require(isinstance(x, Value) and x.rank > 0)
        result = x.shape if shape is None else as_lengths(shape(x.shape, *args, **kwargs))
        return rules.declared(call, x, args, kwargs, fill, result)

    # A custom operator is called under two other names.
    overload = getattr(function, "_opoverload", function)
    REWRITES.pop(function, None)
    names = function, overload, getattr(overload, "overloadpacket", overload)
    RULES.add(names, TorchRule(record, checked=False))
