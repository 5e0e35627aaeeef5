"""A lowering's steps in the three forms that a batch can take.

A rule writes its steps once, for a padded batch. The same steps serve the other two forms once those that deal with
padding are taken out. For two samples of logical shape `[1, t, C]`, with `t` 3 and 1:

    form        physical shapes                 steps
    padded      [2, 3, C]                       as the rule wrote them
    unpadded    [1, 3, C], and then [1, 1, C]   without the fills, and the framework's own function where a rule has it
    packed      [4, 1, C]                       the unpadded ones, on one row for each real position

A packed tensor is a batch of samples whose ragged axes all have length 1. So steps that treat each position alone
run on it as they are, wherever its ragged axes lie.
"""

from dataclasses import replace
from enum import Enum
from typing import Any

from anybatch._exact._ir import (
    ROWS,
    KernelStep,
    Lowering,
    PaddedLength,
    Slot,
    live_steps,
    map_arguments,
    rename_slots,
    slots_read,
)


class BatchForm(Enum):
    """Each value is the position of that form's result among the arguments of `Tape.either`."""

    PADDED = 0
    UNPADDED = 1
    PACKED = 2


def in_form(lowering: Lowering, form: BatchForm) -> Lowering:
    """The lowering with only the steps of one form."""
    if form not in lowering.forms:
        lowering.forms[form] = _in_form(lowering, form)
    return lowering.forms[form]


def _in_form(lowering: Lowering, form: BatchForm) -> Lowering:
    packed: set[Slot] = set()
    if form is BatchForm.PACKED:
        packed.update(slot for slot, is_packed in zip(lowering.operands, lowering.packable) if is_packed)
    # What stands in for the result of each step that is taken out. For a region, that is None.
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


def _on_positions(step: KernelStep) -> KernelStep:
    """The step for packed tensors, whose ragged axes have length 1."""

    def for_one_position(argument: object) -> object:
        if isinstance(argument, PaddedLength):
            return 1
        # Among steps that can run packed, only a reshape takes the number of rows.
        if argument is ROWS:
            return -1
        return argument

    args, kwargs = map_arguments(for_one_position, (step.args, step.kwargs))
    return replace(step, args=args, kwargs=kwargs)
