"""From a run of lowered operations to the steps of one program. A pass takes steps and gives steps.

No pass changes a result, and none runs the model's Python.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from anybatch._exact._ir import Lowering, MayOverwrite, Slot, Step, live_steps, rename_slots, slots_read

Wiring = tuple[tuple[Lowering, tuple[int, ...]], ...]
"""Operations with their operands. Results are numbered from 0 as they come, and inputs from -1 downward."""


@dataclass(frozen=True)
class StepList:
    steps: list[Step]
    inputs: list[Slot]
    outputs: list[Slot]


def link_and_optimise(wiring: Wiring, inputs: int, outputs: Sequence[int]) -> StepList:
    steps = link(wiring, inputs, outputs)
    for improve in (reuse_equal_steps, drop_unread_steps, find_spare_memory):
        steps = improve(steps)
    return steps


def link(wiring: Wiring, count: int, outputs: Sequence[int]) -> StepList:
    """Lay the operations' steps end to end, each with variables of its own."""
    slots = {-1 - index: Slot() for index in range(count)}
    inputs, steps = list(slots.values()), []
    for lowering, operands in wiring:
        names = {slot: slots[number] for slot, number in zip(lowering.operands, operands)}
        for step in lowering.steps:
            names[step.result] = copy(step.result)
            steps.append(rename_slots(step, names))
        for result in lowering.results:
            slots[len(slots) - count] = names[result]
    return StepList(steps, inputs, [slots[number] for number in outputs])


def reuse_equal_steps(program: StepList) -> StepList:
    """Make each mask once, and fill the padding of a tensor once for all its readers."""
    names: dict[Slot, Slot] = {}
    made: dict[Hashable, Slot] = {}
    steps = []
    for original in program.steps:
        step = rename_slots(original, names)
        if _writes_zeros(step) and step.args[0].unpacked:
            names[step.result] = step.args[0]
            continue
        if step.reusable:
            first = made.setdefault(
                (step.function, step.mode, _frozen((step.args, step.kwargs))), step.result
            )
            if first is not step.result:
                names[step.result] = first
                continue
        steps.append(step)
    return StepList(steps, program.inputs, [names.get(slot, slot) for slot in program.outputs])


def drop_unread_steps(program: StepList) -> StepList:
    return replace(program, steps=live_steps(program.outputs, program.steps))


def find_spare_memory(program: StepList) -> StepList:
    """Answer each `MayOverwrite`, so that fills and operations in place copy only what something else reads."""
    reads = [list(slots_read(step)) for step in program.steps]
    readers = Counter(chain(program.outputs, *reads))
    read_so_far: set[Slot] = set()
    steps, may_be_kept = [], False
    for step, slots in zip(program.steps, reads):
        spare = {slot for slot in slots if slot.fresh and readers[slot] == 1}
        if _writes_zeros(step) and (source := step.args[0]).fresh:
            # No other reader minds zeros in the padding, unless a later step takes the result for its own memory.
            is_harmless = source in spare or not step.result.fresh
            if is_harmless and source.refillable and source not in read_so_far:
                step = replace(step, function="zero_in_place", args=step.args[:2])
            elif is_harmless and not may_be_kept:
                # A backward pass rejects any other write to what an earlier step has kept, which may be a view.
                spare.add(source)
        may_be_kept |= step.differentiated
        read_so_far.update(slots)
        steps.append(_answered(step, spare))
    return replace(program, steps=steps)


def _writes_zeros(step: Step) -> bool:
    return step.function == "fill" and step.args[2] == 0


def _answered(step: Step, spare: set[Slot]) -> Step:
    if not any(isinstance(argument, MayOverwrite) for argument in step.args):
        return step
    args = [
        argument.slot in spare if isinstance(argument, MayOverwrite) else argument for argument in step.args
    ]
    return replace(step, args=tuple(args))


def _frozen(argument: Any) -> tuple[Any, ...]:
    if isinstance(argument, dict):
        argument = list(argument.items())
    if isinstance(argument, slice):
        argument = [slice, argument.start, argument.stop, argument.step]
    if isinstance(argument, (list, tuple)):
        return tuple(map(_frozen, argument))
    # 1, 1.0 and True are equal, but fill a tensor differently.
    return type(argument), argument
