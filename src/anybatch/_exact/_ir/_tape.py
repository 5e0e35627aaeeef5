"""What a rule writes on: the steps that do one operation of the model to a whole batch.

A rule for `x.amax(-1)`, with `x` of logical shape `[1, C, t]`:

    source = tape.filled(x, 0, -inf, [2])          # [B, C, T], with -inf after each sample's own t
    slot = tape.emit("amax", source, [2])
    return tape.value(slot, x.shape[:2], 0)

Rules keep three invariants:

- The physical length of an axis depends on its formula alone (see `PaddedLength`).
- A rule that would read the padding fills it first, and leaves finite numbers there if it found them.
- The gradient that arrives at padding is zero, unless the padding holds `ZEROS`. The step that wrote those drops it.

A rule never writes to an operand. For an operation in place it returns the new value, and the reader sees to views.

The rest only buys speed. `multiplies` tells the cost model of heavy arithmetic, `by_position` lets the steps run
packed, and `either` gives cheaper steps for samples without padding.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anybatch._exact._ir._spec import Category, Elements, Padding
from anybatch._exact._ir._steps import (
    FRAME,
    ROWS,
    HostKey,
    MayOverwrite,
    PaddedLength,
    PerSample,
    Slot,
    Step,
    padded,
)
from anybatch._exact._ir._symbols import BATCH, UNIT, Dim, Expr, apply, product


class Declined(Exception):
    """A rule does not cover these arguments."""


@dataclass(frozen=True, eq=False)
class Value:
    """A logical tensor, as a rule sees it. `_spec` explains `lead` and `shared`."""

    slot: Slot
    shape: tuple[Dim, ...]
    lead: int
    elements: Elements
    shared: bool = False
    padding: Padding | None = None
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
    def dtype(self) -> Any:
        return self.elements.dtype

    @property
    def category(self) -> Category:
        return self.elements.category

    def ragged(self, axes: Iterable[int] | None = None) -> tuple[int, ...]:
        among = range(self.rank) if axes is None else sorted(axes)
        return tuple(axis for axis in among if isinstance(self.shape[axis], Expr))

    def axis(self, dim: Any, extra: int = 0) -> int:
        if not isinstance(dim, int) or self.rank + extra == 0:
            raise Declined
        return dim % (self.rank + extra)


def form(*values: Value, axes: Iterable[int] = ()) -> int:
    """The offset for an operation that works along `axes`: 0 if it leaves a first axis of length 1 alone."""
    return int(0 in axes or any(value.shape[:1] != (1,) for value in values))


class Tape:
    """Steps, and the guards: what must be true of a sample's sizes for the steps to be right for it."""

    def __init__(self, example: Callable[[Any], Any], elements: Elements, shortest: int = 1) -> None:
        self.shortest = shortest
        """The least ragged length: 1, or 0 if the kernels take samples that are empty along an axis."""
        self.steps: list[Step] = []
        self.guards: dict[Expr, bool] = {}
        self.example = example
        """The value of a formula for one sample. A rule that acts on it adds a guard, as `holds` does."""
        self.products: list[tuple[Dim, ...]] = []
        """Each is the factors of a number of multiplications for one sample."""
        self.turns: Dim = 0
        """How many calls the framework makes one after another inside these steps, as along a sequence."""
        self._elements = elements

    def emit(
        self,
        function: str | Callable[..., Any],
        /,
        *args: Any,
        host: bool = False,
        effect: bool = False,
        reusable: bool = False,
        for_padding: bool = False,
        pooled: bool = False,
        **kwargs: Any,
    ) -> Slot:
        """Add a call. `Step` explains the options."""
        step = Step(function, args, kwargs, Slot(), host, effect, reusable, for_padding, pooled)
        self.steps.append(step)
        return step.result

    def unpack(self, slot: Slot, count: int) -> list[Slot]:
        return [self.emit("getitem", slot, index) for index in range(count)]

    def either(self, padded: Slot, *, unpadded: Slot | None = None, packed: Slot | None = None) -> Slot:
        """One result, with other steps for samples of one size or for packed ones. `_forms` takes one of them."""
        return self.emit("either", padded, unpadded or padded, packed or unpadded or padded)

    def multiplies(self, *factors: Dim) -> None:
        self.products.append(factors)

    def by_position(self, result: Value, *sources: Value, provided: bool = True) -> Value:
        """Say that each position of `result` reads only that position of the sources, in the same order.

        A source without ragged axes serves all its sample's positions.
        """
        own = [source for source in sources if not source.shared]
        if provided and {source.positions for source in own if source.ragged()} == {result.positions}:
            return self.following(result, *own)
        return result

    def following(self, result: Value, *sources: Value) -> Value:
        """Say that the steps for packed samples take these sources packed, and give `result` packed."""
        follows: frozenset[Slot] = frozenset()
        for source in sources:
            if source.follows is None:
                return result
            follows |= source.follows
        return replace(result, follows=follows)

    def holds(self, test: Callable[..., Any], *args: Any) -> bool:
        """Test sizes on the example, and keep the steps to samples for which the answer is the same."""
        condition = apply(test, *args)
        if not isinstance(condition, Expr):
            return bool(condition)
        return self.guards.setdefault(condition, bool(self.example(condition)))

    def equal(self, a: Dim, b: Dim) -> bool:
        return self.holds(np.equal, a - b, 0)

    def at_least(self, a: Dim, b: Dim) -> bool:
        return self.holds(np.greater_equal, a - b, 0)

    def is_occupied(self, length: Dim) -> bool:
        """Whether the example has elements along an axis. If so, the steps serve all that have `shortest` or more."""
        is_lenient = isinstance(length, Expr) and self.example(length) >= 1
        return self.at_least(length, self.shortest if is_lenient else 1)

    def require(self, condition: bool) -> None:
        if not condition:
            raise Declined

    def value(
        self,
        slot: Slot,
        shape: Sequence[Dim],
        offset: int,
        *,
        fresh: bool = False,
        refillable: bool = False,
        bounded: bool | None = None,
        elements: Elements | None = None,
    ) -> Value:
        """A result. Unless told, it has the elements of the operation's first result. `Slot` explains the flags."""
        slot.fresh |= fresh or refillable
        slot.refillable |= refillable
        return Value(slot, tuple(shape), offset, elements or self._elements, bounded=bounded)

    def view(self, base: Value, slot: Slot, shape: Sequence[Dim], offset: int) -> Value:
        """A result that holds the elements of `base`, with nothing but padding of `base` in its own padding."""
        return Value(slot, tuple(shape), offset, base.elements, padding=base.padding, bounded=base.bounded)

    def tensor(self, value: Value, offset: int) -> Slot:
        """The physical tensor in the given form."""
        if value.shared:
            return self.emit("spread", value.slot, ROWS, offset, reusable=True)
        if value.lead == offset:
            return value.slot
        return self.emit("unsqueeze" if offset else "squeeze", value.slot, 1, reusable=True)

    def writable(self, value: Value, offset: int) -> Slot:
        """The physical tensor in memory that a step may overwrite. It is copied only if something else reads it."""
        source = self.tensor(value, offset)
        return self.emit("writable", source, MayOverwrite(source))

    def weight(self, value: Any) -> Any:
        """An argument that must be the same for all samples."""
        if isinstance(value, Expr) or (isinstance(value, Value) and not value.shared):
            raise Declined
        return value.slot if isinstance(value, Value) else value

    def region(self, value: Value, offset: int, axes: Sequence[int]) -> Slot:
        """Where the physical tensor is real along some of its ragged axes."""
        sizes: list[Any] = [value.shape[axis] for axis in axes]
        physical = tuple(axis + offset for axis in axes)
        lengths = [*map(PerSample, sizes)], [*map(PaddedLength, sizes)], FRAME, tuple(map(HostKey, sizes))
        return self.emit(
            "region", value.rank + offset, physical, *lengths, value.elements.device, reusable=True
        )

    def filled(self, value: Value, offset: int, fill: Any, axes: Iterable[int] | None = None) -> Slot:
        """The physical tensor with `fill` in the padding of the given axes, or of all."""
        ragged = value.ragged(axes)
        source = self.tensor(value, offset)
        if not ragged or (fill == 0 and value.padding is Padding.ZEROS):
            return source
        where = self.region(value, offset, ragged)
        fill = bool(fill) if value.category == "bool" else fill
        return self.emit("fill", source, where, fill, MayOverwrite(source), reusable=True, for_padding=True)

    def zeroed(self, value: Value) -> Value:
        """`value` with zeros in its padding, for a result whose padding may not be finite."""
        if not value.ragged() or value.padding is Padding.ZEROS:
            return value
        slot = self.filled(value, value.lead, 0)
        slot.fresh = True
        return replace(value, slot=slot, padding=Padding.ZEROS)

    def conform(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value` under other formulas for the same sizes, padded as those formulas are."""
        changed = [axis for axis in range(value.rank) if value.shape[axis] != shape[axis]]
        if not changed:
            return value
        offset = form(value, axes=changed)
        slot = self.tensor(value, offset)
        for axis in changed:
            self.require(self.equal(value.shape[axis], shape[axis]))
            slot = self.emit("fit", slot, axis + offset, padded(shape[axis]), reusable=True)
        return self.view(value, slot, shape, offset)

    def fixed(self, value: Value, axes: Iterable[int]) -> Value:
        """`value` with constant lengths along axes that the model's weights determine."""
        shape = list(value.shape)
        for axis in axes:
            if isinstance(shape[axis], Expr):
                shape[axis] = self.example(shape[axis])
        return self.conform(value, shape)

    def common(self, dims: Sequence[Dim], *, broadcast: bool = False) -> Dim:
        """One formula for lengths that must agree."""
        if broadcast:
            stretched = any(self.example(n) != 1 for n in dims)
            dims = [n for n in dims if (self.example(n) != 1 if stretched else n != 1)] or dims
        return min(dims, key=lambda n: (n is not BATCH, n is not UNIT, isinstance(n, Expr)))

    def broadcast(self, shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
        rank = max(map(len, shapes))
        columns = ([shape[a] for shape in shapes if len(shape) >= -a] for a in range(-rank, 0))
        return tuple(self.common(dims, broadcast=True) for dims in columns)

    def towards(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value`, ready to broadcast to `shape`: each axis has that formula or the constant 1."""
        own: list[Dim] = []
        for length, wanted in zip(value.shape, shape[len(shape) - value.rank :]):
            if length == 1:
                own.append(length)
            else:
                own.append(wanted if self.example(length) == self.example(wanted) else 1)
        value = self.conform(value, own)
        extra = len(shape) - value.rank
        if value.shared or not extra:
            return value
        slot = self.emit("getitem", self.tensor(value, 1), (slice(None), *[None] * extra))
        return self.following(self.view(value, slot, (1,) * extra + value.shape, 1), value)
