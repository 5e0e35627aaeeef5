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
from typing import NamedTuple

from anybatch._exact._codegen import BatchForm, in_form
from anybatch._exact._ir import (
    Expr,
    Lowering,
    Slot,
    Spec,
    Tape,
    Value,
    Wiring,
    lower_unary,
    product,
    respec,
    value_of,
)

_WIDENS_MUCH = 8
"""A result with so many times the features of its operands is not worth the copy that unpacks it."""


def operations_to_pack(wiring: Wiring, *, everything: bool) -> set[int]:
    """The indices of the operations to run packed. With `everything`, also those for which it does not pay."""
    sources = _packable_sources(wiring)
    if everything:
        return set(sources)

    # Link each operation with its sources, from the last to the first, and note the matrix products.
    neighbours: dict[int, list[int]] = {index: [] for index in sources}
    feeds_a_product: set[int] = set()
    products = []
    for index in reversed(sources):
        lowering, _ = wiring[index]
        if lowering.products and index not in feeds_a_product and _is_too_wide_to_copy(lowering):
            del neighbours[index]
            continue
        if lowering.products:
            products.append(index)
        for source in sources[index]:
            neighbours[index].append(source)
            neighbours[source].append(index)
            if lowering.products or index in feeds_a_product:
                feeds_a_product.add(source)

    # A stretch is all that is connected to a product.
    chosen: set[int] = set()
    waiting = products
    while waiting:
        index = waiting.pop()
        if index in neighbours and index not in chosen:
            chosen.add(index)
            waiting += neighbours[index]
    return chosen


def _packable_sources(wiring: Wiring) -> dict[int, list[int]]:
    """For each operation that can run packed, the other such operations whose results it would take packed."""
    producers: list[int] = []
    sources: dict[int, list[int]] = {}
    for index, (lowering, operands) in enumerate(wiring):
        if lowering.packable:
            own = []
            for number, is_packed in zip(operands, lowering.packable):
                if is_packed and number >= 0 and producers[number] in sources:
                    own.append(producers[number])
            sources[index] = own
        producers += [index] * len(lowering.results)
    return sources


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
    rewriter = _Rewriter()
    for index, (lowering, operands) in enumerate(wiring):
        if index in chosen:
            rewriter.add_packed(lowering, operands)
        else:
            rewriter.add_padded(lowering, operands)
    numbers = [rewriter.output(number) for number in outputs]
    return tuple(rewriter.wiring), numbers


class _MovedResult(NamedTuple):
    """Where a result of the original operations is among the new ones."""

    number: int
    spec: Spec
    mode: Hashable
    is_packed: bool


class _Rewriter:
    """Copies operations one by one, and inserts a conversion wherever an operand is in the other form."""

    def __init__(self) -> None:
        self.wiring: list[tuple[Lowering, tuple[int, ...]]] = []
        self._count = 0
        self._results: list[_MovedResult] = []
        self._converted: dict[Hashable, int] = {}

    def add_padded(self, lowering: Lowering, operands: Sequence[int]) -> None:
        self._add_old(in_form(lowering, BatchForm.PADDED), [self._padded(number) for number in operands])

    def add_packed(self, lowering: Lowering, operands: Sequence[int]) -> None:
        numbers = []
        for number, spec, is_packed in zip(operands, lowering.operand_specs, lowering.packable):
            if is_packed:
                numbers.append(self._packed(number, spec, lowering))
            else:
                numbers.append(self._padded(number))
        self._add_old(in_form(lowering, BatchForm.PACKED), numbers)

    def output(self, number: int) -> int:
        """Unpacking lays the positions outermost, and a caller may count on `view`."""
        result = self._results[number]
        return self._convert(_contiguous(result.spec, result.mode), self._padded(number))

    def _add_old(self, lowering: Lowering, operands: list[int]) -> None:
        first = self._add(lowering, operands)
        for number, spec in enumerate(lowering.specs, start=first):
            self._results.append(_MovedResult(number, spec, lowering.mode, lowering.is_packed))

    def _add(self, lowering: Lowering, operands: list[int]) -> int:
        self.wiring.append((lowering, tuple(operands)))
        self._count += len(lowering.results)
        return self._count - len(lowering.results)

    def _padded(self, old: int) -> int:
        if old < 0:
            return old
        result = self._results[old]
        if result.is_packed:
            return self._convert(_unpacking(result.spec, result.mode), result.number)
        return result.number

    def _packed(self, old: int, spec: Spec, consumer: Lowering) -> int:
        if old >= 0 and self._results[old].is_packed:
            return self._results[old].number
        if spec.formulas:
            return self._convert(_packing(spec, consumer.mode), self._padded(old))
        return self._convert(_repeating(spec, consumer.specs[0], consumer.mode), self._padded(old))

    def _convert(self, lowering: Lowering, number: int) -> int:
        if (lowering, number) not in self._converted:
            self._converted[lowering, number] = self._add(lowering, [number])
        return self._converted[lowering, number]


def _region(tape: Tape, spec: Spec) -> Slot:
    value = value_of(Slot(), spec)
    return tape.region(value, value.axis_offset, value.ragged())


@lru_cache(maxsize=1024)
def _packing(spec: Spec, mode: Hashable) -> Lowering:
    def record(tape: Tape, value: Value) -> Slot:
        slot = tape.emit("pack", value.slot, _region(tape, spec))
        slot.fresh = True
        return slot

    return replace(lower_unary(record, spec, spec, mode), is_packed=True)


@lru_cache(maxsize=1024)
def _unpacking(spec: Spec, mode: Hashable) -> Lowering:
    def record(tape: Tape, value: Value) -> Slot:
        slot = tape.emit("unpack", value.slot, _region(tape, spec))
        slot.fresh = slot.unpacked = True
        return slot

    return lower_unary(record, spec, spec, mode)


@lru_cache(maxsize=1024)
def _repeating(spec: Spec, like: Spec, mode: Hashable) -> Lowering:
    """A tensor without ragged axes, with each sample's row once for each of its positions."""

    def record(tape: Tape, value: Value) -> Slot:
        return tape.emit("repeat_for_positions", value.slot, _region(tape, like))

    result = respec(spec, shape=(*spec.shape, product(like.formulas)))
    return replace(lower_unary(record, spec, result, mode), is_packed=True)


@lru_cache(maxsize=1024)
def _contiguous(spec: Spec, mode: Hashable) -> Lowering:
    return lower_unary(lambda tape, value: tape.emit("contiguous", value.slot), spec, spec, mode)
