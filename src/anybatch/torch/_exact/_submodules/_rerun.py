"""Running a submodule again for the samples that left it on another path, so that its caller goes on for all.

    def forward(self, x):
        return x.flip(-1) if x.shape[-1] % 2 else x      # lengths 4, 9 and 6

The trace narrows to samples 0 and 2 here. When the module returns, `forward` runs once more for sample 1, and
the caller gets one stand-in for all three. A module that has fallen back runs as a plain call on each sample.

That is right only if the module's one effect is its output. Otherwise the trace stays narrow, and its caller is
tried in the same way. At the top the whole model runs again, which is always right.
"""

from collections.abc import Callable, Iterable
from types import FunctionType

from torch import Tensor, nn

from anybatch._core import Tree
from anybatch._exact import Dim, Rows, Spec
from anybatch.torch._exact._batch_axis import BatchAxes, tracked_axes
from anybatch.torch._exact._nested import (
    IMMUTABLE_TYPES,
    Arguments,
    children_of,
    flatten,
    leaves_with_paths,
    tensor_leaves,
)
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
    """Completes the innermost run, whose module has returned for only some of its samples, or has fallen back."""

    def __init__(self, trace: TorchTrace, reader: TorchReader, arguments: Arguments) -> None:
        self._trace = trace
        self._reader = reader
        self._arguments = arguments
        self._first_run = trace.module_stack[-1]
        self._module = self._first_run.module
        self._reasons = list(self._first_run.reasons)
        self._fallback_reason = self._first_run.fallback_reason

    def has_no_side_effects(self, output: Tree) -> bool:
        """Whether the run that is ending has left its arguments as they were, and nothing but its output."""
        trace = self._trace
        module_run = trace.module_stack[-1]
        trace.look_for_changed_attributes()
        if not self._are_arguments_unchanged(module_run) or not self._is_output_mergeable(output, module_run):
            return False
        if module_run.oldest_write < module_run.created_at:
            return False
        if module_run.needs_strides and not self._has_contiguous_arguments():
            return False
        # Any other stand-in of this run that is still alive has been stored somewhere.
        expected = {id(leaf) for leaf in flatten(output)}
        expected.update(id(stand_in) for _, stand_in in self._reader.carried.values())
        return all(id(item) in expected for item in live_stand_ins(trace, module_run.created_at))

    def _are_arguments_unchanged(self, module_run: ModuleRun) -> bool:
        args, kwargs = self._arguments
        if not are_same(self._first_run.contents, contents_of(args)):
            return False
        # No hook shows the keywords before the call, so a list or dict among them may have changed unseen.
        if _has_mutable_container(kwargs.values()):
            return False
        for leaf in flatten(self._arguments):
            if isinstance(leaf, Tensor):
                alias = alias_of(leaf, self._trace)
                if alias is not None and alias.created_at >= module_run.created_at:
                    return False
            elif not _cannot_hide_state(leaf):
                return False
        return True

    def _is_output_mergeable(self, output: Tree, module_run: ModuleRun) -> bool:
        if not all(isinstance(leaf, (Tensor, *IMMUTABLE_TYPES)) for leaf in flatten(output)):
            return False
        for tensor in tensor_leaves(output):
            if own_attributes(tensor):
                return False
            if alias_of(tensor, self._trace) and module_run.fallback_reason is None:
                # Reading it may write a view back, or find that a write to shared memory has made it doubtful.
                self._reader.shared.variable(tensor)
        return True

    def output_for_all(self, output: Tree) -> Tree:
        """The module's output for all the samples that it was called with. `output` is that of the first run."""
        trace, first_run = self._trace, self._first_run
        self._fallback_reason = first_run.fallback_reason
        self._state = self._module_state()
        axes = None
        branches = []
        if not first_run.fallback_reason:
            branches.append(BranchOutput(output, trace, self._reader.shared))
        elif trace.axes_known:
            axes = tracked_axes(output, trace)
        first_rows = trace.rows
        self._release(output)
        trace.pinned = True
        trace.module_stack.pop()

        recordings: list[Recording] | None = [] if self._only_needs_numbers() else None
        other_rows = tuple(row for row in first_run.rows if row not in first_rows)
        branches += self._run_all(self._module.forward, other_rows, recordings)
        if recordings and self._can_merge(recordings):
            # The first run was not recorded, since nothing showed then that it would be needed.
            self._run_all(self._module.forward, first_rows, recordings)
            merged = self._run_merged(recordings) if self._can_merge(recordings) else None
            if merged:
                branches = merged
                self._reasons = []
        trace.valid_plans.clear()

        if self._fallback_reason is not None:
            # Nothing should be computed for the branches that are discarded.
            del branches
            return self._run_plainly(self._fallback_reason, axes)
        for reason in self._reasons:
            trace.notes.append(FallbackNote((*trace.modules(), self._module), reason))
        return merge_branches(branches, trace, self._candidate_formulas())

    def _release(self, output: Tree) -> None:
        """PyTorch holds on to the first run's output, and nothing should be computed for its sake."""
        for tensor in tensor_leaves(output):
            alias = alias_of(tensor, self._trace)
            if alias is not None and alias.created_at >= self._first_run.created_at:
                del tensor.__dict__[ALIAS]

    def _can_merge(self, recordings: list[Recording]) -> bool:
        return self._only_needs_numbers() and recordings_agree(recordings)

    def _module_state(self) -> ModuleState:
        return ModuleState(self._module, self._trace.modules(), self._arguments)

    def _only_needs_numbers(self) -> bool:
        has_batch_norm = self._reader.sync_points.has_batch_norm_after(self._first_run.sync_index)
        return set(self._reasons) == {NEEDS_NUMBER} and self._fallback_reason is None and not has_batch_norm

    def _run_all(
        self, forward: Callable[..., Tree], rows: Rows, recordings: list[Recording] | None
    ) -> list[BranchOutput]:
        """Run these samples, in as many groups as they take paths. Each run is added to `recordings`, if given."""
        trace = self._trace
        queue = SampleQueue(trace, rows)
        branches = []
        while queue.waiting and self._fallback_reason is None:
            with trace.repeating_random_choices(self._first_run):
                module_run = trace.begin(self._module, queue.next_rows())
                module_run.is_rerun = True
                trace.valid_plans.clear()
                recording = None
                if recordings is not None:
                    recording = Recording(trace)
                    recordings.append(recording)
                branches += self._run_once(forward, module_run, recording)
            if not self._module_state().is_same_as(self._state):
                raise RestartModel
            self._reasons += module_run.reasons
            self._fallback_reason = module_run.fallback_reason
            queue.done(trace.rows)
            trace.module_stack.pop()
        return branches

    def _run_once(
        self, forward: Callable[..., Tree], module_run: ModuleRun, recording: Recording | None
    ) -> list[BranchOutput]:
        """The output of one run, or nothing if the module falls back in it."""
        trace, reader = self._trace, self._reader
        args, kwargs = self._arguments
        try:
            with reader.recording_into(recording), trace.pausing(False):
                output = forward(*args, **kwargs)
        except Exception as error:
            # A caller that catches this error must do so for these samples alone.
            raise trace.stopped or RestartModel from error
        if trace.stopped is not None:
            raise trace.stopped
        trace.unwind(module_run)
        reader.real_tensor_fallback.look_for_custom_functions(output)
        if recording is not None:
            recording.end(output)
        if not self.has_no_side_effects(output):
            raise RestartModel
        if module_run.fallback_reason:
            return []
        return [BranchOutput(output, trace, reader.shared)]

    def _run_merged(self, recordings: list[Recording]) -> list[BranchOutput] | None:
        """Try the recorded calls on all samples at once. They touch nothing else, so a failure can be ignored."""
        trace = self._trace
        earlier_reasons = self._reasons
        depth = len(trace.module_stack)
        self._reasons = []
        trace.requires_rules = True
        try:
            replay = MergedRecording(recordings, trace, self._candidate_formulas())
            branches = self._run_all(replay, self._first_run.rows, None)
            if not self._reasons and self._fallback_reason is None:
                return branches
        except Exception as error:
            clear_frames(error)
            del trace.module_stack[depth:]
        finally:
            trace.requires_rules = False
        self._reasons = earlier_reasons
        self._fallback_reason = None
        trace.stopped = None
        trace.is_falling_back = False
        return None

    def _run_plainly(self, reason: str, axes: BatchAxes | None) -> Tree:
        """Call the module on each sample's real tensors. `axes` are the batch axes that the first run tracked."""
        trace, module = self._trace, self._module
        if self._reader.sync_points.has_batch_norm_after(self._first_run.sync_index):
            trace.refuse_batch_norm(module, reason)
        trace.sync_index = self._first_run.sync_index
        trace.is_falling_back = False
        calls = PerSampleCalls(trace, self._reader.shared, self._arguments)
        states = []
        # A plain call may read or write any tensor of the model, and draw random numbers.
        trace.evaluate_ready()
        with trace.running_plainly(module, reason):
            calls.loop(module.forward, after_each=lambda: states.append(ModuleState(module, trace.modules())))
            overwrites_argument = any(calls.variables[index] for index in calls.written)
            if overwrites_argument or not all(state.is_same_as(states[0]) for state in states):
                raise RestartModel
            calls.narrow_to_compatible(None, integers_are_sizes=True)
            leaves = leaves_with_paths(calls.outputs[0])
            tensor_paths = {path for path, leaf in leaves if isinstance(leaf, Tensor)}
            if axes is None or axes.keys() != tensor_paths:
                axes = calls.batch_axes(module.forward, module)
        trace.axes_known = True
        trace.notes.append(FallbackNote((*trace.modules(), module), reason))
        return calls.result(axes)

    def _argument_specs(self) -> list[Spec]:
        aliases = [alias_of(tensor, self._trace) for tensor in tensor_leaves(self._arguments)]
        return [alias.variable.spec for alias in aliases if alias is not None]

    def _has_contiguous_arguments(self) -> bool:
        return all(traits_of(spec).contiguous for spec in self._argument_specs())

    def _candidate_formulas(self) -> list[Dim]:
        """The formulas that the module's numbers and output are most likely to follow."""
        formulas: list[Dim] = []
        for spec in self._argument_specs():
            formulas += spec.formulas
        return formulas + self._trace.input_symbols


def _has_mutable_container(values: Iterable[Tree]) -> bool:
    for value in values:
        items = children_of(value)
        if items is None:
            continue
        if not isinstance(value, tuple) or _has_mutable_container(items.values()):
            return True
    return False


def _cannot_hide_state(argument: object) -> bool:
    """Whether a module could not leave a value in this argument without our noticing."""
    if isinstance(argument, FunctionType):
        return not argument.__closure__
    return isinstance(argument, (nn.Module, *IMMUTABLE_TYPES)) or type(argument) is SampleList
