"""One call of `exact`: the model's Python runs for each group of samples, and then the deferred operations run.

Usually there is one group. If samples take different paths and no submodule can reunite them, the model runs again
for those that are left. If a run cannot be used, the remaining samples go through plain calls of the model. A
fallback that begins "the model fails on a batch" is our bug: a rule or a kernel raised, and the plain calls did not.
"""

import random
from collections.abc import Generator
from contextlib import suppress

import torch
from torch import Tensor, nn

from anybatch._core import BatchError
from anybatch._exact import CostEstimate, PendingCall, RouteName, Rows, run_pending
from anybatch.torch._exact._batch_axis import BatchAxes
from anybatch.torch._exact._inputs import BatchInputs, RaggedAxes, stand_in_arguments, symbolic_shapes
from anybatch.torch._exact._internals import is_transforming
from anybatch.torch._exact._nested import tensors_in
from anybatch.torch._exact._outputs import (
    GroupOutput,
    ItemCount,
    RetainedStandIns,
    group_output_for,
    is_computed,
    opaque_type,
    plain_call_output,
    resolve_tensors,
)
from anybatch.torch._exact._plain_calls import run_alone, with_sample_named
from anybatch.torch._exact._reader import TorchReader
from anybatch.torch._exact._submodules import ModuleListener, listening
from anybatch.torch._exact._tracing import (
    FallbackNote,
    ModuleRun,
    NeedsPlainCalls,
    RestartModel,
    SampleQueue,
    TorchTrace,
    are_same,
    batch_norm_error,
    clear_frames,
    has_training_batch_norm,
)
from anybatch.torch._out_of_memory import is_out_of_memory


class BatchCall:
    """Owns the trace and the reader of one call. `run` gives the output of each group of samples."""

    def __init__(self, model: nn.Module, inputs: BatchInputs, ragged: RaggedAxes, route: RouteName) -> None:
        self._model = model
        self._inputs = inputs
        self.trace = TorchTrace(inputs.rows, inputs.device, route)
        self.count = ItemCount(inputs.rows)
        self._reader = TorchReader(self.trace)
        self._listener = ModuleListener(self.trace, self._reader)
        self._shapes = symbolic_shapes(inputs, ragged, self.trace)
        self._retained = RetainedStandIns(self.trace, model)
        self._first_run = ModuleRun(model, self.trace.table.rows, created_at=0, sync_index=0)
        self._first_run.python_random = random.getstate()
        self._objects = inputs.objects()
        self._object_tensors = tensors_in(self._objects)
        self._parts: list[GroupOutput] = []
        self._axes: BatchAxes | None = None
        """The batch axes that a discarded run tracked, which the plain calls can use."""

    def run(self, *, compiled: bool) -> Generator[PendingCall, list[Tensor], list[GroupOutput]]:
        trace = self.trace
        try:
            with listening(self._listener):
                self._run_python()
            self._reader.sync_points.no_more_runs()
            try:
                yield from trace.evaluate(compiled=compiled)
                if (trace.has_batch_norm and trace.graph.waiting) or not all(map(is_computed, self._parts)):
                    trace.fail_unfinished()
            except Exception as error:
                self._parts = [part for part in self._parts if part.plain_output]
                self._abandon(error)
                with listening(self._listener):
                    self._fall_back(error)
            self._retained.resolve_at_the_end()
            for part in self._parts:
                resolve_tensors(part, trace)
            return self._parts
        except (KeyboardInterrupt, SystemExit) as error:
            clear_frames(error)
            self._abandon(error)
            raise
        finally:
            # The trace and the reader hold each other, and the batch should not wait for the garbage collector.
            trace.close()
            self._reader.sync_points.close()
            self._reader.carried.clear()

    def _run_python(self) -> None:
        """Trace the model until every sample is in a group that has an output."""
        trace, listener = self.trace, self._listener
        queue = SampleQueue(trace, trace.table.rows)
        while queue.waiting:
            try:
                part = self._run_group(queue.next_rows())
                if len(part.rows) < len(queue.waiting) and self._retained.tensors:
                    # The next group may read what this one has left in the model.
                    trace.evaluate_ready()
                    self._retained.resolve()
            except Exception as error:
                cause = trace.stopped or error
                clear_frames(error)
                self._abandon(cause)
                can_restart = listener.reruns_modules and not trace.has_batch_norm
                if not (isinstance(cause, RestartModel) and can_restart):
                    self._fall_back(cause)
                    return
                # From now on the whole model runs for each group, which is right whatever state its modules keep.
                listener.reruns_modules = False
            else:
                self._parts.append(part)
                queue.done(part.rows)

    def _run_group(self, rows: Rows) -> GroupOutput:
        """Run the model's Python for these samples, or for as many as take the first one's path."""
        trace = self.trace
        model_run = ModuleRun(self._model, rows, created_at=len(trace.stand_ins), sync_index=0)
        trace.start(model_run)
        if is_transforming():
            raise NeedsPlainCalls("is called inside a transform of torch.func")
        self._refuse_changed_objects()

        args, kwargs = stand_in_arguments(self._inputs, self._shapes, trace)
        with (
            trace.repeating_random_choices(self._first_run),
            trace.as_model_code(),
            self.count.watching(kwargs),
        ):
            output = self._model(*args, **kwargs)
        if trace.stopped is not None:
            raise trace.stopped
        trace.unwind(model_run)
        part = group_output_for(output, trace, self._reader)

        # Once we drop our own references, a stand-in that is still alive is one that the model has stored.
        del args, kwargs, output
        self._reader.carried.clear()
        has_retained = self._retained.collect(model_run.created_at)

        if model_run.fallback_reason is not None:
            self._axes = part.axes
            raise NeedsPlainCalls(model_run.fallback_reason)
        self._check_exports()
        if has_retained and len(part.rows) > 1:
            kind = opaque_type(part)
            if kind is not None:
                raise NeedsPlainCalls(f"returns a {kind.__name__}, which may hold a sample's tensors")
        for reason in model_run.reasons:
            trace.notes.append(FallbackNote((), reason))
        return part

    def _check_exports(self) -> None:
        """NumPy got copies of the samples' tensors, so a write through it would be lost."""
        for exported, original in self.trace.exports:
            if not torch.allclose(exported, original, rtol=0, atol=0, equal_nan=True):
                raise NeedsPlainCalls("overwrites a tensor through NumPy")
        self.trace.exports.clear()

    def _refuse_changed_objects(self) -> None:
        """All runs get the same objects, so what one run puts into a cache would reach the next one's samples."""
        if self._objects and not are_same(tensors_in(self._objects), self._object_tensors):
            names = ", ".join(sorted({type(item).__name__ for item in self._objects}))
            raise BatchError(
                f"The model stores tensors in an argument ({names}), and these samples cannot run together, so "
                "each would find those of the one before.\nLeave that argument out, or call the model on one "
                "sample at a time, each with an object of its own."
            )

    def _abandon(self, cause: BaseException) -> None:
        """Leave real values in whatever an unfinished run has stored in the model."""
        trace = self.trace
        if not trace.module_stack:
            return
        failing_row = trace.failing_row
        trace.stopped = NeedsPlainCalls()
        self._reader.carried.clear()
        trace.unwind(trace.module_stack[0])
        self._retained.collect(trace.module_stack[0].created_at)
        # The run has failed already. A stored tensor that cannot be computed stays a stand-in, and raises when used.
        with suppress(Exception):
            for retained in self._retained.tensors:
                run_pending(trace.graph.run_ahead([retained.variable.cell]))
            if self._retained.tensors and not (trace.has_batch_norm or is_out_of_memory(cause)):
                run_pending(trace.evaluate())
        self._retained.resolve()
        trace.stopped = None
        trace.is_falling_back = False
        trace.failing_row = failing_row

    def _fall_back(self, cause: Exception) -> None:
        """Call the model itself on the samples that have no output yet. Its own error for one takes precedence."""
        trace = self.trace
        if is_out_of_memory(cause) or isinstance(cause, BatchError):
            raise cause
        is_expected = isinstance(cause, (NeedsPlainCalls, RestartModel))
        reason = str(cause) if is_expected else f"fails on a batch: {type(cause).__name__}: {cause}"
        if trace.has_batch_norm or has_training_batch_norm(self._model):
            if is_expected:
                raise batch_norm_error(f"runs one sample at a time, as it {reason}") from None
            if trace.failing_row is None:
                raise cause
            raise with_sample_named(cause, self._inputs, trace.failing_row)
        done: set[int] = set()
        for part in self._parts:
            done.update(part.rows)
        with trace.running_plainly(self._model, reason):
            for row in trace.table.rows:
                if row not in done:
                    self._refuse_changed_objects()
                    output = run_alone(self._model, self._inputs, row, self.count)
                    self._parts.append(plain_call_output(row, output, self._axes))
        trace.notes.append(FallbackNote((), reason))
        # The cost model's estimate was for the run that has been discarded.
        trace.graph.estimate = CostEstimate()
        # The error's frames hold the batch.
        cause.__traceback__ = None
