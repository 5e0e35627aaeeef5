"""The state of one call: which samples the model's Python is running for, and what it has issued so far.

The Python runs for all samples at once until they differ in something that it asks about. It then goes on for
the first sample and those that agree with it: the trace *narrows*. `_reruns` runs the others later.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn
from weakref import ref

import torch
from torch import Tensor, nn

from anybatch._exact import Expr, Graph, Jobs, RouteName, Rows, Scope, SizeTable, Variable, apply, finish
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
"""As a time: older than anything that the call made."""


class _Gone:
    pass


DEAD = ref(_Gone())


class ModuleRun:
    """One run of a module's `forward`, with what would keep it from running again."""

    oldest_write: float = float("inf")
    """When the oldest tensor that it overwrote was made."""
    fallback_reason: str | None = None
    """Why its results do not count, so that it must run as a plain call on each sample."""
    needs_strides = False
    is_rerun = False
    attributes: list[Any] | None = None
    """The module's own, as they were when it began."""
    draw_index = 0
    python_random: Any = None
    """The state of the `random` module when it began."""
    contents: Sequence[Any] = ()
    """What the lists and dicts among its positional arguments held when it began."""
    reasons: tuple[str, ...] = ()
    """Why it narrowed, other than by a branch on sizes."""

    def __init__(self, module: nn.Module, rows: Rows, created_at: int, sync_index: int) -> None:
        self.module, self.rows, self.created_at, self.sync_index = module, rows, created_at, sync_index
        self.scope = Scope(rows)


class TorchTrace:
    def __init__(self, count: int, device: torch.device, route: RouteName) -> None:
        self.backend = backend_for(device)
        self.table = SizeTable(count)
        self.graph = Graph(self.table, self.backend, route)
        self.randomness = RandomStates()
        self.module_stack: list[ModuleRun] = []
        self.stand_ins: list[ref[Any]] = []
        """Every stand-in, in order. Its length is the trace's clock."""
        self.input_symbols: list[Expr] = []
        self.notes: list[FallbackNote] = []
        self.valid_plans: set[object] = set()
        """Lowerings whose guards the current samples are known to meet."""
        self.reader: Any = None
        self.on_dispatch: Any = None
        self.paused = True
        """Whether the operations that run now are our own."""
        self.stopped: Exception | None = None
        self.is_falling_back = False
        """Whether some running module has an `fallback_reason`."""
        self.plain_module: tuple[nn.Module, str] | None = None
        """The module that runs as plain calls now, and why."""
        self.requires_rules = False
        """Whether an operation without a rule should fail, rather than run per sample."""
        self.axes_known = True
        """False once results may have been made where the batch axis cannot be followed."""
        self.pinned = False
        """Whether waiting operations keep their samples when the trace narrows, as something needs them all."""
        self.kernel_choices = kernel_choices()
        self.has_isolated = False
        self.has_custom_backward = False
        """Whether code of the model's own will run in the backward pass of a shared tensor."""
        self.has_batch_norm = False
        """Whether this call has met a BatchNorm in training."""
        self.sync_index = 0
        """How many of the sites in `_batch_norm` this run has passed."""
        self.scalar_draws: list[tuple[Any, Any]] = []
        """The single random numbers that were drawn, in order. See `_choices`."""
        self.draw_index = 0
        """How many of them this run has passed."""
        self.evaluations = 0
        """How often operations have run, and how often all that waited have."""
        self.full_evaluations = 0
        self.lowerings = 0
        self.shared_reads: dict[int, tuple[Tensor, int]] = {}
        """By address, the shared tensors that waiting operations read, each with its version."""
        self.shared_writes: set[int] = set()
        self.size_caches: set[Any] = set()
        """Caches that hold stand-ins under keys that will never be asked for again."""
        self.exports: list[tuple[Tensor, Tensor]] = []
        """Tensors whose memory NumPy holds, each with a copy."""
        self._failing_row: int | None = _FIRST_ROW
        self._hook = saved_tensors_hook()

    @property
    def rows(self) -> Rows:
        return self.module_stack[-1].scope.rows

    @property
    def scope(self) -> Scope:
        return self.module_stack[-1].scope

    def start(self, module_run: ModuleRun) -> None:
        """Begin a run of the whole model."""
        self.module_stack[:] = [module_run]
        self.pinned, self.axes_known = self.has_batch_norm, True
        self._failing_row = _FIRST_ROW
        for device in {torch.device("cpu"), self.backend.device}:
            self.randomness.watch(device)
        self.valid_plans.clear()

    def close(self) -> None:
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
        """After an error in this block, `failing_row` stays as it was in it."""
        before, self._failing_row = self._failing_row, row
        yield
        self._failing_row = before

    def begin(self, module: nn.Module, rows: Rows) -> ModuleRun:
        # The clock moves on, so that all tensors made so far are older than the visit.
        self.stand_ins.append(DEAD)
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
        """For running code again: it makes the random choices in Python that its first run made."""
        self.sync_index, self.draw_index, after = first.sync_index, first.draw_index, random.getstate()
        has_drawn = first.python_random not in (None, after)
        if has_drawn:
            random.setstate(first.python_random)
        try:
            yield
        finally:
            if has_drawn:
                random.setstate(after)

    def end(self) -> None:
        """End the innermost visit. What became of it becomes of its caller."""
        self.look_for_changed_attributes()
        module_run = self.module_stack.pop()
        caller = self.module_stack[-1]
        if module_run.scope.rows is not caller.scope.rows and module_run.scope.rows != caller.scope.rows:
            self.restrict(caller, module_run.scope.rows)
        module_run.scope.into = caller.scope
        if module_run.reasons:
            caller.reasons += module_run.reasons
        if module_run.oldest_write < caller.oldest_write:
            caller.oldest_write = module_run.oldest_write
        if module_run.fallback_reason is not None:
            caller.fallback_reason = caller.fallback_reason or module_run.fallback_reason
            caller.needs_strides |= module_run.needs_strides

    def look_for_changed_attributes(self) -> None:
        """A module that has changed itself would not run again as it has run now, and nor would its callers."""
        module_run = self.module_stack[-1]
        if module_run.attributes is not None and not are_same(
            module_run.attributes, attributes_of(module_run.module)
        ):
            module_run.oldest_write = BEFORE_THE_CALL

    def unwind(self, module_run: ModuleRun) -> None:
        """End the visits inside this one, which errors have left open."""
        while self.module_stack[-1] is not module_run:
            self.end()

    def modules(self) -> tuple[nn.Module, ...]:
        return tuple(module_run.module for module_run in self.module_stack)

    def example(self, size: Any) -> Any:
        """The value of a formula for the first of the current samples."""
        return self.table.of(self.rows).values(size)[0].item() if isinstance(size, Expr) else size

    def guard(self, test: Callable[..., Any], *args: Any) -> bool:
        """Test sizes, and go on with the samples for which the answer is the same."""
        return bool(self.specialize(apply(test, *args), None))

    def specialize(self, size: Any, reason: str | None) -> Any:
        """The value of a formula, as a plain number. Samples that have another run later."""
        if not isinstance(size, Expr):
            return size
        values = self.table.of(self.rows).of_each(size)
        if values.count(values[0]) < len(values):
            self.narrow([value == values[0] for value in values], reason)
        return values[0]

    def narrow(self, keep: Iterable[bool], reason: str | None) -> None:
        module_run, (first, *others) = self.module_stack[-1], self.rows
        rows = (first, *[row for row, kept in zip(others, list(keep)[1:]) if kept])
        if len(rows) < len(self.rows):
            self.restrict(module_run, rows)
            if reason is not None:
                module_run.reasons += (reason,)

    def restrict(self, module_run: ModuleRun, rows: Rows) -> None:
        if may_be_in_a_pre_hook(module_run.module):
            # Running `forward` again would leave the hook out for the other samples.
            module_run.oldest_write = min(module_run.oldest_write, module_run.created_at - 1)
        if self.pinned:
            module_run.scope = Scope(rows)
        else:
            module_run.scope.rows = rows

    def isolate(self, created_at: int, reason: str) -> None:
        """Go on with one sample, which is about to change a real tensor as it would in a loop."""
        if self.is_falling_back:
            self.fall_back_model(self.module_stack[-1].fallback_reason or reason)
        self.record_write(created_at)
        self.has_isolated = True
        if any(
            module_run.is_rerun and module_run.created_at > created_at for module_run in self.module_stack
        ):
            self.stop(RestartModel())
        self.narrow([False] * len(self.rows), reason)
        for module_run in self.module_stack[:-1]:
            if module_run.created_at > created_at:
                self.restrict(module_run, self.rows)

    def record_write(self, created_at: int) -> None:
        module_run = self.module_stack[-1]
        module_run.oldest_write = min(module_run.oldest_write, created_at)

    def report_per_sample(self, operation: str, reason: str) -> None:
        """Say that one operation ran per sample."""
        if len(self.table.rows) > 1 and not self.is_falling_back:
            self.notes.append(FallbackNote(self.modules(), reason, operation))

    def fall_back_module(self, reason: str, *, since: int | None = None, needs_strides: bool = False) -> None:
        """Let the innermost module finish, then run it as a plain call. With `since`, one that was running then."""
        module_run = self.module_stack[-1]
        module_run.fallback_reason = module_run.fallback_reason or reason
        module_run.needs_strides |= needs_strides
        self.is_falling_back = True
        if since is not None:
            self.record_write(since)

    def fall_back_model(self, reason: str) -> NoReturn:
        """Leave the model now, and run the whole of it as a plain call."""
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
        """Even for a batch of one: the run that does not count has moved the statistics already."""
        place = "the model" if module is self.module_stack[0].module else f"its {type(module).__name__}"
        self.stop(batch_norm_error(f"runs one sample at a time, as it {reason}", place))

    def force(self, variables: Iterable[Variable], *, counts: bool = True) -> None:
        """Compute these now. Drawing noise does not count as a run, since it uses no earlier draw."""
        cells = [variable.cell for variable in variables if variable.cell.tensor is None]
        if not cells:
            return
        self.evaluations += counts
        self._check_shared_reads()
        with self.without_model_hooks(), self.working_on(None):
            finish(self.graph.run_ahead(cells))
        if any(cell.tensor is None for cell in cells):
            self.evaluate_ready()
        if any(cell.tensor is None for cell in cells):
            self.fail_unfinished()

    def flush(self) -> None:
        """Run all that waits, before a tensor that it reads or writes is touched."""
        self.evaluate_ready()
        if self.graph.waiting:
            self.fail_unfinished()

    def evaluate_ready(self) -> None:
        with self.without_model_hooks():
            finish(self.evaluate())

    def evaluate(self, *, compiled: bool = False) -> Jobs:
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
        """Say that an operation which draws random numbers is about to wait."""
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
            is_seeded = self.randomness.was_set(device) if generator is None else is_at_its_seed(generator)
            if is_seeded:
                self.fall_back_model("sets a seed, which gives every sample the same random numbers")
        if not self.randomness.is_undisturbed():
            self.evaluate_ready()

    def fail_unfinished(self) -> NoReturn:
        if self.is_falling_back:
            self.fall_back_model(
                next(
                    module_run.fallback_reason
                    for module_run in self.module_stack
                    if module_run.fallback_reason
                )
            )
        if not self.has_batch_norm:
            self.fall_back_model("uses a result of a submodule that had to run again")
        reason = (
            "takes different paths for different samples, and then needs a result before all have passed it"
        )
        self.stop(batch_norm_error(reason))

    def without_model_hooks(self) -> AbstractContextManager[Any]:
        return outside_checkpoints(self._hook)

    @contextmanager
    def pausing(self, paused: bool = True) -> Iterator[None]:
        before, self.paused = self.paused, paused
        try:
            yield
        finally:
            self.paused = before

    @contextmanager
    def as_model_code(self) -> Iterator[None]:
        """Have the reader read the operations in this block."""
        with self.pausing(False), self.reader:
            yield

    def _check_shared_reads(self) -> None:
        for tensor, version in self.shared_reads.values():
            if version_of(tensor) > version >= 0:
                self.shared_reads.clear()
                self.fall_back_model("changes a tensor out of sight, in an extension or another thread")


def live_stand_ins(trace: TorchTrace, since: int) -> list[Any]:
    while trace.size_caches:
        trace.size_caches.pop().cache_clear()
    found = [reference() for reference in trace.stand_ins[since:]]
    return [item for item in found if item is not None]
