"""Running a submodule again for the samples that left it on another path, so that its caller goes on for all.

    def forward(self, x):
        return x.flip(-1) if x.shape[-1] % 2 else x      # lengths 4, 9 and 6

The trace narrows to samples 0 and 2 here. When the module returns, `forward` runs once more for sample 1, and
the caller gets one stand-in for all three. A module that has given up runs as a plain call on each sample.

That is right only if the module's one effect is its output. Otherwise the trace stays narrow, and its caller is
tried in the same way. At the top the whole model runs again, which is always right.
"""

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from anybatch._exact import Dim, Rows
from anybatch.torch._exact._batch_axis import BatchAxes, tracked_axes
from anybatch.torch._exact._nested import IMMUTABLE_TYPES, children_of, flatten, leaves_with_paths
from anybatch.torch._exact._reader import (
    MergedRecording,
    PerSampleCalls,
    Recording,
    TorchReader,
    recordings_agree,
)
from anybatch.torch._exact._stand_ins import ALIAS, NEEDS_NUMBER, SampleList, alias_of, own_attributes
from anybatch.torch._exact._submodules._merging import BranchOutput, merge_branches
from anybatch.torch._exact._tensor_traits import traits_of
from anybatch.torch._exact._tracing import (
    FallbackNote,
    ModuleRun,
    ModuleState,
    RestartModel,
    SampleQueue,
    TorchTrace,
    are_same,
    clear_frames,
    contents_of,
    live_stand_ins,
)


class SubmoduleRerun:
    """For the innermost visit, whose module has just returned for only some of its samples, or given up."""

    def __init__(self, trace: TorchTrace, reader: TorchReader, arguments: Any) -> None:
        self._trace, self._reader, self._arguments = trace, reader, arguments
        self._first = first = trace.module_stack[-1]
        self._module = first.module
        self._reasons = list(first.reasons)
        self._fallback_reason = first.fallback_reason

    def has_no_side_effects(self, output: Any) -> bool:
        """Whether the module has left its arguments as they were, and nothing but its output."""
        trace, module_run = self._trace, self._trace.module_stack[-1]
        trace.look_for_changed_attributes()
        args, kwargs = self._arguments
        # No hook shows the keywords before the call, so a list or dict among them may have changed unseen.
        if not are_same(list(self._first.contents), contents_of(args)) or _has_mutable(kwargs.values()):
            return False
        for leaf in flatten(self._arguments):
            is_function = isinstance(leaf, FunctionType) and not leaf.__closure__
            if not (
                isinstance(leaf, (Tensor, nn.Module, *IMMUTABLE_TYPES))
                or is_function
                or type(leaf) is SampleList
            ):
                return False
            alias = alias_of(leaf, trace) if isinstance(leaf, Tensor) else None
            if alias is not None and alias.created_at >= module_run.created_at:
                return False
        leaves = flatten(output)
        if not all(isinstance(leaf, (Tensor, *IMMUTABLE_TYPES)) for leaf in leaves):
            return False
        for leaf in leaves:
            if isinstance(leaf, Tensor) and own_attributes(leaf):
                return False
            # Reading may write a view back, or find that the output is unsure.
            if isinstance(leaf, Tensor) and alias_of(leaf, trace) and module_run.fallback_reason is None:
                self._reader.shared.variable(leaf)
        if module_run.oldest_write < module_run.created_at or (
            module_run.needs_strides and not self._has_contiguous_arguments()
        ):
            return False
        returned = set(map(id, [*leaves, *(own for _, own in self._reader.carried.values())]))
        return all(id(item) in returned for item in live_stand_ins(trace, module_run.created_at))

    def output_for_all(self, output: Any) -> Any:
        trace, first = self._trace, self._first
        self._fallback_reason = first.fallback_reason
        self._state = self._module_state()
        axes = tracked_axes(output, trace) if trace.axes_known and first.fallback_reason else None
        branches = [] if first.fallback_reason else [BranchOutput(output, trace, self._reader.shared)]
        first_rows = trace.rows
        # PyTorch holds on to this output, and nothing should be computed for its sake.
        for leaf in flatten(output):
            if (
                isinstance(leaf, Tensor)
                and (alias := alias_of(leaf, trace))
                and alias.created_at >= first.created_at
            ):
                del leaf.__dict__[ALIAS]
        trace.pinned = True
        trace.module_stack.pop()

        recordings: list[Recording] | None = [] if self._only_needs_numbers() else None
        others = tuple(row for row in first.rows if row not in first_rows)
        branches += self._run_all(self._module.forward, others, recordings)
        if recordings and self._only_needs_numbers() and recordings_agree(recordings):
            self._run_all(self._module.forward, first_rows, recordings)
            if (
                self._only_needs_numbers()
                and recordings_agree(recordings)
                and (together := self._run_merged(recordings))
            ):
                branches, self._reasons = together, []
        trace.valid_plans.clear()
        if self._fallback_reason is not None:
            del branches
            return self._run_plainly(self._fallback_reason, axes)
        trace.notes += [FallbackNote((*trace.modules(), self._module), reason) for reason in self._reasons]
        return merge_branches(branches, trace, self._lengths())

    def _module_state(self) -> ModuleState:
        return ModuleState(self._module, self._trace.modules(), self._arguments)

    def _only_needs_numbers(self) -> bool:
        has_batch_norm = self._reader.sync_points.has_batch_norm_after(self._first.sync_index)
        return set(self._reasons) == {NEEDS_NUMBER} and self._fallback_reason is None and not has_batch_norm

    def _run_all(
        self, forward: Callable[..., Any], rows: Rows, recordings: list[Recording] | None
    ) -> list[BranchOutput]:
        """Run these samples, in as many groups as they take paths."""
        trace, queue, branches = self._trace, SampleQueue(self._trace, rows), []
        while queue.waiting and self._fallback_reason is None:
            with trace.repeating_random_choices(self._first):
                module_run = trace.begin(self._module, queue.next_rows())
                module_run.is_rerun = True
                trace.valid_plans.clear()
                if recordings is not None:
                    recordings.append(Recording(trace))
                branches += self._run_once(
                    forward, module_run, None if recordings is None else recordings[-1]
                )
            if not self._module_state().is_like(self._state):
                raise RestartModel
            self._reasons += module_run.reasons
            self._fallback_reason = module_run.fallback_reason
            queue.done(trace.rows)
            trace.module_stack.pop()
        return branches

    def _run_once(
        self, forward: Callable[..., Any], module_run: ModuleRun, recording: Recording | None
    ) -> list[BranchOutput]:
        trace, reader = self._trace, self._reader
        try:
            with reader.recording_into(recording), trace.pausing(False):
                output = forward(*self._arguments[0], **self._arguments[1])
        except Exception as error:
            # A caller that catches this must do so for these samples alone.
            raise trace.stopped or RestartModel from error
        if trace.stopped is not None:
            raise trace.stopped
        trace.unwind(module_run)
        reader.real_tensor_fallback.look_for_custom_functions(output)
        if recording is not None:
            recording.end(output)
        if not self.has_no_side_effects(output):
            raise RestartModel
        return [] if module_run.fallback_reason else [BranchOutput(output, trace, reader.shared)]

    def _run_merged(self, recordings: list[Recording]) -> list[BranchOutput] | None:
        """Try the scripts' calls on all samples at once. They touch nothing else, so a failure leaves no mark."""
        trace, reasons, depth = self._trace, self._reasons, len(self._trace.module_stack)
        self._reasons, trace.requires_rules = [], True
        try:
            branches = self._run_all(
                MergedRecording(recordings, trace, self._lengths()), self._first.rows, None
            )
            if not self._reasons and self._fallback_reason is None:
                return branches
        except Exception as error:
            clear_frames(error)
            del trace.module_stack[depth:]
        finally:
            trace.requires_rules = False
        self._reasons, self._fallback_reason, trace.stopped, trace.is_falling_back = (
            reasons,
            None,
            None,
            False,
        )
        return None

    def _run_plainly(self, reason: str, axes: BatchAxes | None) -> Any:
        trace, module = self._trace, self._module
        if self._reader.sync_points.has_batch_norm_after(self._first.sync_index):
            trace.refuse_batch_norm(module, reason)
        trace.sync_index, trace.is_falling_back = self._first.sync_index, False
        calls, states = PerSampleCalls(trace, self._reader.shared, self._arguments), []
        # A plain call may read or write any tensor of the model, and draw random numbers.
        trace.evaluate_ready()
        with trace.running_plainly(module, reason):
            calls.loop(module.forward, lambda: states.append(ModuleState(module, trace.modules())))
            overwrites = any(calls.variables[at] for at in calls.written)
            if overwrites or not all(state.is_like(states[0]) for state in states):
                raise RestartModel
            calls.narrow_to_compatible(None, integers_are_sizes=True)
            tensors = {path for path, leaf in leaves_with_paths(calls.outputs[0]) if isinstance(leaf, Tensor)}
            if axes is None or axes.keys() != tensors:
                axes = calls.batch_axes(module.forward, module)
        trace.axes_known = True
        trace.notes.append(FallbackNote((*trace.modules(), module), reason))
        return calls.result(axes)

    def _specs(self) -> list[Any]:
        tensors = [leaf for leaf in flatten(self._arguments) if isinstance(leaf, Tensor)]
        return [alias.variable.spec for tensor in tensors if (alias := alias_of(tensor, self._trace))]

    def _has_contiguous_arguments(self) -> bool:
        return all(traits_of(spec).contiguous for spec in self._specs())

    def _lengths(self) -> list[Dim]:
        """The formulas that the module's numbers and output are most likely to follow."""
        return [*(formula for spec in self._specs() for formula in spec.formulas), *self._trace.input_symbols]


def _has_mutable(values: Iterable[Any]) -> bool:
    for value in values:
        entries = children_of(value)
        if entries is not None and (not isinstance(value, tuple) or _has_mutable(entries.values())):
            return True
    return False
