"""A lowering's steps in the three forms that samples can take.

    form        lengths 3 and 1, logical [1, t, C]      steps
    padded      [2, 3, C]                               as the rule wrote them
    unpadded    [1, 3, C], and then [1, 1, C]           without those that are only for the padding
    packed      [4, 1, C]                               the same, on one row for each real position

A packed tensor is a batch of samples whose ragged axes all have length 1. So steps that treat each position alone
run on it as they are, wherever its ragged axes lie.
"""

from dataclasses import replace
from enum import Enum
from typing import Any

from anybatch._exact._ir import (
    ROWS,
    Lowering,
    PaddedLength,
    Slot,
    Step,
    live_steps,
    map_arguments,
    rename_slots,
    slots_read,
)


class BatchForm(Enum):
    """The values are places among the arguments of `Tape.either`."""

    PADDED = 0
    UNPADDED = 1
    PACKED = 2


def in_form(lowering: Lowering, form: BatchForm) -> Lowering:
    found: Lowering | None = lowering.derived.get(form)
    if found is None:
        found = lowering.derived[form] = _in_form(lowering, form)
    return found


def _in_form(lowering: Lowering, form: BatchForm) -> Lowering:
    packed: set[Slot] = set()
    if form is BatchForm.PACKED:
        packed.update(slot for slot, is_packed in zip(lowering.operands, lowering.packable) if is_packed)
    names: dict[Slot, Any] = {}
    steps = []
    for original in lowering.steps:
        step = rename_slots(original, names)
        reads_packed = not packed.isdisjoint(slots_read(step))
        if step.function == "either":
            chosen = names[step.result] = step.args[form.value]
            chosen.fresh |= step.result.fresh
            chosen.refillable |= step.result.refillable
        elif step.for_padding and (form is BatchForm.UNPADDED or reads_packed):
            names[step.result] = step.args[0]
        elif step.function == "region" and form is BatchForm.UNPADDED:
            names[step.result] = None
        elif reads_packed:
            packed.add(step.result)
            steps.append(_on_positions(step))
        else:
            steps.append(step)
    results = [names.get(slot, slot) for slot in lowering.results]
    return replace(
        lowering, steps=live_steps(results, steps), results=results, is_packed=form is BatchForm.PACKED
    )


def _on_positions(step: Step) -> Step:
    def for_one_position(argument: Any) -> Any:
        if isinstance(argument, PaddedLength):
            return 1
        # Of these steps only a reshape names its rows.
        return -1 if argument is ROWS else argument

    args, kwargs = map_arguments(for_one_position, (step.args, step.kwargs))
    return replace(step, args=args, kwargs=kwargs)
