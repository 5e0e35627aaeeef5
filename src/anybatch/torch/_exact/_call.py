"""One call of `exact`: the model's Python for each group of samples, and then the operations that wait."""

import random
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from anybatch._core import BatchError
from anybatch._exact import Estimate, Job, RouteName, Rows, finish
from anybatch.torch._exact._batch_axis import Axes
from anybatch.torch._exact._entering import RaggedAxes, arguments_for, symbolic_shapes
from anybatch.torch._exact._hooks import listening
from anybatch.torch._exact._inputs import Inputs
from anybatch.torch._exact._internals import is_transforming
from anybatch.torch._exact._kept import Kept, clear_frames
from anybatch.torch._exact._leaving import fill, is_computed, opaque_type, part_for
from anybatch.torch._exact._module_state import are_same
from anybatch.torch._exact._nested import tensors_in
from anybatch.torch._exact._outputs import Part, single
from anybatch.torch._exact._plain_calls import rejection, run_alone
from anybatch.torch._exact._reader import Reader
from anybatch.torch._exact._trace import (
    Note,
    Restart,
    Trace,
    Turns,
    Unsupported,
    Visit,
    apart,
    has_training_batch_norm,
)
from anybatch.torch._exact._transformers import ItemCount
from anybatch.torch._exact._visits import Listener
from anybatch.torch._out_of_memory import is_out_of_memory


class ModelCall:
    def __init__(self, model: nn.Module, inputs: Inputs, ragged: RaggedAxes, route: RouteName) -> None:
        self._model, self._inputs = model, inputs
        self.trace = Trace(inputs.rows, inputs.device, route)
        self.count = ItemCount(inputs.rows)
        self._reader = Reader(self.trace)
        self._listener = Listener(self.trace, self._reader)
        self._shapes = symbolic_shapes(inputs, ragged, self.trace)
        self._kept = Kept(self.trace, model)
        self._start = Visit(model, self.trace.table.rows, born=0, site=0)
        self._start.python_random = random.getstate()
        self._objects = inputs.objects()
        self._held = tensors_in(self._objects)
        self._parts: list[Part] = []
        self._axes: Axes | None = None
        """The batch axes from a run whose values do not count."""

    def run(self, *, compiled: bool) -> Generator[Job, Any, list[Part]]:
        trace = self.trace
        try:
            with listening(self._listener):
                self._run_python()
            self._reader.sites.no_more_runs()
            try:
                yield from trace.run(compiled=compiled)
                if (trace.has_batch_norm and trace.graph.waiting) or not all(map(is_computed, self._parts)):
                    trace.stuck()
            except Exception as error:
                self._parts = [part for part in self._parts if part.untouched]
                self._abandon(error)
                with listening(self._listener):
                    self._fall_back(error)
            self._kept.settle_at_the_end()
            for part in self._parts:
                fill(part, trace)
            return self._parts
        except (KeyboardInterrupt, SystemExit) as error:
            clear_frames(error)
            self._abandon(error)
            raise
        finally:
            # The trace and the reader hold each other, and the batch should not wait for the garbage collector.
            trace.close()
            self._reader.sites.close()
            self._reader.carried.clear()

    def _run_python(self) -> None:
        trace, listener = self.trace, self._listener
        turns = Turns(trace, trace.table.rows)
        while turns.waiting:
            try:
                part = self._run_group(turns.next_rows())
                if len(part.rows) < len(turns.waiting) and self._kept.tensors:
                    # The next group may read what this one has left in the model.
                    trace.run_what_can()
                    self._kept.settle()
            except Exception as error:
                cause = trace.stopped or error
                clear_frames(error)
                self._abandon(cause)
                if not (isinstance(cause, Restart) and listener.reruns_modules and not trace.has_batch_norm):
                    self._fall_back(cause)
                    return
                listener.reruns_modules = False
            else:
                self._parts.append(part)
                turns.done(part.rows)

    def _run_group(self, rows: Rows) -> Part:
        """Run the model's Python for these samples, or for as many as take the first one's path."""
        trace = self.trace
        visit = Visit(self._model, rows, len(trace.issued), site=0)
        trace.start(visit)
        if is_transforming():
            raise Unsupported("is called inside a transform of torch.func")
        self._refuse_changed_objects()
        args, kwargs = arguments_for(self._inputs, self._shapes, trace)
        with trace.choosing_as_in(self._start), trace.as_model_code(), self.count.watching(kwargs):
            output = self._model(*args, **kwargs)
        if trace.stopped is not None:
            raise trace.stopped
        trace.unwind(visit)
        part = part_for(output, trace, self._reader)
        del args, kwargs, output
        self._reader.carried.clear()
        has_kept = self._kept.collect(visit.born)
        if visit.escape is not None:
            self._axes = part.axes
            raise Unsupported(visit.escape)
        if not all(torch.allclose(array, copy, 0, 0, equal_nan=True) for array, copy in trace.exports):
            raise Unsupported("overwrites a tensor through NumPy")
        trace.exports.clear()
        if has_kept and len(part.rows) > 1 and (kind := opaque_type(part)):
            raise Unsupported(f"returns a {kind.__name__}, which may hold a sample's tensors")
        trace.notes += [Note((), reason) for reason in visit.reasons]
        return part

    def _refuse_changed_objects(self) -> None:
        """All runs get the same objects, so what one run puts into a cache would reach the next one's samples."""
        if self._objects and not are_same(tensors_in(self._objects), self._held):
            names = ", ".join(sorted({type(item).__name__ for item in self._objects}))
            raise BatchError(
                f"The model stores tensors in an argument ({names}), and these samples cannot run together, so "
                "each would find those of the one before.\nLeave that argument out, or call the model on one "
                "sample at a time, each with an object of its own."
            )

    def _abandon(self, cause: BaseException) -> None:
        """Leave real values in whatever an unfinished run has stored."""
        trace = self.trace
        if not trace.visits:
            return
        at_fault = trace.at_fault
        trace.stopped = Unsupported()
        self._reader.carried.clear()
        trace.unwind(trace.visits[0])
        self._kept.collect(trace.visits[0].born)
        with suppress(Exception):
            for kept in self._kept.tensors:
                finish(trace.graph.run_ahead([kept.variable.cell]))
            if self._kept.tensors and not (trace.has_batch_norm or is_out_of_memory(cause)):
                finish(trace.run())
        self._kept.settle()
        trace.stopped, trace.given_up, trace.at_fault = None, False, at_fault

    def _fall_back(self, cause: Exception) -> None:
        """Run the model itself on the samples that have no output. If it rejects one, that matters most."""
        trace = self.trace
        if is_out_of_memory(cause) or isinstance(cause, BatchError):
            raise cause
        is_expected = isinstance(cause, (Unsupported, Restart))
        reason = str(cause) if is_expected else f"fails on a batch: {type(cause).__name__}: {cause}"
        if trace.has_batch_norm or has_training_batch_norm(self._model):
            if is_expected:
                raise apart(f"runs one sample at a time, as it {reason}") from None
            raise cause if trace.at_fault is None else rejection(cause, self._inputs, trace.at_fault)
        done = {row for part in self._parts for row in part.rows}
        with trace.running_plainly(self._model, reason):
            for row in trace.table.rows:
                if row not in done:
                    self._refuse_changed_objects()
                    output = run_alone(self._model, self._inputs, row, self.count)
                    self._parts.append(single(row, output, self._axes))
        trace.notes.append(Note((), reason))
        # Nothing that ran before has saved any time.
        trace.graph.estimate = Estimate()
        # Its frames hold the batch.
        cause.__traceback__ = None
