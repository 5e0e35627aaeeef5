"""Recording a model on one sample, and judging whether the recording may stand in for the model."""

import gc
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anybatch._paths import Path
from anybatch.torch._exact._builtins import shadowed
from anybatch.torch._exact._inputs import Inputs
from anybatch.torch._exact._nested import PLAIN, flatten, map_nested, walk
from anybatch.torch._exact._outputs import Part, Stacked, split
from anybatch.torch._exact._per_sample import Site
from anybatch.torch._exact._program import Frame, Program
from anybatch.torch._exact._recorder import Recorder
from anybatch.torch._exact._state import SavedTensors, Watch
from anybatch.torch._exact._symbols import ONE, Dim, Expr
from anybatch.torch._exact._tape import Slot, Tape, Value

Axes = list[tuple[int, int]]
"""The axes that are ragged, each as the number of an input and an axis of its samples. One symbol each."""


class Output:
    """The place of a tensor in the model's output."""

    def __init__(self, shape: tuple[Dim, ...]) -> None:
        self.shape = shape


@dataclass(eq=False)
class Recording:
    """How to run the samples that meet the guards. Without a program they run alone, and the note says why."""

    guards: dict[Expr, bool]
    notes: list[str]
    program: Program | None = None
    structure: Any = None
    reusable: bool = True
    """False if the model's Python code must run again for each batch."""
    pools: bool = False
    """Whether it takes statistics over the batch."""
    writes: bool = False
    repeatable: bool = False
    expected: list[tuple[Path, Any]] | None = None
    """What the example gives alone, until the first run has been compared with it."""

    def confirmed_by(self, part: Part, row: int) -> bool:
        if self.expected is None:
            return True
        found = list(walk(split([part])[row]))
        return len(found) == len(self.expected) and all(
            path == other and _agrees(a, b) for (path, a), (other, b) in zip(found, self.expected)
        )

    def part(self, rows: list[int], tensors: list[Tensor], frame: Frame) -> Part:
        leaves: dict[Any, Any] = {}
        supply = iter(tensors)
        for path, leaf in walk(self.structure):
            if isinstance(leaf, Output):
                axis = next((axis for axis, size in enumerate(leaf.shape) if size is ONE), None)
                leaves[path] = Stacked(next(supply), frame.shapes(leaf.shape)[:-1], axis)
            else:
                leaves[path] = (
                    frame.values(leaf)[:-1].tolist() if isinstance(leaf, Expr) else [leaf] * len(rows)
                )
        return Part(rows, self.structure, leaves)


def refusal(reason: str, guards: dict[Expr, bool] | None = None) -> Recording:
    return Recording(guards or {}, [f"the model {reason}"])


def record(
    model: nn.Module, inputs: Inputs, row: int, axes: Axes, lessons: set[Site], watch: Watch
) -> Recording:
    """Run the model on one sample. Only a cache that the model fills once is left behind."""
    first = watch
    for _ in range(2):
        draws = _python_draws(watch)
        with _undone(watch, inputs.device) as saved:
            recording, issued = _trace(model, inputs, row, axes, lessons, watch)
            wrote = saved.restore()
        if _outlive(issued) and recording.program is not None:
            recording = refusal("keeps a sample's tensor or size after the call")
        recording.writes = wrote or recording.pools
        if draws != _python_draws(watch):
            recording.reusable = recording.repeatable = False
        if recording.program is None or watch.unchanged():
            break
        watch = Watch(model, inputs.objects())
    else:
        recording = refusal("changes its own attributes on every call")
    if recording.program is None:
        watch.restore()
        first.restore()
    elif recording.repeatable:
        # Code may tell a stand-in from the real thing, so the reference is a run that was not recorded.
        with _undone(watch, inputs.device):
            args, kwargs = inputs.holding(inputs.alone(row))
            try:
                output = model(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return refusal(f"raises {type(error).__name__}: {error}", recording.guards)
            recording.expected = [
                (path, x.detach() if isinstance(x, Tensor) else x) for path, x in walk(output)
            ]
    return recording


@contextmanager
def _undone(watch: Watch, device: torch.device) -> Iterator[SavedTensors]:
    """A run that leaves no trace in the model's buffers or in PyTorch's random numbers."""
    saved, devices = SavedTensors(watch.buffers()), [] if device.type == "cpu" else [device]
    try:
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            torch.compiler.set_stance("force_eager"),
        ):
            yield saved
    finally:
        saved.restore()


def _trace(
    model: nn.Module, inputs: Inputs, row: int, axes: Axes, lessons: set[Site], watch: Watch
) -> tuple[Recording, list[Any]]:
    tape = Tape(inputs.device)
    recorder = Recorder(tape, watch.tensors, lessons)
    symbols = {axis: tape.new_symbol(int(inputs.shapes[axis[0]][row, axis[1]])) for axis in axes}
    slots = [Slot() for _ in (*inputs.tensors, *inputs.scalars)]
    try:
        with recorder.aside():
            values = []
            for index, example in enumerate(inputs.alone(row)):
                shape = [symbols.get((index, axis), n) for axis, n in enumerate(example.shape[1:])]
                values.append(tape.enter(slots[index], (ONE, *shape), example))
            scalars = [scalar.clone() for scalar in inputs.scalars]
            for slot, scalar in zip(slots[len(values) :], scalars):
                recorder.give(slot, scalar)
        args, kwargs = inputs.holding([*map(recorder.expose, values), *scalars])
        with shadowed(watch.functions):
            output = recorder.run(model, watch.modules, args, kwargs)
        with recorder.aside():
            return _finish(
                tape, recorder, map_nested(recorder.lower, output), len(axes), slots
            ), recorder.issued
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = tape.failure or f"raises {type(error).__name__} while it is recorded: {error}"
        guards = {} if recorder.stateful else {g: v for g, v in tape.guards.items() if g.newest < len(axes)}
        return refusal(reason, guards), []


def _finish(tape: Tape, recorder: Recorder, output: Any, symbols: int, inputs: list[Slot]) -> Recording:
    if tape.failure:
        tape.fail(tape.failure)
    for leaf in flatten(output):
        if not isinstance(leaf, (Value, Expr, *PLAIN)):
            tape.fail(f"returns a {type(leaf).__name__}")
    values = [leaf for leaf in flatten(output) if isinstance(leaf, Value)]
    program = Program(tape, symbols, inputs, recorder.external, [tape.leave(value) for value in values])
    return Recording(
        program.stages[0].guards,
        list(dict.fromkeys(tape.notes)),
        program,
        map_nested(
            lambda leaf: Output(leaf.shape) if isinstance(leaf, Value) else 1 if leaf is ONE else leaf, output
        ),
        reusable=recorder.reusable,
        pools=tape.pools,
        repeatable=tape.repeatable,
    )


def _outlive(issued: list[Any]) -> bool:
    if any(reference() is not None for reference in issued):
        gc.collect()
    return any(reference() is not None for reference in issued)


def _python_draws(watch: Watch) -> list[Any]:
    """The state of each random number generator that a replay would not advance."""
    legacy: Any = np.random.get_state()
    return [random.getstate(), legacy[1].tobytes(), legacy[2:], *watch.draws()]


def _agrees(found: Any, expected: Any) -> bool:
    """Whether two results differ by no more than another order of summation explains."""
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        return type(found) is type(expected) and (
            found == expected or (type(found) is float and math.isclose(found, expected))
        )
    if found.dtype != expected.dtype or found.shape != expected.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        # A near tie may fall the other way.
        return int((found != expected).sum()) <= expected.numel() // 50
    finite = expected.isfinite()
    if not finite.any():
        return True
    coarse = expected.element_size() < 4 or torch.is_autocast_enabled(expected.device.type)
    # GPUs multiply float32 with a 10-bit mantissa by default.
    tolerance = 0.1 if coarse else 1e-3 if expected.is_cpu else 2e-2
    scale = float(expected[finite].abs().max())
    return float((found.detach() - expected)[finite].abs().max()) <= tolerance * max(scale, 1e-3)
