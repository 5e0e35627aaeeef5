"""The state of one call: which samples the model's Python is running for, and what it has issued so far.

The Python runs for all samples at once until it asks about something in which they differ. It then goes on for the
first sample and those that give the same answer. We say that the trace *narrows*:

    >>> trace = TorchTrace(3, torch.device("cpu"), "fastest")
    >>> trace.start(ModuleRun(nn.Identity(), trace.table.rows, created_at=0, sync_index=0))
    >>> length = trace.table.add([4, 9, 6], trace.rows)
    >>> trace.guard(lambda n: n % 2 == 0, length)  # the model asks `if x.shape[-1] % 2 == 0`
    True
    >>> trace.rows
    (0, 2)
    >>> trace.close()

The other samples run later, from the start of a submodule (`_submodules`) or of the model (`_batch_call`).

Time is counted in stand-ins: `created_at` is the number of stand-ins that had been made before something. A module
has written to its caller's data if it has overwritten a tensor that is older than its own run.

There are three ways to give up batching. `fall_back_module` lets the innermost module finish and then calls it on
each sample. `fall_back_model` leaves the model at once, and calls all of it on each sample. `stop` ends the run with
any error, which is raised again at each later use of a stand-in in case the model swallows it.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anybatch._core import Tree
from anybatch._exact import (
    Expr,
    Graph,
    PendingCalls,
    RouteName,
    Rows,
    Scope,
    SizeTable,
    Variable,
    run_pending,
    symbolic,
)
from anybatch.torch._edits import version_of
from anybatch.torch._exact._backend import backend_for
from anybatch.torch._exact._checkpoints import kernel_choices
from anybatch.torch._exact._internals import may_be_in_a_pre_hook, outside_checkpoints, saved_tensors_hook
from anybatch.torch._exact._tracing._errors import (
    FallbackNote,
    NeedsPlainCalls,
    RestartModel,
    batch_norm_error,
    has_training_batch_norm,
)
from anybatch.torch._exact._tracing._module_state import are_same, attributes_of, is_builtin_layer
from anybatch.torch._exact._tracing._randomness import RandomStates, is_at_its_seed

_FIRST_ROW = -1
BEFORE_THE_CALL = -1
"""The `created_at` of a tensor that is older than the call."""


class _Temporary:
    pass


DEAD_REFERENCE: ref[object] = ref(_Temporary())
"""Takes a place in `TorchTrace.stand_ins` without holding anything."""


class ModuleRun:
    """One run of a module's `forward`, with the facts that decide whether it can run again for other samples.

    One is made for every call of a submodule, so rarely set attributes have defaults on the class.
    """

    oldest_write: float = float("inf")
    """The `created_at` of the oldest tensor that the run has overwritten."""
    fallback_reason: str | None = None
    """If set, the run's results are discarded, and the module is called on each sample's real tensors."""
    needs_strides = False
    """Whether those plain calls depend on how their arguments lie in memory."""
    is_rerun = False
    attributes: list[object] | None = None
    """The module's attributes when the run began. None for PyTorch's own layers, which do not change them."""
    draw_index = 0
    """The trace's `draw_index` when the run began."""
    python_random: Any = None
    """The state of the `random` module when the run began."""
    contents: Sequence[object] = ()
    """What the lists and dicts among the positional arguments held when the run began."""
    reasons: tuple[str, ...] = ()
    """Why the trace narrowed during the run. A branch on sizes is no fallback, and adds no reason."""

    def __init__(self, module: nn.Module, rows: Rows, created_at: int, sync_index: int) -> None:
        self.module = module
        self.rows = rows
        """The samples that the run began with. `scope.rows` are those that are still in it."""
        self.created_at = created_at
        self.sync_index = sync_index
        self.scope = Scope(rows)


class TorchTrace:
    """The state of one call of `exact`, over all the runs of the model's Python that it takes."""

    reader: TorchFunctionMode
    """Intercepts the model's calls. The reader sets this and `on_dispatch` when it is made."""

    on_dispatch: Callable[..., Tree]
    """Handles a stand-in that reaches PyTorch's C++ without passing the reader."""

    def __init__(self, count: int, device: torch.device, route: RouteName) -> None:
        self.backend = backend_for(device)
        self.table = SizeTable(count)
        self.graph = Graph(self.table, self.backend, route)
        self.module_stack: list[ModuleRun] = []
        self.stand_ins: list[ref[object]] = []
        """Every stand-in, in order of creation. The length of this list is the trace's clock."""
        self.input_symbols: list[Expr] = []
        self.valid_plans: set[object] = set()
        """The operation plans whose guards the current samples are known to meet."""
        self.paused = True
        """Whether the PyTorch calls that run now are our own, which the reader passes through."""
        self.pinned = False
        """Whether deferred operations keep all their samples when the trace narrows, as something needs them all."""
        self.axes_known = True
        """False once a result may have been made in a way that loses track of the batch axis."""
        self.evaluations = 0
        """How often deferred operations have been computed."""
        self.full_evaluations = 0
        """How often all deferred operations that were ready have been computed."""
        self.lowerings = 0

        # Fallbacks and errors.
        self.notes: list[FallbackNote] = []
        self.stopped: Exception | None = None
        self.is_falling_back = False
        """Whether some running module has a `fallback_reason`."""
        self.plain_module: tuple[nn.Module, str] | None = None
        """The module that is being called on each sample now, and why."""
        self.requires_rules = False
        """Whether an operation without a rule should fail, rather than run for each sample."""
        self.has_isolated = False
        """Whether `isolate` has made samples run one after another."""
        self._failing_row: int | None = _FIRST_ROW

        # What must be the same in every run of the Python: BatchNorm's statistics and random choices.
        self.randomness = RandomStates()
        self.has_batch_norm = False
        """Whether this call has met a BatchNorm in training."""
        self.sync_index = 0
        """How many sync points this run has passed. See `_reader/_batch_norm`."""
        self.scalar_draws: list[tuple[Hashable, Any]] = []
        """The key and the `RandomDraw` of each single random number, in order. See `_reader/_scalar_draws`."""
        self.draw_index = 0
        """How many of those draws this run has passed."""

        # Real tensors and settings that deferred operations depend on.
        self.shared_reads: dict[int, tuple[Tensor, int]] = {}
        """By address, the shared tensors that deferred operations read, each with its version."""
        self.shared_writes: set[int] = set()
        """The addresses of the running statistics that deferred operations will update."""
        self.exports: list[tuple[Tensor, Tensor]] = []
        """Tensors whose memory NumPy holds, each with a copy of its original values."""
        self.has_custom_backward = False
        """Whether code of the model's own will run in the backward pass of a shared tensor."""
        self.size_caches: set[Any] = set()
        """`lru_cache`s that hold stand-ins under keys which will never be asked for again."""
        self.kernel_choices = kernel_choices()
        self._saved_tensors_hook = saved_tensors_hook()

    @property
    def rows(self) -> Rows:
        """The samples that the model's Python is running for now."""
        return self.module_stack[-1].scope.rows

    @property
    def scope(self) -> Scope:
        return self.module_stack[-1].scope

    def start(self, model_run: ModuleRun) -> None:
        """Begin a run of the whole model."""
        self.module_stack[:] = [model_run]
        self.pinned = self.has_batch_norm
        self.axes_known = True
        self._failing_row = _FIRST_ROW
        for device in {torch.device("cpu"), self.backend.device}:
            self.randomness.watch(device)
        self.valid_plans.clear()

    def close(self) -> None:
        """Drop the references that would keep the batch alive."""
        self.randomness.release()
        self.graph.waiting.clear()
        self.module_stack.clear()
        self.shared_reads.clear()
        self.exports.clear()
        self.scalar_draws.clear()
        self.stopped = None

    @property
    def failing_row(self) -> int | None:
        """The sample that an error raised now is about, or None while operations run on several."""
        return self.rows[0] if self._failing_row == _FIRST_ROW else self._failing_row

    @failing_row.setter
    def failing_row(self, row: int | None) -> None:
        self._failing_row = row

    @contextmanager
    def working_on(self, row: int | None) -> Iterator[None]:
        """If this block raises, the error is about this sample. None stands for several."""
        before = self._failing_row
        self._failing_row = row
        yield
        self._failing_row = before

    def begin(self, module: nn.Module, rows: Rows) -> ModuleRun:
        """Begin a run of a submodule."""
        # The clock moves on, so that all tensors made so far are older than this run.
        self.stand_ins.append(DEAD_REFERENCE)
        module_run = ModuleRun(module, rows, len(self.stand_ins), self.sync_index)
        module_run.draw_index = self.draw_index
        kind: type = type(module)
        if not is_builtin_layer(kind):
            module_run.attributes = attributes_of(module)
            if module.training:
                module_run.python_random = random.getstate()
        self.module_stack.append(module_run)
        return module_run

    @contextmanager
    def repeating_random_choices(self, first: ModuleRun) -> Iterator[None]:
        """Make code that runs again take the random choices in Python that its first run took."""
        self.sync_index = first.sync_index
        self.draw_index = first.draw_index
        current_state = random.getstate()
        has_drawn = first.python_random not in (None, current_state)
        if has_drawn:
            random.setstate(first.python_random)
        try:
            yield
        finally:
            if has_drawn:
                random.setstate(current_state)

    def end(self) -> None:
        """End the innermost run. Its caller inherits its samples, its writes and its fallback."""
        self.look_for_changed_attributes()
        module_run = self.module_stack.pop()
        caller = self.module_stack[-1]
        if module_run.scope.rows is not caller.scope.rows and module_run.scope.rows != caller.scope.rows:
            self._restrict(caller, module_run.scope.rows)
        module_run.scope.into = caller.scope
        if module_run.reasons:
            caller.reasons += module_run.reasons
        if module_run.oldest_write < caller.oldest_write:
            caller.oldest_write = module_run.oldest_write
        if module_run.fallback_reason is not None:
            caller.fallback_reason = caller.fallback_reason or module_run.fallback_reason
            caller.needs_strides |= module_run.needs_strides

    def look_for_changed_attributes(self) -> None:
        """A module that has changed its attributes cannot run again, and neither can its callers."""
        module_run = self.module_stack[-1]
        if module_run.attributes is not None and not are_same(
            module_run.attributes, attributes_of(module_run.module)
        ):
            module_run.oldest_write = BEFORE_THE_CALL

    def unwind(self, module_run: ModuleRun) -> None:
        """End the runs inside this one, which errors have left open."""
        while self.module_stack[-1] is not module_run:
            self.end()

    def modules(self) -> tuple[nn.Module, ...]:
        return tuple(module_run.module for module_run in self.module_stack)

    def example(self, size: Expr | float) -> Any:
        """The value of a formula for the first of the current samples: an int, a float or a bool."""
        if not isinstance(size, Expr):
            return size
        return self.table.of(self.rows).values(size)[0].item()

    def guard(self, test: Callable[..., object], *args: Expr | float) -> bool:
        """Test sizes, and go on with the samples for which the answer is the first sample's."""
        return bool(self.specialize(symbolic(test, *args), None))

    def specialize(self, size: Expr | float, reason: str | None) -> Any:
        """The value of a formula as a plain number. Samples with another value run later."""
        if not isinstance(size, Expr):
            return size
        values = self.table.of(self.rows).of_each(size)
        if values.count(values[0]) < len(values):
            self.narrow([value == values[0] for value in values], reason)
        return values[0]

    def narrow(self, keep: Iterable[bool], reason: str | None) -> None:
        """Go on with the first of the current samples, and with the others for which `keep` is true.

        `reason` is reported as a fallback. It is None for a branch on sizes, which is not one.
        """
        current = self.rows
        others = itertools.compress(current[1:], list(keep)[1:])
        rows = (current[0], *others)
        if len(rows) < len(current):
            module_run = self.module_stack[-1]
            self._restrict(module_run, rows)
            if reason is not None:
                module_run.reasons += (reason,)

    def narrow_to_first(self, reason: str) -> None:
        """Go on with the first of the current samples alone."""
        self.narrow([], reason)

    def _restrict(self, module_run: ModuleRun, rows: Rows) -> None:
        if may_be_in_a_pre_hook(module_run.module):
            # Running `forward` again would leave the hook out for the other samples.
            module_run.oldest_write = min(module_run.oldest_write, module_run.created_at - 1)
        if self.pinned:
            module_run.scope = Scope(rows)
        else:
            module_run.scope.rows = rows

    def isolate(self, created_at: int, reason: str) -> None:
        """Go on with one sample, which is about to change a real tensor that was created at this time."""
        if self.is_falling_back:
            self.fall_back_model(self.module_stack[-1].fallback_reason or reason)
        self.record_write(created_at)
        self.has_isolated = True
        if any(
            module_run.is_rerun and module_run.created_at > created_at for module_run in self.module_stack
        ):
            self.stop(RestartModel())
        self.narrow_to_first(reason)
        for module_run in self.module_stack[:-1]:
            if module_run.created_at > created_at:
                self._restrict(module_run, self.rows)

    def record_write(self, created_at: int) -> None:
        """Note that the current module has overwritten a tensor that was created at this time."""
        module_run = self.module_stack[-1]
        module_run.oldest_write = min(module_run.oldest_write, created_at)

    def report_per_sample(self, operation: str, reason: str) -> None:
        """Note that one operation ran for each sample."""
        if len(self.table.rows) > 1 and not self.is_falling_back:
            self.notes.append(FallbackNote(self.modules(), reason, operation))

    def fall_back_module(self, reason: str, *, since: int | None = None, needs_strides: bool = False) -> None:
        """Let the innermost module finish, and then call it on each sample.

        With `since`, the module that falls back is the innermost one that was already running at that time.
        """
        module_run = self.module_stack[-1]
        module_run.fallback_reason = module_run.fallback_reason or reason
        module_run.needs_strides |= needs_strides
        self.is_falling_back = True
        if since is not None:
            self.record_write(since)

    def fall_back_model(self, reason: str) -> NoReturn:
        """Leave the model now, and call the whole of it on each sample."""
        self.stop(NeedsPlainCalls(reason))

    def stop(self, error: Exception) -> NoReturn:
        """Raise an error that counts even if the model, or PyTorch, swallows it."""
        self.stopped = self.stopped or error
        raise error

    @contextmanager
    def running_plainly(self, module: nn.Module, reason: str) -> Iterator[None]:
        """For plain calls of a module on one sample after another, in which no BatchNorm may train."""
        if has_training_batch_norm(module):
            self.refuse_batch_norm(module, reason)
        self.plain_module = module, reason
        self.randomness.release()
        try:
            yield
        finally:
            self.plain_module = None
            self.randomness.watch(self.backend.device)

    def refuse_batch_norm(self, module: nn.Module, reason: str) -> NoReturn:
        """Refuse plain calls even for a batch of one, since the discarded run has updated the statistics."""
        if module is self.module_stack[0].module:
            place = "the model"
        else:
            place = f"its {type(module).__name__}"
        self.stop(batch_norm_error(f"runs one sample at a time, as it {reason}", place))

    def force(self, variables: Iterable[Variable], *, counts: bool = True) -> None:
        """Compute these variables now. Drawing noise uses no earlier draw, so it does not count as an evaluation."""
        cells = [variable.cell for variable in variables if variable.cell.tensor is None]
        if not cells:
            return
        self.evaluations += counts
        self._check_shared_reads()
        with self.without_model_hooks(), self.working_on(None):
            run_pending(self.graph.run_ahead(cells))
        if any(cell.tensor is None for cell in cells):
            self.evaluate_ready()
        if any(cell.tensor is None for cell in cells):
            self.fail_unfinished()

    def flush(self) -> None:
        """Compute all deferred operations, before a tensor that they read or write is touched."""
        self.evaluate_ready()
        if self.graph.waiting:
            self.fail_unfinished()

    def evaluate_ready(self) -> None:
        """Compute the deferred operations, except those that wait for samples which have not run yet."""
        with self.without_model_hooks():
            run_pending(self.evaluate())

    def evaluate(self, *, compiled: bool = False) -> PendingCalls:
        """Like `evaluate_ready`, but yield each program for the caller to call."""
        self.evaluations += 1
        self.full_evaluations += 1
        self._check_shared_reads()
        with self.randomness.as_issued(), self.working_on(None):
            yield from self.graph.run(compiled=compiled)
        for address in self.shared_writes:
            self.shared_reads.pop(address, None)
        if not self.graph.waiting:
            self.shared_reads.clear()
            self.shared_writes.clear()

    def will_draw(self, device: torch.device) -> None:
        """Note that an operation which draws random numbers is about to be deferred."""
        self._before_drawing(device, None)
        self.randomness.will_draw(device)

    def drawing(
        self, device: torch.device | None = None, generator: torch.Generator | None = None
    ) -> AbstractContextManager[None]:
        """For drawing random numbers at once. With a device, they are each sample's own."""
        self._before_drawing(device, generator)
        return self.randomness.drawing_now()

    def _before_drawing(self, device: torch.device | None, generator: torch.Generator | None) -> None:
        if device is not None and len(self.table.rows) > 1:
            if generator is None:
                is_seeded = self.randomness.was_set(device)
            else:
                is_seeded = is_at_its_seed(generator)
            if is_seeded:
                self.fall_back_model("sets a seed, which gives every sample the same random numbers")
        if not self.randomness.is_undisturbed():
            self.evaluate_ready()

    def fail_unfinished(self) -> NoReturn:
        """Stop, because a value is needed that the deferred operations cannot give."""
        if self.is_falling_back:
            reasons = [run.fallback_reason for run in self.module_stack if run.fallback_reason]
            self.fall_back_model(reasons[0])
        if not self.has_batch_norm:
            self.fall_back_model("uses a result of a submodule that had to run again")
        reason = (
            "takes different paths for different samples, and then needs a result before all have passed it"
        )
        self.stop(batch_norm_error(reason))

    def without_model_hooks(self) -> AbstractContextManager[object]:
        """Hide our own operations from the saved-tensor hooks that the model has set."""
        return outside_checkpoints(self._saved_tensors_hook)

    @contextmanager
    def pausing(self, paused: bool = True) -> Iterator[None]:
        before = self.paused
        self.paused = paused
        try:
            yield
        finally:
            self.paused = before

    @contextmanager
    def as_model_code(self) -> Iterator[None]:
        """Make the reader intercept the PyTorch calls in this block."""
        with self.pausing(False), self.reader:
            yield

    def _check_shared_reads(self) -> None:
        for tensor, version in self.shared_reads.values():
            # A negative version means that this PyTorch keeps none.
            if version >= 0 and version_of(tensor) > version:
                self.shared_reads.clear()
                self.fall_back_model("changes a tensor out of sight, in an extension or another thread")


def live_stand_ins(trace: TorchTrace, since: int) -> list[object]:
    """The stand-ins that were made from this time on, and that something still refers to."""
    while trace.size_caches:
        trace.size_caches.pop().cache_clear()
    found = [reference() for reference in trace.stand_ins[since:]]
    return [item for item in found if item is not None]
