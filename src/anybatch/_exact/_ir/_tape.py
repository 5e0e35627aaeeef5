"""The recorder to which a rule adds the steps that do one operation of the model to a whole batch.

A rule gets its operands as `Value`s, which have shapes but no data. It calls methods of the `Tape`, which append
steps. Here is `x.amax(2)` for a logical shape `[1, 4, t]`:

    >>> from anybatch._exact._ir import symbol
    >>> t = symbol(0)
    >>> floats = ElementType("float32", "float", "cpu")
    >>> x = Value(Slot(), (BATCH, 4, t), 0, floats)
    >>> tape = Tape(lambda formula: True, floats)
    >>> source = tape.filled(x, 0, -np.inf, [2])  # [B, 4, T], with -inf after each sample's own t
    >>> result = tape.value(tape.emit("amax", source, 2), x.shape[:2], 0)
    >>> [step.function for step in tape.steps]
    ['region', 'fill', 'amax']

The methods, by purpose:

    add a step                    emit, unpack
    get a physical tensor         tensor, filled, writable, weight, operand, region, region_if_ragged
    describe a result             value, view, zeroed, unshared
    ask about sizes, with guards  holds, equal, at_least, is_occupied
    make shapes agree             common, conform, fixed, broadcast, broadcastable
    give up                       require
    buy speed                     multiplies, by_position, packs_with, either

Every rule keeps four invariants:

- The physical length of an axis depends on its formula alone (see `PaddedLength`).
- A rule that would read the padding fills it first, and leaves finite numbers there if it found them.
- The gradient that arrives at padding is zero, unless the padding holds `ZEROS`. The step that wrote those drops it.
- A rule never writes to an operand. For an operation in place it returns the new value, and the reader updates views.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anybatch._exact._ir._spec import Category, DType, ElementType, PaddingContent
from anybatch._exact._ir._steps import (
    FRAME,
    ROWS,
    KernelStep,
    MayOverwrite,
    Slot,
    host_key,
    padded_length,
    per_sample,
)
from anybatch._exact._ir._symbols import BATCH, UNIT, Dim, Expr, Number, product, symbolic


class Unsupported(Exception):
    """A rule does not cover these arguments. The operation then runs for one sample at a time."""


@dataclass(frozen=True, eq=False)
class Value:
    """A logical tensor, as a rule sees it. `Spec` explains the fields that it shares."""

    slot: Slot
    shape: tuple[Dim, ...]
    axis_offset: int
    elements: ElementType
    shared: bool = False
    padding: PaddingContent | None = None
    """None for a result whose padding is finite if that of the operands is."""
    bounded: bool | None = None
    """None for a result whose real elements are finite if those of the operands are."""
    nonnegative: bool = False
    follows: frozenset[Slot] | None = None
    """The operands that it was computed from, if each of its positions reads only the same position of those."""

    @property
    def positions(self) -> Dim:
        """How many places a sample has along its ragged axes: its tokens, frames or pixels."""
        return product(self.shape[axis] for axis in self.ragged())

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def natural_offset(self) -> int:
        """The offset in which the physical tensor is stored. A shared one takes 1, which suits any shape."""
        return 1 if self.shared else self.axis_offset

    @property
    def dtype(self) -> DType:
        return self.elements.dtype

    @property
    def category(self) -> Category:
        return self.elements.category

    def ragged(self, axes: Iterable[int] | None = None) -> tuple[int, ...]:
        """Those of the given axes, or of all, whose length differs between samples."""
        among = range(self.rank) if axes is None else sorted(axes)
        return tuple(axis for axis in among if isinstance(self.shape[axis], Expr))

    def axis(self, dim: object, extra: int = 0) -> int:
        """An axis that may count from the end, as one that does not. `extra` is how many axes the result gains."""
        if not isinstance(dim, int) or self.rank + extra == 0:
            raise Unsupported
        return dim % (self.rank + extra)


def offset_for(*values: Value, axes: Iterable[int] = ()) -> int:
    """The axis offset for an operation that works along `axes` of these operands.

    It is 0 if each has a first axis of length 1 that the operation leaves alone, so that it can hold the samples.
    """
    return int(0 in axes or any(value.shape[:1] != (1,) for value in values))


def are_shared(*values: Value | None) -> bool:
    """Whether all those that are given are the same for all samples."""
    return all(value is None or value.shared for value in values)


class Tape:
    """Steps, and the guards: what must be true of a sample's sizes for the steps to be right for it."""

    def __init__(self, example: Callable[[Number], Any], elements: ElementType, shortest: int = 1) -> None:
        self.shortest = shortest
        """The least ragged length: 1, or 0 if the kernels take samples that are empty along an axis."""
        self.steps: list[KernelStep] = []
        self.guards: dict[Expr, bool] = {}
        self.example = example
        """The value of a formula for one sample. A rule that acts on it adds a guard, as `holds` does."""
        self.products: list[tuple[Dim, ...]] = []
        """Each is the factors of a number of multiplications for one sample."""
        self.sequential_calls: Dim = 0
        """How many calls the framework makes one after another inside these steps, as along a sequence."""
        self._elements = elements

    def emit(
        self,
        function: str | Callable[..., Any],
        /,
        *args: object,
        host: bool = False,
        effect: bool = False,
        reusable: bool = False,
        for_padding: bool = False,
        pooled: bool = False,
        **kwargs: object,
    ) -> Slot:
        """Add a call of the kernel with this name, or of a function. `KernelStep` explains the options."""
        step = KernelStep(function, args, kwargs, Slot(), host, effect, reusable, for_padding, pooled)
        self.steps.append(step)
        return step.result

    def unpack(self, slot: Slot, count: int) -> list[Slot]:
        """The entries of a step's result, if that is a list or a tuple."""
        return [self.emit("getitem", slot, index) for index in range(count)]

    def either(self, padded: Slot, *, unpadded: Slot | None = None, packed: Slot | None = None) -> Slot:
        """One result, with other steps for samples of one size or for packed ones. A program keeps one of them."""
        return self.emit("either", padded, unpadded or padded, packed or unpadded or padded)

    def multiplies(self, *factors: Dim) -> None:
        """Tell the cost model of a matrix product. The factors multiply to its multiplications for one sample."""
        self.products.append(factors)

    def by_position(self, result: Value, *sources: Value, provided: bool = True) -> Value:
        """Say that each position of `result` reads only that position of the sources, so that it may run packed.

        A source without ragged axes serves all its sample's positions. Nothing is said unless `provided` is true.
        """
        if not provided:
            return result
        own = [source for source in sources if not source.shared]
        positions = {source.positions for source in own if source.ragged()}
        if positions != {result.positions}:
            return result
        return self.packs_with(result, *own)

    def packs_with(self, result: Value, *sources: Value) -> Value:
        """Say that the steps for packed samples take these sources packed, and give `result` packed."""
        follows: frozenset[Slot] = frozenset()
        for source in sources:
            if source.follows is None:
                return result
            follows |= source.follows
        return replace(result, follows=follows)

    def holds(self, test: Callable[..., object], *args: Number) -> bool:
        """Test sizes on the example. The answer becomes a guard: the steps serve only samples that give the same."""
        condition = symbolic(test, *args)
        if not isinstance(condition, Expr):
            return bool(condition)
        return self.guards.setdefault(condition, bool(self.example(condition)))

    def equal(self, a: Dim, b: Dim) -> bool:
        """Whether the example's lengths are equal. Like `holds`, it adds a guard."""
        return self.holds(np.equal, a - b, 0)

    def at_least(self, a: Dim, b: Dim) -> bool:
        return self.holds(np.greater_equal, a - b, 0)

    def is_occupied(self, length: Dim) -> bool:
        """Whether the example has elements along an axis. If so, the steps serve all that have `shortest` or more."""
        if isinstance(length, Expr) and self.example(length) >= 1:
            return self.at_least(length, self.shortest)
        return self.at_least(length, 1)

    def require(self, condition: bool) -> None:
        """Give up unless the condition holds."""
        if not condition:
            raise Unsupported

    def value(
        self,
        slot: Slot,
        shape: Sequence[Dim],
        offset: int,
        *,
        fresh: bool = False,
        refillable: bool = False,
        bounded: bool | None = None,
        elements: ElementType | None = None,
    ) -> Value:
        """A result with this logical shape. By default it has the elements of the operation's first result.

        `Slot` explains `fresh` and `refillable`, and `Spec` explains `bounded`. The defaults are always safe.
        """
        slot.fresh |= fresh or refillable
        slot.refillable |= refillable
        return Value(slot, tuple(shape), offset, elements or self._elements, bounded=bounded)

    def view(self, base: Value, slot: Slot, shape: Sequence[Dim], offset: int) -> Value:
        """A result that holds the elements of `base`, with nothing but padding of `base` in its own padding."""
        return Value(slot, tuple(shape), offset, base.elements, padding=base.padding, bounded=base.bounded)

    def tensor(self, value: Value, offset: int) -> Slot:
        """The physical tensor with this offset, whatever its padding holds. A shared one is repeated for each row."""
        if value.shared:
            return self.emit("spread", value.slot, ROWS, offset, reusable=True)
        if value.axis_offset == offset:
            return value.slot
        return self.emit("unsqueeze" if offset else "squeeze", value.slot, 1, reusable=True)

    def unshared(self, value: Value) -> Value:
        """`value` with a row for each sample, even if it is shared."""
        if not value.shared:
            return value
        return self.view(value, self.tensor(value, 1), value.shape, 1)

    def operand(self, value: Value, offset: int) -> Slot:
        """The physical tensor for a kernel that broadcasts. A shared one stays as it is."""
        if value.shared:
            return value.slot
        return self.tensor(value, offset)

    def writable(self, value: Value, offset: int) -> Slot:
        """The physical tensor in memory that a step may overwrite. It is copied only if something else reads it."""
        source = self.tensor(value, offset)
        return self.emit("writable", source, MayOverwrite(source))

    def weight(self, value: object) -> Any:
        """An argument that must be the same for all samples: a shared tensor, a number or None."""
        if isinstance(value, Expr):
            raise Unsupported
        if not isinstance(value, Value):
            return value
        self.require(value.shared)
        return value.slot

    def region(self, value: Value, offset: int, axes: Sequence[int]) -> Slot:
        """The mask of the real elements along some ragged axes of the physical tensor, for a kernel."""
        lengths = [value.shape[axis] for axis in axes]
        return self.emit(
            "region",
            value.rank + offset,
            tuple(axis + offset for axis in axes),
            [per_sample(length) for length in lengths],
            [padded_length(length) for length in lengths],
            FRAME,
            tuple(host_key(length) for length in lengths),
            value.elements.device,
            reusable=True,
        )

    def region_if_ragged(self, value: Value, offset: int, axes: Iterable[int] | None = None) -> Slot | None:
        """The `region` of the ragged ones among the given axes, or among all. None if there are none."""
        ragged = value.ragged(axes)
        if not ragged:
            return None
        return self.region(value, offset, ragged)

    def filled(
        self, value: Value, offset: int, fill: complex | Slot, axes: Iterable[int] | None = None
    ) -> Slot:
        """The physical tensor with `fill` in the padding of the given axes, or of all."""
        ragged = value.ragged(axes)
        source = self.tensor(value, offset)
        if not ragged or (fill == 0 and value.padding is PaddingContent.ZEROS):
            return source
        where = self.region(value, offset, ragged)
        if value.category == "bool":
            fill = bool(fill)
        return self.emit("fill", source, where, fill, MayOverwrite(source), reusable=True, for_padding=True)

    def zeroed(self, value: Value) -> Value:
        """`value` with zeros in its padding, for a result whose padding may not be finite."""
        if not value.ragged() or value.padding is PaddingContent.ZEROS:
            return value
        slot = self.filled(value, value.axis_offset, 0)
        slot.fresh = True
        return replace(value, slot=slot, padding=PaddingContent.ZEROS)

    def conform(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value` with other formulas for the same sizes, padded as those are. A guard checks that they are equal."""
        changed = [axis for axis in range(value.rank) if value.shape[axis] != shape[axis]]
        if not changed:
            return value
        offset = offset_for(value, axes=changed)
        slot = self.tensor(value, offset)
        for axis in changed:
            self.require(self.equal(value.shape[axis], shape[axis]))
            slot = self.emit("fit", slot, axis + offset, padded_length(shape[axis]), reusable=True)
        return self.view(value, slot, shape, offset)

    def fixed(self, value: Value, axes: Iterable[int]) -> Value:
        """`value` with the example's lengths along some axes, such as the channels. A guard checks them."""
        shape = list(value.shape)
        for axis in axes:
            if isinstance(shape[axis], Expr):
                shape[axis] = self.example(shape[axis])
        return self.conform(value, shape)

    def common(self, dims: Sequence[Dim], *, broadcast: bool = False) -> Dim:
        """One of some lengths that must agree. With `broadcast`, those of 1 yield to the others."""
        if broadcast:
            longer = [length for length in dims if self.example(length) != 1]
            formulas = [length for length in dims if length != 1]
            dims = longer or formulas or dims
        return min(dims, key=_preference)

    def broadcast(self, shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
        """The shape that these broadcast to."""
        rank = max(map(len, shapes))
        result = []
        for axis in range(-rank, 0):
            lengths = [shape[axis] for shape in shapes if len(shape) >= -axis]
            result.append(self.common(lengths, broadcast=True))
        return tuple(result)

    def broadcastable(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value`, ready to broadcast to `shape`: each axis has that formula or the constant 1."""
        own: list[Dim] = []
        for length, wanted in zip(value.shape, shape[len(shape) - value.rank :]):
            if length == 1:
                own.append(length)
            elif self.example(length) == self.example(wanted):
                own.append(wanted)
            else:
                own.append(1)
        value = self.conform(value, own)
        extra = len(shape) - value.rank
        if value.shared or not extra:
            return value
        slot = self.emit("getitem", self.tensor(value, 1), (slice(None), *[None] * extra))
        return self.packs_with(self.view(value, slot, (1,) * extra + value.shape, 1), value)


def _preference(length: Dim) -> int:
    """Of equal lengths, the markers come first, so that they are carried on. A constant beats a formula."""
    if length is BATCH:
        return 0
    if length is UNIT:
        return 1
    if isinstance(length, Expr):
        return 3
    return 2
