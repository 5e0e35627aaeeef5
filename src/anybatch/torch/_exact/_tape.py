"""The recording: which batched operations stand in for the operations that a model applies to one sample.

The model sees a *logical* tensor, the one it would have at batch size 1. Behind it is a *physical* tensor with
all the samples, padded at the end of each ragged axis, in one of two forms:

    logical [1, C, h, w]     lead 1: physical [B, 1, C, H, W]     lead 0: physical [B, C, H, W]

so logical axis `a` is physical axis `a + lead`. Rules keep three invariants:

- The physical length of an axis depends on its formula alone (see `Padded`).
- Padding holds arbitrary finite numbers. A rule that would read it fills it first.
- The gradient that arrives at padding is zero.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from anybatch.torch._exact import _padding
from anybatch.torch._exact._symbols import ONE, Dim, Expr, Memo, apply, evaluate, symbol

Mode = tuple[bool, bool, torch.dtype]
"""Whether gradients are on, whether autocast is, and its type."""


class Unsupported(Exception):
    """The module being recorded does something that cannot be replayed on a batch."""


class Declined(Exception):
    """A rule does not cover these arguments."""


class Slot:
    """A variable of the program."""

    fresh = False
    """Whether it owns its memory."""
    overwrites: "Slot | None" = None


class Each:
    """As an argument of a step: a tensor with every sample's value of a formula."""

    def __init__(self, size: Expr) -> None:
        self.size = size


class Padded(Each):
    """The physical length for a formula: its largest value over the samples and the padded input."""


class Key(Each):
    """The number under which the frame gives a formula's values on the host."""


class Spare:
    """Whether no other step reads this variable's memory."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


ROWS, FRAME = Slot(), Slot()
"""As arguments: the number of samples, and the `Frame` of this run."""


@dataclass(eq=False)
class Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Slot
    mode: Mode
    host: bool
    symbols: int
    """How many symbols exist once the step has run."""


@dataclass(eq=False)
class Memory:
    """Storage that logical tensors share. It is `faithful` while their physical tensors share it too."""

    born: int
    external: bool = False
    faithful: bool = True
    constant: bool = False
    outdated: bool = False
    random: bool = False
    version: int = 0


class Value:
    """A logical tensor. One that is the same for all samples is `shared`, and is its own physical tensor."""

    shared = False
    zeroed_at = -1
    """The version of the memory at which the padding held zeros."""

    def __init__(
        self, slot: Slot, shape: tuple[Dim, ...], lead: int, memory: Memory, example: Any = None
    ) -> None:
        self.slot, self.shape, self.lead, self.memory, self.example = slot, shape, lead, memory, example

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.example.dtype
        return dtype

    def ragged(self, axes: Iterable[int] | None = None) -> tuple[int, ...]:
        among = range(self.rank) if axes is None else sorted(axes)
        return tuple(axis for axis in among if isinstance(self.shape[axis], Expr))

    def axis(self, dim: Any, extra: int = 0) -> int:
        if not isinstance(dim, int) or self.rank + extra == 0:
            raise Declined
        return dim % (self.rank + extra)


def each(size: Any) -> Any:
    return Each(size) if isinstance(size, Expr) else size


def padded(size: Dim) -> Any:
    return Padded(size) if isinstance(size, Expr) else int(size)


def form(*values: Value, axes: Iterable[int] = ()) -> int:
    """The lead for an operation that works along `axes`: 0 if it leaves a first axis of length 1 alone."""
    return int(0 in axes or any(value.shape[:1] != (1,) for value in values))


def current_mode(device: str) -> Mode:
    if not torch.amp.is_autocast_available(device):
        return torch.is_grad_enabled(), False, torch.float32
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


class Tape:
    """Steps, and the guards: what must be true of a sample's sizes for the steps to be right for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.mode = current_mode(device.type)
        self.steps: list[Step] = []
        self.guards: dict[Expr, bool] = {}
        self.notes: list[str] = []
        self.symbols = 0
        self.repeatable = True
        """Whether a sample's result must equal the example's: no randomness, no batch statistics."""
        self.pools = False
        self.failure: str | None = None
        self.overwritten: list[Memory] = []
        self._example: Memo = {}
        self._made: dict[Hashable, Slot] = {}

    def emit(self, function: Callable[..., Any], /, *args: Any, host: bool = False, **kwargs: Any) -> Slot:
        """Add a call. `host` marks one that reads sizes on the host, which a compiler must not trace."""
        step = Step(function, args, kwargs, Slot(), current_mode(self.device.type), host, self.symbols)
        self.steps.append(step)
        return step.result

    def unpack(self, slot: Slot, count: int) -> list[Slot]:
        return [self.emit(operator.getitem, slot, index) for index in range(count)]

    def fail(self, reason: str) -> NoReturn:
        """Give up on the current module, even if the model or PyTorch swallows the exception."""
        self.failure = self.failure or reason
        raise Unsupported(self.failure)

    def mark(self) -> tuple[int, int, int, int]:
        return len(self.steps), len(self.guards), len(self.notes), len(self.overwritten)

    def rewind(self, mark: tuple[int, int, int, int]) -> None:
        del self.steps[mark[0] :], self.notes[mark[2] :]
        self.guards = dict(list(self.guards.items())[: mark[1]])
        self._made.clear()

    def new_symbol(self, example: int) -> Expr:
        size = symbol(self.symbols)
        self._example[size] = example
        self.symbols += 1
        return size

    def example(self, size: Any) -> Any:
        """The value of a formula for the sample being recorded."""
        with np.errstate(divide="raise"):
            return np.asarray(evaluate(size, self._example)).item()

    def holds(self, test: Callable[..., Any], *args: Any) -> bool:
        """Test sizes on the example, and keep the program to samples for which the answer is the same."""
        condition = apply(test, *args)
        if not isinstance(condition, Expr):
            return bool(condition)
        return self.guards.setdefault(condition, bool(self.example(condition)))

    def equal(self, a: Dim, b: Dim) -> bool:
        return self.holds(np.equal, a - b, 0)

    def at_least(self, a: Dim, b: Dim) -> bool:
        return self.holds(np.greater_equal, a - b, 0)

    def require(self, condition: bool) -> None:
        if not condition:
            raise Declined

    def value(self, slot: Slot, shape: Sequence[Dim], lead: int, *, fresh: bool = False) -> Value:
        slot.fresh = fresh
        return Value(slot, tuple(shape), lead, Memory(len(self.steps)))

    def view(self, base: Value, slot: Slot, shape: Sequence[Dim], lead: int, *, faithful: bool) -> Value:
        """A result that may share memory with `base`. Faithful ones do so logically and physically."""
        base.memory.faithful &= faithful and not base.shared
        return Value(slot, tuple(shape), lead, base.memory, example=base.example)

    def tensor(self, value: Value, lead: int) -> Slot:
        """The physical tensor in the given form."""
        if value.shared:
            return self.emit(_padding.spread, value.slot, ROWS, lead)
        if value.lead == lead:
            return value.slot
        return self.emit(Tensor.unsqueeze if lead else Tensor.squeeze, value.slot, 1)

    def weight(self, value: Any) -> Any:
        """An argument that must be the same for all samples."""
        if isinstance(value, Expr) or (isinstance(value, Value) and not value.shared):
            raise Declined
        return value.slot if isinstance(value, Value) else value

    def region(self, value: Value, like: Slot, lead: int, axes: Sequence[int]) -> Slot:
        sizes: list[Any] = [value.shape[axis] for axis in axes]
        physical = tuple(axis + lead for axis in axes)
        key = (value.rank + lead, physical, *sizes, value.example.device)
        if key not in self._made:
            keys = tuple(map(Key, sizes))
            self._made[key] = self.emit(_padding.region, like, physical, [*map(Each, sizes)], FRAME, keys)
        return self._made[key]

    def filled(self, value: Value, lead: int, fill: Any, axes: Iterable[int] | None = None) -> Slot:
        """The physical tensor with `fill` in the padding of the given axes, or of all."""
        ragged = value.ragged(axes)
        if not ragged or (fill == 0 and value.zeroed_at == value.memory.version):
            return self.tensor(value, lead)
        key = (value.slot, value.memory.version, lead, fill, ragged, torch.is_grad_enabled())
        if key not in self._made:
            slot = self.tensor(value, lead)
            where = self.region(value, slot, lead, ragged)
            fill = bool(fill) if value.dtype == torch.bool else fill
            self._made[key] = self.emit(_padding.fill, slot, where, fill, Spare(slot))
        return self._made[key]

    def zeroed(self, value: Value, example: Tensor) -> Value:
        """A new result whose padding may not be finite, made safe."""
        value.example = example
        if not value.ragged():
            return value
        result = self.value(self.filled(value, value.lead, 0), value.shape, value.lead)
        result.example, result.zeroed_at = example, 0
        return result

    def enter(self, slot: Slot, shape: Sequence[Dim], example: Tensor) -> Value:
        """An input: a copy, with zeros in place of whatever its padding holds."""
        value = self.value(slot, shape, 0)
        if not all(self.at_least(shape[axis], 1) for axis in value.ragged()):
            self.fail("gets an empty sample")
        return self.zeroed(
            value if value.ragged() else self.value(self.emit(Tensor.clone, slot), shape, 0), example
        )

    def leave(self, value: Value) -> Slot:
        """An output, with zeros in its padding."""
        if value.shared:
            return self.emit(Tensor.clone, self.tensor(value, 1))
        slot = self.filled(value, value.lead, 0)
        return slot if value.lead else self.emit(Tensor.unsqueeze, slot, 1)

    def conform(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value` under other formulas for the same sizes, padded as those formulas are."""
        changed = [axis for axis in range(value.rank) if value.shape[axis] != shape[axis]]
        if not changed:
            return value
        lead = form(value, axes=changed)
        slot = self.tensor(value, lead)
        for axis in changed:
            self.require(self.equal(value.shape[axis], shape[axis]))
            slot = self.emit(_padding.fit, slot, axis + lead, padded(shape[axis]))
        return Value(slot, tuple(shape), lead, value.memory, example=value.example)

    def fixed(self, value: Value, axes: Iterable[int]) -> Value:
        """`value` with constant lengths along axes that the model's weights determine."""
        chosen = {axis % value.rank for axis in axes}
        return self.conform(value, [self.example(n) if a in chosen else n for a, n in enumerate(value.shape)])

    def common(self, dims: Sequence[Dim], *, broadcast: bool = False) -> Dim:
        """One formula for lengths that must agree."""
        if broadcast:
            stretched = any(self.example(n) != 1 for n in dims)
            dims = [n for n in dims if (self.example(n) != 1 if stretched else n != 1)] or dims
        return min(dims, key=lambda n: (n is not ONE, isinstance(n, Expr)))

    def broadcast(self, shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
        rank = max(map(len, shapes))
        columns = ([shape[a] for shape in shapes if len(shape) >= -a] for a in range(-rank, 0))
        return tuple(self.common(dims, broadcast=True) for dims in columns)

    def towards(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value`, ready to broadcast to `shape`: each axis has that formula or the constant 1."""
        pairs = zip(value.shape, shape[len(shape) - value.rank :])
        stays = [(n, m, n == 1 or self.example(n) != self.example(m)) for n, m in pairs]
        value = self.conform(value, [(n if n == 1 else 1) if single else m for n, m, single in stays])
        extra = len(shape) - value.rank
        if value.shared or not extra:
            return value
        slot = self.emit(operator.getitem, self.tensor(value, 1), (slice(None), *[None] * extra))
        return Value(slot, (1,) * extra + value.shape, 1, value.memory, example=value.example)

    def prepare_write(self, value: Value) -> None:
        """Make it safe to overwrite the physical tensor of `value`."""
        memory = value.memory
        if memory.external:
            self.fail("writes a sample's values into a tensor that outlives the call")
        if value.shared or not memory.faithful:
            # The write cannot reach the other views of this memory, so using one later is refused.
            if value.example.requires_grad and not torch.is_grad_enabled():
                self.fail("overwrites a reshaped tensor without gradients")
            memory.outdated = True
            value.lead = form(value)
            value.slot = self.emit(Tensor.clone, self.tensor(value, value.lead))
            value.memory, value.shared = Memory(len(self.steps)), False
        value.memory.version += 1
        value.zeroed_at = -1
