"""Deciding which recording runs each sample of a batch, and keeping the recordings for the next batch."""

import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Generator, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anybatch._dtypes import Array
from anybatch._errors import BatchError, BatchWarning
from anybatch.torch._exact._inputs import Inputs
from anybatch.torch._exact._outputs import Part, single
from anybatch.torch._exact._per_sample import Misjudged, Site
from anybatch.torch._exact._program import Diverged, Frame, admitted, memo_of
from anybatch.torch._exact._recording import Axes, Recording, record, refusal
from anybatch.torch._exact._rules import RULES
from anybatch.torch._exact._state import SavedTensors, Watch
from anybatch.torch._exact._tape import current_mode

Job = tuple[Callable[..., Any], tuple[Any, ...]]
Run = Generator[Job, Any, list[Part]]
"""Yields each replay for the caller to make, so that a compiler which wraps the caller sees only those."""

_STATES = 4
_MOST_RECORDINGS = 64
_RECORDING = threading.RLock()
"""Held to record a model or to look at its state, which a recording in another thread would disturb."""


class RejectedSample(BatchError, RuntimeError):
    """The model raises for one sample. PyTorch's own errors about sizes are of the second class."""


class Shelf:
    """The recordings for one state of the model and one kind of call."""

    def __init__(self, kind: Hashable, watch: Watch, shapes: list[Array]) -> None:
        self.kind, self.watch = kind, watch
        self.recordings: list[Recording] = []
        self.lessons: set[Site] = set()
        self.axes: Axes = []
        self.ranks = [table.shape[1] for table in shapes]
        self._seen = shapes

    def admit(self, inputs: Inputs) -> Array:
        """The value of each symbol for each sample and the padded input. An axis that ever varies is ragged."""
        tables = [np.vstack([shapes, [x.shape[1:]]]) for shapes, x in zip(inputs.shapes, inputs.tensors)]
        varying = [(table != seen[0]).any(axis=0) for table, seen in zip(tables, self._seen)]
        axes = [
            (index, axis) for index, flags in enumerate(varying) for axis in np.flatnonzero(flags).tolist()
        ]
        if not set(axes) <= set(self.axes):
            self.axes = sorted({*self.axes, *axes})
            self.recordings.clear()
            self.lessons.clear()
        return np.array([tables[index][:, axis] for index, axis in self.axes], np.int64).reshape(
            -1, inputs.rows + 1
        )


class Runner:
    def __init__(self, model: nn.Module, strict: bool) -> None:
        self.model, self.strict = model, strict
        self.fallbacks: tuple[str, ...] = ()
        self._shelves: list[Shelf] = []
        self._reported: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.model, self.strict)

    def recordings(self) -> dict[int, Recording]:
        """All that are on the shelves, by identity."""
        return {id(recording): recording for shelf in self._shelves for recording in shelf.recordings}

    def run(self, inputs: Inputs, compiled: bool) -> Run:
        with _RECORDING:
            shelf = self._shelf(inputs)
        self.fallbacks, parts = (), []
        # The smallest sample is the cheapest to record, and with the most padding the best to check on.
        waiting = np.argsort(sum(shapes.prod(axis=1) for shapes in inputs.shapes), kind="stable")
        while len(waiting):
            example = int(waiting[0])
            with _RECORDING:
                symbols = shelf.admit(inputs)
                recording, admits = self._choose(shelf, inputs, symbols, example)
            rows = sorted(waiting[admits[waiting]].tolist())
            if recording.pools and len(rows) < inputs.rows:
                self._report(["the model treats these sizes differently, so BatchNorm sees each group apart"])
            try:
                if recording.program is None:
                    parts += self._alone(shelf, recording, inputs, rows)
                else:
                    parts += yield from self._replay(
                        shelf, recording, inputs, symbols, rows, example, compiled
                    )
            except Misjudged as error:
                shelf.lessons.update(error.args)
            else:
                waiting = waiting[~admits[waiting]]
        return parts

    def _shelf(self, inputs: Inputs) -> Shelf:
        modes = current_mode(inputs.device.type), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        kind = (inputs.kind(), modes, RULES.version)
        shelf = next((s for s in self._shelves if s.kind == kind and s.watch.unchanged()), None)
        if shelf is None:
            shelf = Shelf(kind, Watch(self.model, inputs.objects()), inputs.shapes)
            shelf.axes = next((other.axes for other in self._shelves if other.ranks == shelf.ranks), [])
        self._shelves = [shelf, *(other for other in self._shelves if other is not shelf)][:_STATES]
        return shelf

    def _choose(self, shelf: Shelf, inputs: Inputs, symbols: Array, example: int) -> tuple[Recording, Array]:
        """The recording for one sample, and all the samples that it serves. It is off the shelf while in use."""
        memo = memo_of(symbols)
        for recording in shelf.recordings:
            if (admits := admitted(recording.guards, memo, inputs.rows))[example]:
                shelf.recordings.remove(recording)
                return recording, admits
        if reason := shelf.watch.obstacle():
            recording = refusal(reason)
        elif len(shelf.recordings) >= _MOST_RECORDINGS:
            recording = refusal("takes another path for almost every size")
        else:
            recording = record(self.model, inputs, example, shelf.axes, shelf.lessons, shelf.watch)
            if not shelf.watch.unchanged():
                shelf.recordings.clear()
                shelf.watch = Watch(self.model, inputs.objects())
        admits = admitted(recording.guards, memo, inputs.rows)
        assert admits[example]
        return recording, admits

    def _replay(
        self,
        shelf: Shelf,
        recording: Recording,
        inputs: Inputs,
        symbols: Array,
        rows: list[int],
        example: int,
        compiled: bool,
    ) -> Run:
        program = recording.program
        assert program is not None
        self._report(recording.notes if self.strict else [])
        tensors = inputs.tensors if len(rows) == inputs.rows else [x[rows] for x in inputs.tensors]
        frame = Frame(program, memo_of(symbols[:, [*rows, -1]]), len(rows))
        saved = (
            SavedTensors(shelf.watch.buffers())
            if recording.writes and (program.speculates or recording.expected)
            else None
        )
        try:
            results = yield program.function(compiled), program.arguments([*tensors, *inputs.scalars], frame)
        except torch.OutOfMemoryError:
            shelf.recordings += [recording] * (recording.reusable and not recording.expected)
            raise
        except Exception as error:
            if saved is not None:
                saved.restore()
            if isinstance(error, Misjudged) and not shelf.lessons.issuperset(error.args):
                raise
            chance = isinstance(error, (Diverged, Misjudged))
            reason = "branches on sizes that depend on the data" if chance else f"fails on a batch: {error}"
            return self._alone(shelf, refusal(reason, recording.guards), inputs, rows)
        part = recording.part(rows, results, frame)
        if not recording.confirmed_by(part, example):
            if saved is not None:
                saved.restore()
            reason = "gives a sample another result in the batch than alone"
            return self._alone(shelf, refusal(reason, recording.guards), inputs, rows)
        recording.expected = None
        shelf.recordings += [recording] * recording.reusable
        self._report(recording.notes)
        return [part]

    def _alone(self, shelf: Shelf, recording: Recording, inputs: Inputs, rows: list[int]) -> list[Part]:
        """Run the model itself on each sample. If it rejects one, that matters more than why it runs so."""
        parts = []
        for row in rows:
            args, kwargs = inputs.holding(inputs.alone(row))
            try:
                parts.append(single(row, self.model(*args, **kwargs)))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                message = f"{inputs.describe(row)}, fails in the model, as it would alone:\n  {error}"
                if type(error) in (RuntimeError, ValueError):
                    raise RejectedSample(message) from error
                error.args = (message, *error.args[1:])
                raise
        with _RECORDING:
            if not shelf.watch.unchanged():
                # What the model does to itself is no reason to record it again.
                shelf.recordings[:] = [other for other in shelf.recordings if other.program is None]
                shelf.watch = Watch(self.model, inputs.objects())
        shelf.recordings.append(recording)
        self._report(recording.notes)
        return parts

    def _report(self, notes: list[str]) -> None:
        self.fallbacks = tuple(dict.fromkeys([*self.fallbacks, *notes]))
        fresh = [note for note in notes if self.strict or note not in self._reported]
        if not fresh:
            return
        lines = "".join(f"\n  {note}" for note in fresh[:5])
        lines += f"\n  and {len(fresh) - 5} more" * (len(fresh) > 5)
        if self.strict:
            raise BatchError(
                f"This cannot run on the whole batch:{lines}\n"
                "Add a rule with register_rule, or let it run one sample at a time:\n  exact(model, strict=False)"
            )
        self._reported.update(fresh)
        warnings.warn(
            f"This does not run on the whole batch, which is slower:{lines}", BatchWarning, _caller()
        )


def _caller() -> int:
    """The stack level of the first frame outside this library and PyTorch."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(
        (level for level, name in enumerate(names, 1) if not name.startswith(("anybatch.", "torch."))), 1
    )


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def drive(start: Callable[[], Generator[Job, Any, Any]], wrap: Callable[[Any], Any] | None) -> Any:
    """Make the replays that a run asks for. Under `torch.compile`, they are all that gets compiled."""
    run = _quietly(start)
    done, value = _quietly(_advance, run.send, None)
    while not done:
        try:
            reply, result = run.send, (value[0] if wrap is None else wrap(value[0]))(*value[1])
        except Exception as error:
            reply, result = run.throw, error
        done, value = _quietly(_advance, reply, result)
    return value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _advance(reply: Callable[[Any], Job], result: list[Tensor] | Exception | None) -> tuple[bool, Any]:
    try:
        return False, reply(result)
    except StopIteration as stop:
        return True, stop.value
