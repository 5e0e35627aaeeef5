"""Linking lowered operations into one list of steps, and the passes that improve that list.

Each operation is lowered alone, so each builds its own mask and fills its own copy of an operand. When two
convolutions read the same tensor, the passes leave one mask and one fill, which works in place if that is safe:

    m1 = region(h, w)                   m1 = region(h, w)
    a = fill(x, m1, 0)                  a = zero_in_place(x, m1)
    y = convolve(a, ...)        ->      y = convolve(a, ...)
    m2 = region(h, w)                   z = convolve(a, ...)
    b = fill(x, m2, 0)
    z = convolve(b, ...)
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain

from anybatch._exact._ir import KernelStep, MayOverwrite, Slot, Wiring, live_steps, rename_slots, slots_read


@dataclass(frozen=True)
class StepList:
    steps: list[KernelStep]
    inputs: list[Slot]
    outputs: list[Slot]


def link_and_optimise(wiring: Wiring, input_count: int, outputs: Sequence[int]) -> StepList:
    steps = _link(wiring, input_count, outputs)
    steps = _reuse_equal_steps(steps)
    steps = replace(steps, steps=live_steps(steps.outputs, steps.steps))
    return _overwrite_in_place(steps)


def _link(wiring: Wiring, input_count: int, outputs: Sequence[int]) -> StepList:
    """Lay the operations' steps end to end. One lowering may occur many times, so each gets new variables."""
    inputs = [Slot() for _ in range(input_count)]
    slots = {-1 - index: slot for index, slot in enumerate(inputs)}
    steps = []
    for lowering, operands in wiring:
        names = {slot: slots[number] for slot, number in zip(lowering.operands, operands)}
        for step in lowering.steps:
            names[step.result] = copy(step.result)
            steps.append(rename_slots(step, names))
        for result in lowering.results:
            slots[len(slots) - input_count] = names[result]
    return StepList(steps, inputs, [slots[number] for number in outputs])


def _reuse_equal_steps(program: StepList) -> StepList:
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
            key = (step.function, step.mode, _hashable((step.args, step.kwargs)))
            first = made.setdefault(key, step.result)
            if first is not step.result:
                names[step.result] = first
                continue
        steps.append(step)
    return StepList(steps, program.inputs, [names.get(slot, slot) for slot in program.outputs])


def _overwrite_in_place(program: StepList) -> StepList:
    """Decide each `MayOverwrite`, so that fills and operations in place copy only what something else reads."""
    reads = [list(slots_read(step)) for step in program.steps]
    readers = Counter(chain(program.outputs, *reads))
    read_so_far: set[Slot] = set()
    is_saved_for_backward = False
    steps = []
    for step, slots in zip(program.steps, reads):
        overwritable = {slot for slot in slots if slot.fresh and readers[slot] == 1}
        if _writes_zeros(step) and step.args[0].fresh:
            source = step.args[0]
            # No other reader minds zeros in the padding, unless a later step takes the result for its own memory.
            is_harmless = source in overwritable or not step.result.fresh
            if is_harmless and source.refillable and source not in read_so_far:
                step = replace(step, function="zero_in_place", args=step.args[:2])
            elif is_harmless and not is_saved_for_backward:
                # A backward pass rejects any other write to what an earlier step has saved, which may be a view.
                overwritable.add(source)
        is_saved_for_backward |= step.differentiated
        read_so_far.update(slots)
        steps.append(_with_decisions(step, overwritable))
    return replace(program, steps=steps)


def _writes_zeros(step: KernelStep) -> bool:
    return step.function == "fill" and step.args[2] == 0


def _with_decisions(step: KernelStep, overwritable: set[Slot]) -> KernelStep:
    """The step with True or False in place of each `MayOverwrite`."""
    if not any(isinstance(argument, MayOverwrite) for argument in step.args):
        return step
    args = list(step.args)
    for index, argument in enumerate(args):
        if isinstance(argument, MayOverwrite):
            args[index] = argument.slot in overwritable
    return replace(step, args=tuple(args))


def _hashable(argument: object) -> Hashable:
    if isinstance(argument, dict):
        argument = list(argument.items())
    if isinstance(argument, slice):
        argument = [slice, argument.start, argument.stop, argument.step]
    if isinstance(argument, (list, tuple)):
        return tuple(map(_hashable, argument))
    # 1, 1.0 and True are equal, but fill a tensor differently.
    return type(argument), argument
