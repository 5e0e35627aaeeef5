"""The operations that the model has issued in this call, which wait until a result is needed.

Usually that is once, when the model returns, and they all run as one program. An operation is issued for a
`Scope`, the samples that are still on the same path through the model. A scope that narrows takes its waiting
operations with it, so nothing is computed for a sample that will run again. Consecutive operations for the same
samples make a segment, and each segment takes a route of its own:

    conv, relu                  samples 0 1 2       a segment
    pad                         samples 0 2         a segment, from the branch of `if h % 2:`
    merge                                           a `JoinTask`, which joins the rows again
    conv, mean                  samples 0 1 2       a segment

The reader holds a `Variable` for each tensor, and operations hold only its `TensorCell`. So when the model drops a
tensor, the graph can tell that no one will ask for it, and a program frees it or never computes it.
"""

from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import ref

from anybatch._exact._codegen import BatchForm
from anybatch._exact._ir import Lowering, Spec, Tensor, Wiring
from anybatch._exact._scheduling._backend import ExactBackend
from anybatch._exact._scheduling._routes import CostEstimate, RouteName, choose_route
from anybatch._exact._scheduling._running import program_arguments, programs_for
from anybatch._exact._scheduling._sizes import Rows, SizeTable

PendingCall = tuple[Callable[..., list[Tensor]], tuple[Any, ...]]
"""A function that runs a program, and its arguments."""
PendingCalls = Generator[PendingCall, list[Tensor], None]
"""Yields each program for the caller to call, so that a compiler which wraps the caller sees only those."""


class TensorCell:
    """Holds a physical tensor once it is computed, and the samples whose rows it has. A shared tensor has no rows."""

    __slots__ = ("rows", "spec", "tensor", "variable")

    def __init__(self, spec: Spec, variable: "Variable") -> None:
        self.spec = spec
        self.variable = ref(variable)
        self.tensor: Tensor = None
        self.rows: Rows | None = None


class Variable:
    """A logical tensor at one moment. It never changes."""

    __slots__ = ("__weakref__", "cell", "origin", "spec")

    def __init__(self, spec: Spec, tensor: Tensor = None, rows: Rows | None = None) -> None:
        self.spec = spec
        self.cell = TensorCell(spec, self)
        self.cell.tensor = tensor
        self.cell.rows = rows
        self.origin: Any = None
        """The reader's note of what it was computed from."""


class Scope:
    """The samples that operations are issued for. One that has ended goes `into` the one around it."""

    __slots__ = ("into", "rows")

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.into: Scope | None = None

    def outermost(self) -> "Scope":
        scope = self
        while scope.into is not None:
            scope = scope.into
        return scope


class PendingOperation(NamedTuple):
    operands: Sequence[TensorCell]
    results: Sequence[TensorCell]
    lowering: Lowering
    scope: Scope
    checkpoint: Hashable
    """The block of the model whose values are to be computed again in the backward pass, if it is in one."""


class JoinTask:
    """Work that joins several scopes, and so belongs to no program."""

    operands: list[TensorCell]
    results: list[TensorCell]
    effect = False

    def is_ready(self) -> bool:
        return all(cell.tensor is not None for cell in self.operands)

    def run(self) -> None:
        raise NotImplementedError


class Graph:
    def __init__(self, table: SizeTable, backend: ExactBackend, route: RouteName) -> None:
        self.table = table
        self.backend = backend
        self.route = route
        self.estimate = CostEstimate()
        self.waiting: list[PendingOperation | JoinTask] = []

    def add(self, lowering: Lowering, operands: Iterable[Variable], scope: Scope) -> list[Variable]:
        """Let an operation wait, and give its results, which have no data yet."""
        results = [Variable(spec) for spec in lowering.specs]
        cells = [variable.cell for variable in operands]
        made = [variable.cell for variable in results]
        self.waiting.append(PendingOperation(cells, made, lowering, scope, self.backend.checkpoint()))
        self.estimate.operations += 1
        return results

    def tensor(self, cell: TensorCell, rows: Rows) -> Tensor:
        """The physical tensor of a cell that has been computed, for these of its samples."""
        if cell.rows is None or cell.rows == rows:
            return cell.tensor
        part = [cell.rows.index(row) for row in rows], self.table.of(rows).lengths(cell.spec)
        return self.backend.split(cell.tensor, [part])[0]

    def rows_of(self, cell: TensorCell) -> Rows | None:
        """The samples that a cell has or will have, where that is known."""
        if cell.tensor is not None:
            return cell.rows
        for entry in reversed(self.waiting):
            if cell in entry.results:
                return _rows_of(entry)
        return None

    def run_ahead(self, cells: Iterable[TensorCell]) -> PendingCalls:
        """Compute these cells alone, if that takes only operations that may run out of turn."""
        needed = {cell for cell in cells if cell.tensor is None}
        chosen: list[PendingOperation | JoinTask] = []
        others: list[PendingOperation | JoinTask] = []
        for entry in reversed(self.waiting):
            if needed.isdisjoint(entry.results):
                others.append(entry)
            elif isinstance(entry, JoinTask) or not entry.lowering.movable:
                return
            else:
                chosen.append(entry)
                needed.update(entry.operands)
        self.waiting = others[::-1]
        yield from self._run(chosen[::-1], compiled=False)

    def run(self, *, compiled: bool = False) -> PendingCalls:
        """Run all that can run. What waits for samples that have not come yet stays."""
        needed: set[TensorCell] = set()
        chosen = []
        for entry in reversed(self.waiting):
            effect = entry.effect if isinstance(entry, JoinTask) else entry.lowering.effect
            if effect or any(cell in needed or cell.variable() is not None for cell in entry.results):
                chosen.append(entry)
                needed.update(entry.operands)
        self.waiting = []
        yield from self._run(chosen[::-1], compiled)

    def _run(self, entries: list[PendingOperation | JoinTask], compiled: bool) -> PendingCalls:
        # A compiler decides for itself what to compute again.
        segments = _segments(entries, checkpoints=not compiled)

        readers: Counter[TensorCell] = Counter()
        for reader in (*segments, *self.waiting):
            readers.update(reader.operands)

        while (segment := _pop_ready(segments)) is not None:
            if isinstance(segment, JoinTask):
                segment.run()
            else:
                yield from self._run_segment(segment, readers, compiled)
            for cell in segment.operands:
                if readers[cell] > 1:
                    readers[cell] -= 1
                else:
                    readers.pop(cell, None)

        blocked: list[PendingOperation | JoinTask] = []
        for segment in segments:
            if isinstance(segment, JoinTask):
                blocked.append(segment)
            else:
                blocked += segment.operations
        self.waiting[:0] = blocked

    def _run_segment(
        self, segment: "_GraphSegment", readers: Counter[TensorCell], compiled: bool
    ) -> PendingCalls:
        outputs = []
        for number, cell in enumerate(segment.results):
            if cell in readers or cell.variable() is not None:
                outputs.append(number)
        backend = self.backend
        sizes = self.table.of(segment.rows)
        programs = programs_for(segment.wiring, tuple(outputs), backend.mode(), backend)
        inputs = [self.tensor(cell, segment.rows) for cell in segment.operands]
        if compiled:
            # Groups would be compiled again for each new number of them.
            program = programs.program(BatchForm.PADDED)
            tensors = yield program.function(compiled), program_arguments(program, inputs, sizes, backend)
        else:
            route = choose_route(programs.costs(backend.rates()), sizes, self.route, self.estimate)
            run = partial(programs.run, route, self.table, segment.rows)
            if segment.is_checkpointed:
                run = partial(backend.checkpointed, run, [cell.spec.shared for cell in segment.operands])
            tensors = yield run, (inputs,)
        for number, tensor in zip(outputs, tensors):
            cell = segment.results[number]
            cell.tensor = tensor
            cell.rows = segment.rows


class _GraphSegment:
    """Consecutive operations for the same samples, which take one route."""

    def __init__(self, rows: Rows, operations: list[PendingOperation], *, is_checkpointed: bool) -> None:
        self.rows = rows
        self.operations = operations
        self.is_checkpointed = is_checkpointed
        self.operands: list[TensorCell] = []
        self.results: list[TensorCell] = []
        numbers: dict[TensorCell, int] = {}
        wiring = []
        for operation in operations:
            for cell in operation.operands:
                if cell not in numbers:
                    self.operands.append(cell)
                    numbers[cell] = -len(self.operands)
            wiring.append((operation.lowering, tuple([numbers[cell] for cell in operation.operands])))
            for cell in operation.results:
                numbers[cell] = len(self.results)
                self.results.append(cell)
        self.wiring: Wiring = tuple(wiring)

    def is_ready(self) -> bool:
        return all(cell.tensor is not None for cell in self.operands)


def _segments(
    entries: list[PendingOperation | JoinTask], *, checkpoints: bool
) -> list[_GraphSegment | JoinTask]:
    segments: list[_GraphSegment | JoinTask] = []
    for (rows, checkpoint), run in groupby(entries, partial(_segment_key, checkpoints=checkpoints)):
        if rows is None:
            segments += [entry for entry in run if isinstance(entry, JoinTask)]
        else:
            operations = [entry for entry in run if isinstance(entry, PendingOperation)]
            segments.append(_GraphSegment(rows, operations, is_checkpointed=checkpoint is not None))
    return segments


def _pop_ready(segments: list[_GraphSegment | JoinTask]) -> _GraphSegment | JoinTask | None:
    """Take out the first segment whose operands are all computed."""
    for index, segment in enumerate(segments):
        if segment.is_ready():
            return segments.pop(index)
    return None


def _rows_of(entry: PendingOperation | JoinTask) -> Rows | None:
    if isinstance(entry, JoinTask):
        return None
    return entry.scope.outermost().rows


def _segment_key(entry: PendingOperation | JoinTask, *, checkpoints: bool) -> tuple[Rows | None, Hashable]:
    if isinstance(entry, JoinTask):
        return None, None
    checkpoint = entry.checkpoint if checkpoints else None
    return entry.scope.outermost().rows, checkpoint


def run_pending(jobs: PendingCalls) -> None:
    """Call each program at once, and send its results back to the graph."""
    try:
        function, arguments = next(jobs)
        while True:
            function, arguments = jobs.send(function(*arguments))
    except StopIteration:
        return
