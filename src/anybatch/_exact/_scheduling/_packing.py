"""The pass that runs stretches of a model on the real positions alone, laid end to end.

    padded:   convolve -> permute -> layer_norm -> linear -> gelu -> linear -> permute -> convolve
    packed:   convolve -> PACK -> permute -> layer_norm -> linear -> gelu -> linear -> permute -> UNPACK -> convolve

A stretch is a set of operations that treat each position alone and feed each other. Attention belongs to one too,
since it has a kernel for packed samples. Packing costs a copy at each end, so only a stretch with a matrix product
is worth it. A tensor is converted once, however many operations read it.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache

from anybatch._exact._codegen import BatchForm, Wiring, in_form
from anybatch._exact._ir import (
    Expr,
    Lowering,
    Slot,
    Spec,
    Tape,
    Value,
    lower_plainly,
    product,
    respec,
    value_of,
)

_WIDENS_MUCH = 8


def operations_to_pack(wiring: Wiring, *, everything: bool) -> set[int]:
    """The places of the operations to run packed. With `everything`, also where that does not pay."""
    makers = [place for place, (lowering, _) in enumerate(wiring) for _ in lowering.results]
    sources: dict[int, list[int]] = {}
    for place, (lowering, operands) in enumerate(wiring):
        if lowering.packable:
            taken = [number for number, is_packed in zip(operands, lowering.packable) if is_packed]
            sources[place] = [makers[number] for number in taken if number >= 0 and makers[number] in sources]
    if everything:
        return set(sources)

    neighbours: dict[int, list[int]] = {place: [] for place in sources}
    feeds_a_product: set[int] = set()
    waiting = []
    for place in reversed(sources):
        lowering = wiring[place][0]
        if lowering.products and place not in feeds_a_product and _is_too_wide_to_copy(lowering):
            del neighbours[place]
            continue
        if lowering.products:
            waiting.append(place)
        for source in sources[place]:
            neighbours[place].append(source)
            neighbours[source].append(place)
            if lowering.products or place in feeds_a_product:
                feeds_a_product.add(source)
    chosen: set[int] = set()
    while waiting:
        place = waiting.pop()
        if place in neighbours and place not in chosen:
            chosen.add(place)
            waiting += neighbours[place]
    return chosen


def _is_too_wide_to_copy(lowering: Lowering) -> bool:
    """Logits over a vocabulary are most of the memory of a forward pass, and unpacking would hold them twice."""
    if any(step.differentiated for step in lowering.steps):
        return False
    taken = [spec for spec, is_packed in zip(lowering.operand_specs, lowering.packable) if is_packed]
    return _width(lowering.specs[0]) > _WIDENS_MUCH * max(map(_width, taken))


def _width(spec: Spec) -> int:
    return math.prod(length for length in spec.shape if not isinstance(length, Expr))


def pack_operations(wiring: Wiring, outputs: Sequence[int], chosen: set[int]) -> tuple[Wiring, list[int]]:
    """The operations with the chosen ones packed, and the new numbers of the outputs, which are padded."""
    rewired = _Rewired()
    for place, (lowering, operands) in enumerate(wiring):
        if place in chosen:
            rewired.add_packed(lowering, operands)
        else:
            rewired.add_padded(lowering, operands)
    numbers = [rewired.output(number) for number in outputs]
    return tuple(rewired.wiring), numbers


class _Rewired:
    """New operations, and under which number each old result is found in either form."""

    def __init__(self) -> None:
        self.wiring: list[tuple[Lowering, tuple[int, ...]]] = []
        self._count = 0
        self._made: list[tuple[int, Spec, Hashable, bool]] = []
        """For each old result: its new number, its spec, the mode that it was made in, and whether it is packed."""
        self._converted: dict[Hashable, int] = {}

    def add_padded(self, lowering: Lowering, operands: Sequence[int]) -> None:
        self._add_old(in_form(lowering, BatchForm.PADDED), [self._padded(number) for number in operands])

    def add_packed(self, lowering: Lowering, operands: Sequence[int]) -> None:
        numbers = []
        for number, spec, is_packed in zip(operands, lowering.operand_specs, lowering.packable):
            numbers.append(self._packed(number, spec, lowering) if is_packed else self._padded(number))
        self._add_old(in_form(lowering, BatchForm.PACKED), numbers)

    def output(self, number: int) -> int:
        """Unpacking lays the positions outermost, and a caller may count on `view`."""
        _, spec, mode, _ = self._made[number]
        return self._converting(_in_order(spec, mode), self._padded(number))

    def _add_old(self, lowering: Lowering, operands: list[int]) -> None:
        first = self._add(lowering, operands)
        for number, spec in enumerate(lowering.specs, start=first):
            self._made.append((number, spec, lowering.mode, lowering.is_packed))

    def _add(self, lowering: Lowering, operands: list[int]) -> int:
        self.wiring.append((lowering, tuple(operands)))
        self._count += len(lowering.results)
        return self._count - len(lowering.results)

    def _padded(self, old: int) -> int:
        if old < 0:
            return old
        number, spec, mode, is_packed = self._made[old]
        return self._converting(_unpacking(spec, mode), number) if is_packed else number

    def _packed(self, old: int, spec: Spec, reader: Lowering) -> int:
        if old >= 0 and self._made[old][3]:
            return self._made[old][0]
        if spec.formulas:
            return self._converting(_packing(spec, reader.mode), self._padded(old))
        return self._converting(_repeating(spec, reader.specs[0], reader.mode), self._padded(old))

    def _converting(self, lowering: Lowering, number: int) -> int:
        if (lowering, number) not in self._converted:
            self._converted[lowering, number] = self._add(lowering, [number])
        return self._converted[lowering, number]


def _where(tape: Tape, spec: Spec) -> Slot:
    value = value_of(Slot(), spec)
    return tape.region(value, value.lead, value.ragged())


@lru_cache(maxsize=1024)
def _packing(spec: Spec, mode: Hashable) -> Lowering:
    def record(tape: Tape, value: Value) -> Slot:
        slot = tape.emit("pack", value.slot, _where(tape, spec))
        slot.fresh = True
        return slot

    return replace(lower_plainly(record, spec, spec, mode), is_packed=True)


@lru_cache(maxsize=1024)
def _unpacking(spec: Spec, mode: Hashable) -> Lowering:
    def record(tape: Tape, value: Value) -> Slot:
        slot = tape.emit("unpack", value.slot, _where(tape, spec))
        slot.fresh = slot.unpacked = True
        return slot

    return lower_plainly(record, spec, spec, mode)


@lru_cache(maxsize=1024)
def _repeating(spec: Spec, like: Spec, mode: Hashable) -> Lowering:
    """A tensor without ragged axes, with each sample's row once for each of its positions."""

    def record(tape: Tape, value: Value) -> Slot:
        return tape.emit("repeat_for_positions", value.slot, _where(tape, like))

    result = respec(spec, shape=(*spec.shape, product(like.formulas)))
    return replace(lower_plainly(record, spec, result, mode), is_packed=True)


@lru_cache(maxsize=1024)
def _in_order(spec: Spec, mode: Hashable) -> Lowering:
    return lower_plainly(lambda tape, value: tape.emit("contiguous", value.slot), spec, spec, mode)
