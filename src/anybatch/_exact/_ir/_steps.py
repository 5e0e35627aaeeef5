"""The steps that run on a padded batch, and what may stand in their arguments."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anybatch._exact._ir._symbols import Dim, Expr


class Slot:
    """A variable. It is assigned once, and nothing writes to its memory unless a `MayOverwrite` allows that."""

    fresh = False
    """Whether it owns its memory, and the step that made it needs that memory no more than the model's own would."""
    refillable = False
    """Whether the backward pass of the step that made it stays right if zeros are written into its padding."""
    unpacked = False
    """Whether it was made from a packed tensor. Its padding then holds zeros, and passes no gradient."""


ROWS = Slot()
"""As an argument: the number of samples in the batch."""
FRAME = Slot()
"""As an argument: an object from which a kernel reads the sizes on the host, a `HostFrame` or a `RunFrame`."""


@dataclass(frozen=True)
class PerSample:
    """As an argument: a tensor with every sample's value of a formula."""

    size: Expr


@dataclass(frozen=True)
class PaddedLength:
    """As an argument: the physical length for a formula, its largest value over the samples and the padded input."""

    size: Expr


@dataclass(frozen=True)
class HostKey:
    """As an argument: the number under which `Frame.lengths` gives a formula's values on the host."""

    size: Expr


@dataclass(frozen=True)
class MayOverwrite:
    """As an argument: whether nothing else reads this variable's memory, so that the step may overwrite it."""

    slot: Slot


@dataclass(eq=False)
class Step:
    function: str | Callable[..., Any]
    """The name of one of the backend's kernels, or a function of the framework that the model itself called."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Slot
    host: bool = False
    """Whether it reads sizes on the host, which a compiler must not trace."""
    effect: bool = False
    """Whether it must run even if nothing reads its result."""
    reusable: bool = False
    """Whether an equal step may take its result."""
    for_padding: bool = False
    """Whether it gives the values of its first argument where no sample has padding."""
    pooled: bool = False
    """Whether it needs all the samples. Its first argument and its result are lists, with an entry for each group."""
    differentiated: bool = False
    """Whether a backward pass may keep what it reads."""
    mode: Hashable = None
    """The framework's settings when the model issued the operation, such as whether gradients are on."""


def per_sample(size: Any) -> Any:
    return PerSample(size) if isinstance(size, Expr) else size


def padded(size: Dim) -> Any:
    return PaddedLength(size) if isinstance(size, Expr) else int(size)


def map_arguments(function: Callable[[Any], Any], argument: Any) -> Any:
    """A copy of nested lists, tuples, dicts and slices, with `function(leaf)` in place of each leaf."""
    kind = type(argument)
    if kind is tuple or kind is list:
        return kind([map_arguments(function, item) for item in argument])
    if kind is dict:
        return {name: map_arguments(function, item) for name, item in argument.items()}
    if kind is slice:
        return slice(*map_arguments(function, (argument.start, argument.stop, argument.step)))
    return function(argument)


def arguments_of(step: Step) -> list[Any]:
    leaves: list[Any] = []
    map_arguments(leaves.append, (step.args, step.kwargs))
    return leaves


def slots_read(step: Step) -> Iterator[Slot]:
    return (leaf for leaf in arguments_of(step) if isinstance(leaf, Slot))


def rename_slots(step: Step, names: Mapping[Slot, Any]) -> Step:
    def rename(argument: Any) -> Any:
        if isinstance(argument, MayOverwrite):
            return MayOverwrite(names.get(argument.slot, argument.slot))
        return names.get(argument, argument) if isinstance(argument, Slot) else argument

    args, kwargs = map_arguments(rename, (step.args, step.kwargs))
    return replace(step, args=args, kwargs=kwargs, result=names.get(step.result, step.result))


def live_steps(results: Iterable[Slot], steps: Sequence[Step]) -> list[Step]:
    """The steps that these results depend on, and those that must run anyway."""
    needed, kept = set(results), []
    for step in reversed(steps):
        # Every group must come to a pooled step, whichever of them reads its result.
        if step.effect or step.pooled or step.result in needed:
            needed.update(slots_read(step))
            kept.append(step)
    return kept[::-1]
