"""The state of one call: which samples the model's Python is running for, and what it has issued so far.

The Python runs for all samples at once until they differ in something that it asks about. It then goes on for
the first sample and those that agree with it: the trace *narrows*. `_reruns` runs the others later.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn
from weakref import ref

import torch
from torch import Tensor, nn

from anybatch._core import BatchError
from anybatch._exact import Expr, Graph, Jobs, RouteName, Rows, Scope, SizeTable, Variable, apply, finish
from anybatch.torch._edits import version_of
from anybatch.torch._exact._backend import backend_for
from anybatch.torch._exact._internals import (
    is_batch_norm,
    may_be_in_a_pre_hook,
    outside_checkpoints,
    saved_tensors_hook,
)
from anybatch.torch._exact._kernel_choices import kernel_choices
from anybatch.torch._exact._module_state import are_same, attributes_of, is_stock_layer
from anybatch.torch._exact._randomness import Randomness, is_at_its_seed

if TYPE_CHECKING:
    from anybatch.torch._exact._aliases import Family

_MOST_WASTED_RUNS = 2
_THE_EXAMPLE = -1
BEFORE_THE_CALL = -1
"""As a time: older than anything that the call made."""


class _Gone:
    pass


DEAD = ref(_Gone())


class Unsupported(Exception):
    """The model does something that only a plain call on each sample gets right. The message says what."""


class Restart(Exception):
    """A submodule that ran again for some samples left state behind, so its caller cannot go on for all."""

    def __str__(self) -> str:
        return "takes different paths in a submodule that keeps state"


class Note(NamedTuple):
    """What fell back, and why."""

    modules: tuple[nn.Module, ...]
    """Those that were running, from the outermost."""
    reason: str
    operation: str | None = None
    """The function, if only that ran per sample."""


class Visit:
    """One run of a module's `forward`, with what would keep it from running again."""

    oldest_write: float = float("inf")
    """When the oldest tensor that it overwrote was made."""
    escape: str | None = None
    """Why its results do not count, so that it must run as a plain call on each sample."""
    needs_strides = False
    is_rerun = False
    attributes: list[Any] | None = None
    """The module's own, as they were when it began."""
    choice = 0
    python_random: Any = None
    """The state of the `random` module when it began."""
    contents: Sequence[Any] = ()
    """What the lists and dicts among its positional arguments held when it began."""
    reasons: tuple[str, ...] = ()
    """Why it narrowed, other than by a branch on sizes."""

    def __init__(self, module: nn.Module, rows: Rows, born: int, site: int) -> None:
        self.module, self.rows, self.born, self.site = module, rows, born, site
        self.scope = Scope(rows)


class Trace:
    def __init__(self, count: int, device: torch.device, route: RouteName) -> None:
        self.backend = backend_for(device)
        self.table = SizeTable(count)
        self.graph = Graph(self.table, self.backend, route)
        self.randomness = Randomness()
        self.visits: list[Visit] = []
        self.issued: list[ref[Any]] = []
        """Every stand-in, in order. Its length is the trace's clock."""
        self.input_symbols: list[Expr] = []
        self.notes: list[Note] = []
        self.admitted: set[object] = set()
        """Lowerings whose guards the current samples are known to meet."""
        self.reader: Any = None
        self.on_dispatch: Any = None
        self.paused = True
        """Whether the operations that run now are our own."""
        self.stopped: Exception | None = None
        self.given_up = False
        """Whether some running module has an `escape`."""
        self.plain: tuple[nn.Module, str] | None = None
        """The module that runs as plain calls now, and why."""
        self.on_trial = False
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
        self.site = 0
        """How many of the sites in `_batch_norm` this run has passed."""
        self.choices: list[tuple[Any, Any]] = []
        """The single random numbers that were drawn, in order. See `_choices`."""
        self.choice = 0
        """How many of them this run has passed."""
        self.runs = 0
        """How often operations have run, and how often all that waited have."""
        self.full_runs = 0
        self.lowerings = 0
        self.shared_reads: dict[int, tuple[Tensor, int]] = {}
        """By address, the shared tensors that waiting operations read, each with its version."""
        self.shared_writes: set[int] = set()
        self.shared_families: dict[int, Family] = {}
        self.memos: set[Any] = set()
        """Caches that hold stand-ins under keys that will never be asked for again."""
        self.exports: list[tuple[Tensor, Tensor]] = []
        """Tensors whose memory NumPy holds, each with a copy."""
        self._at_fault: int | None = _THE_EXAMPLE
        self._hook = saved_tensors_hook()

    @property
    def rows(self) -> Rows:
        return self.visits[-1].scope.rows

    @property
    def scope(self) -> Scope:
        return self.visits[-1].scope

    def start(self, visit: Visit) -> None:
        """Begin a run of the whole model."""
        self.visits[:] = [visit]
        self.pinned, self.axes_known = self.has_batch_norm, True
        self._at_fault = _THE_EXAMPLE
        for device in {torch.device("cpu"), self.backend.device}:
            self.randomness.watch(device)
        self.admitted.clear()

    def close(self) -> None:
        self.randomness.release()
        self.graph.waiting.clear()
        self.visits.clear()
        self.shared_reads.clear()
        self.exports.clear()
        self.choices.clear()
        self.stopped = None

    @property
    def at_fault(self) -> int | None:
        """The sample that an error raised now is about, or None while operations run on several."""
        return self.rows[0] if self._at_fault == _THE_EXAMPLE else self._at_fault

    @at_fault.setter
    def at_fault(self, row: int | None) -> None:
        self._at_fault = row

    @contextmanager
    def working_on(self, row: int | None) -> Iterator[None]:
        """After an error in this block, `at_fault` stays as it was in it."""
        before, self._at_fault = self._at_fault, row
        yield
        self._at_fault = before

    def begin(self, module: nn.Module, rows: Rows) -> Visit:
        # The clock moves on, so that all tensors made so far are older than the visit.
        self.issued.append(DEAD)
        visit = Visit(module, rows, len(self.issued), self.site)
        visit.choice = self.choice
        kind: type = type(module)
        if not is_stock_layer(kind):
            visit.attributes = attributes_of(module)
            if module.training:
                visit.python_random = random.getstate()
        self.visits.append(visit)
        return visit

    @contextmanager
    def choosing_as_in(self, first: Visit) -> Iterator[None]:
        """For running code again: it makes the random choices in Python that its first run made."""
        self.site, self.choice, after = first.site, first.choice, random.getstate()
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
        visit = self.visits.pop()
        caller = self.visits[-1]
        if visit.scope.rows is not caller.scope.rows and visit.scope.rows != caller.scope.rows:
            self.restrict(caller, visit.scope.rows)
        visit.scope.into = caller.scope
        if visit.reasons:
            caller.reasons += visit.reasons
        if visit.oldest_write < caller.oldest_write:
            caller.oldest_write = visit.oldest_write
        if visit.escape is not None:
            caller.escape = caller.escape or visit.escape
            caller.needs_strides |= visit.needs_strides

    def look_for_changed_attributes(self) -> None:
        """A module that has changed itself would not run again as it has run now, and nor would its callers."""
        visit = self.visits[-1]
        if visit.attributes is not None and not are_same(visit.attributes, attributes_of(visit.module)):
            visit.oldest_write = BEFORE_THE_CALL

    def unwind(self, visit: Visit) -> None:
        """End the visits inside this one, which errors have left open."""
        while self.visits[-1] is not visit:
            self.end()

    def modules(self) -> tuple[nn.Module, ...]:
        return tuple(visit.module for visit in self.visits)

    def example(self, size: Any) -> Any:
        """The value of a formula for the first of the current samples."""
        return self.table.of(self.rows).values(size)[0].item() if isinstance(size, Expr) else size

    def holds(self, test: Callable[..., Any], *args: Any) -> bool:
        """Test sizes, and go on with the samples for which the answer is the same."""
        return bool(self.agree(apply(test, *args), None))

    def agree(self, size: Any, reason: str | None) -> Any:
        """The value of a formula, as a plain number. Samples that have another run later."""
        if not isinstance(size, Expr):
            return size
        values = self.table.of(self.rows).of_each(size)
        if values.count(values[0]) < len(values):
            self.narrow([value == values[0] for value in values], reason)
        return values[0]

    def narrow(self, keep: Iterable[bool], reason: str | None) -> None:
        visit, (first, *others) = self.visits[-1], self.rows
        rows = (first, *[row for row, kept in zip(others, list(keep)[1:]) if kept])
        if len(rows) < len(self.rows):
            self.restrict(visit, rows)
            if reason is not None:
                visit.reasons += (reason,)

    def restrict(self, visit: Visit, rows: Rows) -> None:
        if may_be_in_a_pre_hook(visit.module):
            # Running `forward` again would leave the hook out for the other samples.
            visit.oldest_write = min(visit.oldest_write, visit.born - 1)
        if self.pinned:
            visit.scope = Scope(rows)
        else:
            visit.scope.rows = rows

    def isolate(self, born: int, reason: str) -> None:
        """Go on with one sample, which is about to change a real tensor as it would in a loop."""
        if self.given_up:
            self.fail(self.visits[-1].escape or reason)
        self.wrote(born)
        self.has_isolated = True
        if any(visit.is_rerun and visit.born > born for visit in self.visits):
            self.stop(Restart())
        self.narrow([False] * len(self.rows), reason)
        for visit in self.visits[:-1]:
            if visit.born > born:
                self.restrict(visit, self.rows)

    def wrote(self, born: int) -> None:
        visit = self.visits[-1]
        visit.oldest_write = min(visit.oldest_write, born)

    def note(self, operation: str, reason: str) -> None:
        """Say that one operation ran per sample."""
        if len(self.table.rows) > 1 and not self.given_up:
            self.notes.append(Note(self.modules(), reason, operation))

    def give_up(self, reason: str, *, since: int | None = None, needs_strides: bool = False) -> None:
        """Let the innermost module finish, then run it as a plain call. With `since`, one that was running then."""
        visit = self.visits[-1]
        visit.escape = visit.escape or reason
        visit.needs_strides |= needs_strides
        self.given_up = True
        if since is not None:
            self.wrote(since)

    def fail(self, reason: str) -> NoReturn:
        """Leave the model now, and run the whole of it as a plain call."""
        self.stop(Unsupported(reason))

    def stop(self, error: Exception) -> NoReturn:
        """Raise an error that counts even if the model, or PyTorch, swallows it."""
        self.stopped = self.stopped or error
        raise error

    @contextmanager
    def running_plainly(self, module: nn.Module, reason: str) -> Iterator[None]:
        """For plain calls of a module on one sample after another, in which no BatchNorm may train."""
        if has_training_batch_norm(module):
            self.refuse_batch_norm(module, reason)
        self.plain = module, reason
        self.randomness.release()
        try:
            yield
        finally:
            self.plain = None
            self.randomness.watch(self.backend.device)

    def refuse_batch_norm(self, module: nn.Module, reason: str) -> NoReturn:
        """Even for a batch of one: the run that does not count has moved the statistics already."""
        place = "the model" if module is self.visits[0].module else f"its {type(module).__name__}"
        self.stop(apart(f"runs one sample at a time, as it {reason}", place))

    def force(self, variables: Iterable[Variable], *, counts: bool = True) -> None:
        """Compute these now. Drawing noise does not count as a run, since it uses no earlier draw."""
        cells = [variable.cell for variable in variables if variable.cell.tensor is None]
        if not cells:
            return
        self.runs += counts
        self._check_shared_reads()
        with self.unhooked(), self.working_on(None):
            finish(self.graph.run_ahead(cells))
        if any(cell.tensor is None for cell in cells):
            self.run_what_can()
        if any(cell.tensor is None for cell in cells):
            self.stuck()

    def flush(self) -> None:
        """Run all that waits, before a tensor that it reads or writes is touched."""
        self.run_what_can()
        if self.graph.waiting:
            self.stuck()

    def run_what_can(self) -> None:
        with self.unhooked():
            finish(self.run())

    def run(self, *, compiled: bool = False) -> Jobs:
        self.runs += 1
        self.full_runs += 1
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
                self.fail("sets a seed, which gives every sample the same random numbers")
        if not self.randomness.is_undisturbed():
            self.run_what_can()

    def stuck(self) -> NoReturn:
        if self.given_up:
            self.fail(next(visit.escape for visit in self.visits if visit.escape))
        if not self.has_batch_norm:
            self.fail("uses a result of a submodule that had to run again")
        reason = (
            "takes different paths for different samples, and then needs a result before all have passed it"
        )
        self.stop(apart(reason))

    def unhooked(self) -> AbstractContextManager[Any]:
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
                self.fail("changes a tensor out of sight, in an extension or another thread")


class Turns:
    """The samples that have yet to run, and which of them to try together next.

    Where values decide the path, all samples are computed up to the point at which the first goes on alone. Were
    that to happen to each in turn, the work would grow with the square of their number.
    """

    def __init__(self, trace: Trace, rows: Rows) -> None:
        self._trace, self.waiting = trace, rows
        self._wasted, self._runs = 0, trace.full_runs

    def next_rows(self) -> Rows:
        self._runs = self._trace.full_runs
        return self.waiting if self._wasted < _MOST_WASTED_RUNS else self.waiting[:1]

    def done(self, rows: Rows) -> None:
        self.waiting = tuple(row for row in self.waiting if row not in rows)
        if len(rows) == 1 and self._trace.full_runs > self._runs:
            self._wasted += 1


def has_training_batch_norm(module: nn.Module) -> bool:
    return any(part.training and is_batch_norm(part) for part in module.modules())


def apart(reason: str, place: str = "the model") -> BatchError:
    """The refusal of a call in which BatchNorm would see only some of the batch."""
    return BatchError(
        f"BatchNorm in training needs the whole batch, but {place} {reason}.\n"
        "Move that code into a submodule that holds no BatchNorm, or freeze the statistics:\n"
        "  for module in model.modules():\n"
        "      if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):\n"
        "          module.eval()"
    )
