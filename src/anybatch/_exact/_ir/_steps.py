"""The steps that run on a padded batch, and the placeholders that may stand in their arguments.

A step is one call, `result = function(*args, **kwargs)`. It is recorded once and serves many batches, so its
arguments cannot hold tensors or sizes. They hold placeholders, which the generated program replaces in each run.
For two samples of heights 5 and 9:

    placeholder             the kernel gets
    a Slot                  the result of an earlier step, or an operand
    PerSampleSize(h // 2)   the tensor [2, 4]
    PaddedLength(h // 2)    the int 4
    HostKey(h // 2)         a key, for which `frame.lengths(key)` is the list [2, 4]
    MayOverwrite(slot)      True if nothing else reads the slot's memory
    ROWS                    2
    FRAME                   the frame
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anybatch._exact._ir._symbols import Dim, Expr


class Slot:
    """A variable of the program. It is assigned once, and only a step with a `MayOverwrite` writes to its memory."""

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
class PerSampleSize:
    """As an argument: a tensor with every sample's value of a formula."""

    size: Expr


@dataclass(frozen=True)
class PaddedLength:
    """As an argument: the physical length for a formula, its largest value over the samples and the padded input."""

    size: Expr


@dataclass(frozen=True)
class HostKey:
    """As an argument: the number under which `frame.lengths` gives a formula's values on the host."""

    size: Expr


@dataclass(frozen=True)
class MayOverwrite:
    """As an argument: whether nothing else reads this variable's memory, so that the step may overwrite it."""

    slot: Slot


@dataclass(eq=False)
class KernelStep:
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


def per_sample(size: object) -> object:
    """A step's argument for each sample's value of a formula. A plain number stays one."""
    if isinstance(size, Expr):
        return PerSampleSize(size)
    return size


def padded_length(size: Dim) -> PaddedLength | int:
    """A step's argument for the physical length of an axis."""
    if isinstance(size, Expr):
        return PaddedLength(size)
    return int(size)


def host_key(size: Dim) -> HostKey | None:
    """A step's argument for reading a length on the host. None for a constant."""
    if isinstance(size, Expr):
        return HostKey(size)
    return None


def map_arguments(function: Callable[[Any], Any], argument: Any) -> Any:
    """A copy of nested lists, tuples, dicts and slices, with `function(leaf)` in place of each leaf.

    Unlike the tree walker, it enters slices, and treats subclasses as leaves: these are the containers that the code
    generator can write as literals.
    """
    kind = type(argument)
    if kind is tuple or kind is list:
        return kind([map_arguments(function, item) for item in argument])
    if kind is dict:
        return {name: map_arguments(function, item) for name, item in argument.items()}
    if kind is slice:
        return slice(*map_arguments(function, (argument.start, argument.stop, argument.step)))
    return function(argument)


def leaves_of(arguments: object) -> list[object]:
    """The leaves that `map_arguments` visits."""
    leaves: list[object] = []
    map_arguments(leaves.append, arguments)
    return leaves


def slots_read(step: KernelStep) -> Iterator[Slot]:
    return (leaf for leaf in leaves_of((step.args, step.kwargs)) if isinstance(leaf, Slot))


def rename_slots(step: KernelStep, names: Mapping[Slot, Slot]) -> KernelStep:
    """A copy of the step that reads and writes other variables."""

    def rename(argument: object) -> object:
        if isinstance(argument, Slot):
            return names.get(argument, argument)
        if isinstance(argument, MayOverwrite):
            return MayOverwrite(names.get(argument.slot, argument.slot))
        return argument

    args, kwargs = map_arguments(rename, (step.args, step.kwargs))
    return replace(step, args=args, kwargs=kwargs, result=names.get(step.result, step.result))


def live_steps(results: Iterable[Slot], steps: Sequence[KernelStep]) -> list[KernelStep]:
    """The steps that these results depend on, and those that must run anyway."""
    needed = set(results)
    kept = []
    for step in reversed(steps):
        # Every group must come to a pooled step, whichever of them reads its result.
        if step.effect or step.pooled or step.result in needed:
            needed.update(slots_read(step))
            kept.append(step)
    return kept[::-1]
