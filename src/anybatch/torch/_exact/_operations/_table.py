"""The table that says, for each PyTorch function, which rule lowers it or which other functions define it."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from anybatch._exact import Call, Declined, Dim, Expr, Value, rules

Function = TypeVar("Function", bound=Callable[..., Any])
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}


@dataclass
class TorchRule:
    record: Callable[..., Any]
    dry_run: Callable[..., Any] | None = None
    """Runs on the example in place of the function, where one sample alone is no valid input."""
    checked: bool = True
    """False for a user's rule, whose first use is compared with one sample run alone."""

    def __call__(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        bound = _bind(self.record, (call, *args), kwargs)
        if bound is None:
            raise Declined
        return self.record(call, *args, **bound)


class Rewrite(NamedTuple):
    apply: Callable[..., Any]
    tensors: int
    """The fewest tensors in a call that it may apply to."""


class RuleTable(dict[Any, TorchRule]):
    version = 0
    """Lowerings made under an older table are not used."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: dict[str, TorchRule] = {}
        """Rules by name, for the operators of libraries that may not be imported yet."""

    def get(self, function: Any, default: Any = None, /) -> Any:
        if function in self:
            return self[function]
        packet = getattr(function, "overloadpacket", function)
        return self.operators.get(getattr(packet, "_qualified_op_name", ""), default)


RULES = RuleTable()
REWRITES: dict[Any, Rewrite] = {}


def functions_named(names: str, *owners: Any) -> list[Any]:
    """The functions of these names in any of the owners."""
    return [getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)]


@cache
def property_getter(name: str) -> Callable[[Tensor], Any]:
    """The function that stands for reading a property of a tensor."""
    return lambda tensor: getattr(tensor, name)


def rule(*functions: Any, dry_run: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    def register(record: Function) -> Function:
        RULES.update(dict.fromkeys(functions, TorchRule(record, dry_run)))
        RULES.version += 1
        return record

    return register


def rewrite(*functions: Any, tensors: int = 0) -> Callable[[Function], Function]:
    """Define functions by others. A rewrite is model code: it sees one sample.

    It may return NotImplemented. The function's other rewrites are then tried, and at last its rule. It is
    not asked about a call with fewer than `tensors` tensors, which spares the commonest calls its cost.
    """

    def register(body: Function) -> Function:

        def ahead_of(earlier: Callable[..., Any] | None) -> Callable[..., Any]:
            def apply(*args: Any, **kwargs: Any) -> Any:
                bound = _bind(body, args, kwargs)
                result = NotImplemented if bound is None else body(*args, **bound)
                if result is NotImplemented and earlier is not None:
                    return earlier(*args, **kwargs)
                return result

            return apply

        for function in functions:
            earlier = REWRITES.get(function)
            if earlier is None:
                REWRITES[function] = Rewrite(ahead_of(None), tensors)
            else:
                REWRITES[function] = Rewrite(ahead_of(earlier.apply), min(tensors, earlier.tensors))
        return body

    return register


def _bind(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The keywords under their usual names, or None if the call does not fit the function's signature."""
    kwargs = {_ALIASES.get(name, name): value for name, value in kwargs.items()}
    return kwargs if _fits(function, len(args), tuple(kwargs)) else None


@cache
def _fits(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def as_list(items: Sequence[Any]) -> list[Any]:
    """Arguments that may come one by one or as one sequence."""
    return list(items[0] if len(items) == 1 and isinstance(items[0], (tuple, list, range)) else items)


def as_lengths(items: Iterable[Any]) -> list[Dim]:
    found = list(items)
    if not all(isinstance(n, int) or (isinstance(n, Expr) and not n.real) for n in found):
        raise Declined
    return found


def per_axis(option: Any, count: int) -> list[Any]:
    """An option that may be given once for all axes."""
    items = as_list([option])
    return items * count if len(items) == 1 else items


def as_constants(option: Any, count: int) -> list[int]:
    items = per_axis(option, count)
    if not all(isinstance(item, int) for item in items):
        raise Declined
    return items


def register_rule(
    function: Callable[..., Tensor],
    *,
    fill: float | None = None,
    shape: Callable[..., Sequence[Any]] | None = None,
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

    def record(call: Call, x: Value, /, *args: Any, **kwargs: Any) -> Value:
        call.tape.require(isinstance(x, Value) and x.rank > 0)
        result = x.shape if shape is None else as_lengths(shape(x.shape, *args, **kwargs))
        return rules.declared(call, x, args, kwargs, fill, result)

    # A custom operator is called under two other names.
    overload = getattr(function, "_opoverload", function)
    REWRITES.pop(function, None)
    names = function, overload, getattr(overload, "overloadpacket", overload)
    RULES.update(dict.fromkeys(names, TorchRule(record, checked=False)))
    RULES.version += 1
