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

from anybatch._exact import Dim, Rows, batch_axis
from anybatch.torch._exact._aliases import ALIAS, alias_of
from anybatch.torch._exact._backend import traits_of
from anybatch.torch._exact._batch_axis import Axes
from anybatch.torch._exact._kept import alive, clear_frames, own_attributes
from anybatch.torch._exact._list_stand_in import SampleList
from anybatch.torch._exact._merging import Branch, merged
from anybatch.torch._exact._module_state import ModuleState, are_same, contents_of
from anybatch.torch._exact._nested import PLAIN, flatten, inside, walk
from anybatch.torch._exact._reader import Reader
from anybatch.torch._exact._samples import PerSample
from anybatch.torch._exact._scripts import Script, Unified, agree
from anybatch.torch._exact._size_stand_ins import NEEDS_NUMBER
from anybatch.torch._exact._trace import Note, Restart, Trace, Turns, Visit


class Reruns:
    """For the innermost visit, whose module has just returned for only some of its samples, or given up."""

    def __init__(self, trace: Trace, reader: Reader, arguments: Any) -> None:
        self._trace, self._reader, self._arguments = trace, reader, arguments
        self._first = first = trace.visits[-1]
        self._module = first.module
        self._reasons = list(first.reasons)
        self._escape = first.escape

    def can_follow(self, output: Any) -> bool:
        """Whether the module has left its arguments as they were, and nothing but its output."""
        trace, visit = self._trace, self._trace.visits[-1]
        trace.look_for_changed_attributes()
        args, kwargs = self._arguments
        # No hook shows the keywords before the call, so a list or dict among them may have changed unseen.
        if not are_same(list(self._first.contents), contents_of(args)) or _has_mutable(kwargs.values()):
            return False
        for leaf in flatten(self._arguments):
            is_function = isinstance(leaf, FunctionType) and not leaf.__closure__
            if not (isinstance(leaf, (Tensor, nn.Module, *PLAIN)) or is_function or type(leaf) is SampleList):
                return False
            alias = alias_of(leaf, trace) if isinstance(leaf, Tensor) else None
            if alias is not None and alias.born >= visit.born:
                return False
        leaves = flatten(output)
        if not all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in leaves):
            return False
        for leaf in leaves:
            if isinstance(leaf, Tensor) and own_attributes(leaf):
                return False
            # Reading may write a view back, or find that the output is unsure.
            if isinstance(leaf, Tensor) and alias_of(leaf, trace) and visit.escape is None:
                self._reader.shared.variable(leaf)
        if visit.oldest_write < visit.born or (visit.needs_strides and not self._has_contiguous_arguments()):
            return False
        returned = set(map(id, [*leaves, *(own for _, own in self._reader.carried.values())]))
        return all(id(item) in returned for item in alive(trace, visit.born))

    def output_for_all(self, output: Any) -> Any:
        trace, first = self._trace, self._first
        self._escape = first.escape
        self._state = self._module_state()
        axes = tracked_axes(output, trace) if trace.axes_known and first.escape else None
        branches = [] if first.escape else [Branch(output, trace, self._reader.shared)]
        first_rows = trace.rows
        # PyTorch holds on to this output, and nothing should be computed for its sake.
        for leaf in flatten(output):
            if isinstance(leaf, Tensor) and (alias := alias_of(leaf, trace)) and alias.born >= first.born:
                del leaf.__dict__[ALIAS]
        trace.pinned = True
        trace.visits.pop()

        scripts: list[Script] | None = [] if self._only_needs_numbers() else None
        others = tuple(row for row in first.rows if row not in first_rows)
        branches += self._run_all(self._module.forward, others, scripts)
        if scripts and self._only_needs_numbers() and agree(scripts):
            self._run_all(self._module.forward, first_rows, scripts)
            if self._only_needs_numbers() and agree(scripts) and (together := self._run_unified(scripts)):
                branches, self._reasons = together, []
        trace.admitted.clear()
        if self._escape is not None:
            del branches
            return self._run_plainly(self._escape, axes)
        trace.notes += [Note((*trace.modules(), self._module), reason) for reason in self._reasons]
        return merged(branches, trace, self._lengths())

    def _module_state(self) -> ModuleState:
        return ModuleState(self._module, self._trace.modules(), self._arguments)

    def _only_needs_numbers(self) -> bool:
        has_batch_norm = self._reader.sites.has_batch_norm_after(self._first.site)
        return set(self._reasons) == {NEEDS_NUMBER} and self._escape is None and not has_batch_norm

    def _run_all(self, forward: Callable[..., Any], rows: Rows, scripts: list[Script] | None) -> list[Branch]:
        """Run these samples, in as many groups as they take paths."""
        trace, turns, branches = self._trace, Turns(self._trace, rows), []
        while turns.waiting and self._escape is None:
            with trace.choosing_as_in(self._first):
                visit = trace.begin(self._module, turns.next_rows())
                visit.is_rerun = True
                trace.admitted.clear()
                if scripts is not None:
                    scripts.append(Script(trace))
                branches += self._run_once(forward, visit, None if scripts is None else scripts[-1])
            if not self._module_state().is_like(self._state):
                raise Restart
            self._reasons += visit.reasons
            self._escape = visit.escape
            turns.done(trace.rows)
            trace.visits.pop()
        return branches

    def _run_once(self, forward: Callable[..., Any], visit: Visit, script: Script | None) -> list[Branch]:
        trace, reader = self._trace, self._reader
        try:
            with reader.writing_down(script), trace.pausing(False):
                output = forward(*self._arguments[0], **self._arguments[1])
        except Exception as error:
            # A caller that catches this must do so for these samples alone.
            raise trace.stopped or Restart from error
        if trace.stopped is not None:
            raise trace.stopped
        trace.unwind(visit)
        reader.escapes.look_for_custom_functions(output)
        if script is not None:
            script.end(output)
        if not self.can_follow(output):
            raise Restart
        return [] if visit.escape else [Branch(output, trace, reader.shared)]

    def _run_unified(self, scripts: list[Script]) -> list[Branch] | None:
        """Try the scripts' calls on all samples at once. They touch nothing else, so a failure leaves no mark."""
        trace, reasons, depth = self._trace, self._reasons, len(self._trace.visits)
        self._reasons, trace.on_trial = [], True
        try:
            branches = self._run_all(Unified(scripts, trace, self._lengths()), self._first.rows, None)
            if not self._reasons and self._escape is None:
                return branches
        except Exception as error:
            clear_frames(error)
            del trace.visits[depth:]
        finally:
            trace.on_trial = False
        self._reasons, self._escape, trace.stopped, trace.given_up = reasons, None, None, False
        return None

    def _run_plainly(self, reason: str, axes: Axes | None) -> Any:
        trace, module = self._trace, self._module
        if self._reader.sites.has_batch_norm_after(self._first.site):
            trace.refuse_batch_norm(module, reason)
        trace.site, trace.given_up = self._first.site, False
        calls, states = PerSample(trace, self._reader.shared, self._arguments), []
        # A plain call may read or write any tensor of the model, and draw random numbers.
        trace.run_what_can()
        with trace.running_plainly(module, reason):
            calls.loop(module.forward, lambda: states.append(ModuleState(module, trace.modules())))
            overwrites = any(calls.variables[at] for at in calls.written)
            if overwrites or not all(state.is_like(states[0]) for state in states):
                raise Restart
            calls.keep_alike(None, integers_are_sizes=True)
            tensors = {path for path, leaf in walk(calls.outputs[0]) if isinstance(leaf, Tensor)}
            if axes is None or axes.keys() != tensors:
                axes = calls.batch_axes(module.forward, module)
        trace.axes_known = True
        trace.notes.append(Note((*trace.modules(), module), reason))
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
        entries = inside(value)
        if entries is not None and (not isinstance(value, tuple) or _has_mutable(entries.values())):
            return True
    return False


def tracked_axes(output: Any, trace: Trace) -> Axes:
    """The batch axis of each tensor, as far as the reader could follow it."""
    axes: Axes = {}
    for path, leaf in walk(output):
        if isinstance(leaf, Tensor):
            alias = alias_of(leaf, trace)
            if alias is None:
                axes[path] = 0 if leaf.shape[:1] == (1,) else None
            else:
                axes[path] = batch_axis(alias.variable.spec.shape)
    return axes
