"""From a run of lowered operations to the steps of one program. A pass takes steps and gives steps.

No pass changes a result, and none runs the model's Python.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anybatch._exact._lowering import Lowering
from anybatch._exact._steps import Slot, Spare, Step, map_arguments, slots_read

Wiring = tuple[tuple[Lowering, tuple[int, ...]], ...]
"""Operations with their operands. Results are numbered from 0 as they come, and inputs from -1 downward."""


@dataclass(frozen=True)
class Steps:
    steps: list[Step]
    inputs: list[Slot]
    outputs: list[Slot]


def prepare(wiring: Wiring, inputs: int, outputs: Sequence[int]) -> Steps:
    steps = link(wiring, inputs, outputs)
    for improve in (reuse_equal_steps, drop_unread_steps, find_spare_memory):
        steps = improve(steps)
    return steps


def link(wiring: Wiring, count: int, outputs: Sequence[int]) -> Steps:
    """Lay the operations' steps end to end, each with variables of its own."""
    slots = {-1 - index: Slot() for index in range(count)}
    inputs, steps = list(slots.values()), []
    for lowering, operands in wiring:
        names = {slot: slots[number] for slot, number in zip(lowering.operands, operands)}
        for step in lowering.steps:
            names[step.result] = Slot()
            names[step.result].fresh = step.result.fresh
            steps.append(_renamed(step, names))
        for result in lowering.results:
            slots[len(slots) - count] = names[result]
    return Steps(steps, inputs, [slots[number] for number in outputs])


def reuse_equal_steps(program: Steps) -> Steps:
    """Make each mask once, and fill the padding of a tensor once for all its readers."""
    names: dict[Slot, Slot] = {}
    made: dict[Hashable, Slot] = {}
    steps = []
    for original in program.steps:
        step = _renamed(original, names)
        if step.reusable:
            first = made.setdefault(
                (step.function, step.mode, _frozen((step.args, step.kwargs))), step.result
            )
            if first is not step.result:
                names[step.result] = first
                continue
        steps.append(step)
    return Steps(steps, program.inputs, [names.get(slot, slot) for slot in program.outputs])


def drop_unread_steps(program: Steps) -> Steps:
    needed, kept = set(program.outputs), []
    for step in reversed(program.steps):
        if step.effect or step.result in needed:
            needed.update(slots_read(step))
            kept.append(step)
    return replace(program, steps=kept[::-1])


def find_spare_memory(program: Steps) -> Steps:
    """Answer each `Spare`, so that fills and operations in place copy only what something else reads."""
    readers = Counter(program.outputs)
    for step in program.steps:
        readers.update(slots_read(step))

    steps, may_be_kept = [], False
    for step in program.steps:
        # No other reader minds zeros in the padding, so long as no later step takes the result for its own memory.
        only_zeroes = step.function == "fill" and step.args[2] == 0 and not step.result.fresh
        # But a backward pass rejects any write to what an earlier step has kept, which may be a view.
        only_zeroes &= not may_be_kept
        may_be_kept |= step.differentiated

        def answer(argument: Any, only_zeroes: bool = only_zeroes) -> Any:
            if isinstance(argument, Spare):
                return argument.slot.fresh and (only_zeroes or readers[argument.slot] == 1)
            return argument

        args, kwargs = map_arguments(answer, (step.args, step.kwargs))
        steps.append(replace(step, args=args, kwargs=kwargs))
    return replace(program, steps=steps)


def _renamed(step: Step, names: dict[Slot, Slot]) -> Step:
    def rename(argument: Any) -> Any:
        if isinstance(argument, Spare):
            return Spare(names.get(argument.slot, argument.slot))
        return names.get(argument, argument) if isinstance(argument, Slot) else argument

    args, kwargs = map_arguments(rename, (step.args, step.kwargs))
    return replace(step, args=args, kwargs=kwargs, result=names.get(step.result, step.result))


def _frozen(argument: Any) -> tuple[Any, ...]:
    if isinstance(argument, dict):
        argument = list(argument.items())
    if isinstance(argument, slice):
        argument = [slice, argument.start, argument.stop, argument.step]
    if isinstance(argument, (list, tuple)):
        return tuple(map(_frozen, argument))
    # 1, 1.0 and True are equal, but fill a tensor differently.
    return type(argument), argument
