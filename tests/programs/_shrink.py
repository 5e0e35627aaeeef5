"""Make a failing program as small as it can be while it fails in the same way."""

import re
from dataclasses import replace


def shrink(framework, program, result):
    """The smallest program found, and its result."""
    while True:
        for candidate in _simpler(program):
            outcome = framework.check(candidate)
            if (outcome.verdict, outcome.symptom) == (result.verdict, result.symptom):
                program, result = candidate, outcome
                break
        else:
            return program, result


def _simpler(program):
    for batches in _one_fewer(program.batches):
        yield replace(program, batches=batches)
    for position in reversed(range(len(program.steps))):
        yield from _without_step(program, position)
    for outputs in _one_fewer(program.outputs):
        yield replace(program, outputs=outputs)
    for position, step in enumerate(program.steps):
        if step.scope:
            yield replace(program, steps=_with(program.steps, position, replace(step, scope=step.scope[:-1])))
    if program.evaluation:
        yield replace(program, evaluation=False)
    for position, batch in enumerate(program.batches):
        for simpler in _simpler_batches(batch):
            yield replace(program, batches=_with(program.batches, position, simpler))


def _without_step(program, position):
    """Remove a step with all that depends on it, or let one of its operands stand in for its result."""
    step = program.steps[position]
    gone = {step.defines}
    kept = list(program.steps[:position])
    for later in program.steps[position + 1 :]:
        if gone.intersection(later.reads):
            gone.add(later.defines)
        else:
            kept.append(later)
    outputs = tuple(name for name in program.outputs if name not in gone)
    if outputs:
        yield replace(program, steps=tuple(kept), outputs=outputs)
    if not step.defines:
        return
    for operand in step.reads:
        if step.defines in program.outputs and _is_number(program, operand):
            continue
        steps = list(program.steps[:position])
        for later in program.steps[position + 1 :]:
            steps.append(replace(later, code=re.sub(rf"\b{step.defines}\b", operand, later.code)))
        outputs = dict.fromkeys(operand if name == step.defines else name for name in program.outputs)
        yield replace(program, steps=tuple(steps), outputs=tuple(outputs))


def _is_number(program, name):
    return any(step.defines == name and step.number for step in program.steps)


def _simpler_batches(batch):
    if batch.fillers:
        yield replace(batch, fillers=())
    for samples in _one_fewer(batch.samples):
        if all(row < len(samples) + len(batch.fillers) for row in batch.fillers):
            yield replace(batch, samples=samples)
    if batch.extra:
        yield replace(batch, extra=0)
    if batch.grad:
        yield replace(batch, grad=False)
    if batch.only_weights:
        yield replace(batch, only_weights=False)
    if batch.joined:
        yield replace(batch, joined=False)
    for position, sample in enumerate(batch.samples):
        for name, length in sample.lengths.items():
            # Lengths of 0 and 1 have faults of their own, so shrinking leaves them rather than seeks them.
            for other in range(2, length if length > 1 else 4):
                smaller = replace(sample, lengths={**sample.lengths, name: other})
                yield replace(batch, samples=_with(batch.samples, position, smaller))


def _one_fewer(items):
    if len(items) > 1:
        for position in range(len(items)):
            yield items[:position] + items[position + 1 :]


def _with(items, position, item):
    return (*items[:position], item, *items[position + 1 :])
