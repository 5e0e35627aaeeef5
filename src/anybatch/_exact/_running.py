"""Running some operations along a route: the program of each form, and the groups in turn.

Each group's results go into the batch as soon as they are there, so only one group's are ever held twice. Where
BatchNorm needs all the samples, the groups go from one such step to the next together.
"""

from collections.abc import Generator, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from anybatch._exact._backend import Backend, Physical, Rates
from anybatch._exact._costs import Costs
from anybatch._exact._forms import Form, in_form
from anybatch._exact._packing import packed, stretches
from anybatch._exact._passes import Wiring, prepare
from anybatch._exact._program import Program
from anybatch._exact._routes import Route
from anybatch._exact._sizes import Rows, SizeTable
from anybatch._exact._spec import Spec


class Programs:
    """All that has been made for one run of operations. Each is made when a route first needs it."""

    def __init__(self, wiring: Wiring, outputs: tuple[int, ...], mode: Hashable, backend: Backend) -> None:
        self._wiring, self._outputs, self._mode, self._backend = wiring, outputs, mode, backend
        operands: dict[int, Spec] = {}
        for lowering, numbers in wiring:
            operands.update(zip(numbers, lowering.operand_specs))
        self._input_specs = [operands[number] for number in sorted(operands, reverse=True) if number < 0]
        results = [spec for lowering, _ in wiring for spec in lowering.specs]
        self._output_specs = [results[number] for number in outputs]
        self._programs: dict[Hashable, Program] = {}
        self._costs: dict[Rates, Costs] = {}

    def program(self, form: Form, *, shares: bool = False, packs_everything: bool = False) -> Program:
        key = form, shares, packs_everything
        if key not in self._programs:
            wiring, outputs = self._in_form(form, packs_everything)
            steps = prepare(wiring, len(self._input_specs), outputs)
            self._programs[key] = Program(steps, self._mode, self._backend, shares=shares)
        return self._programs[key]

    def costs(self, rates: Rates) -> Costs:
        if rates not in self._costs:
            forms = [Form.PADDED, Form.UNPADDED]
            if stretches(self._wiring, everything=False):
                forms.append(Form.PACKED)
            lowerings = {form: [lowering for lowering, _ in self._in_form(form)[0]] for form in forms}
            self._costs[rates] = Costs(lowerings, rates, self._backend)
        return self._costs[rates]

    def run(self, route: Route, table: SizeTable, rows: Rows, inputs: list[Physical]) -> list[Physical]:
        whole = table.of(rows)
        if route.is_as_given:
            program = self.program(route.groups[0].form, packs_everything=route.packs_everything)
            return program.function(False)(*program.arguments(inputs, whole, self._backend))
        extents = [(range(len(rows)), whole.lengths(spec)) for spec in self._output_specs]
        batches: list[Physical] = [None] * len(extents)
        results = self._results(route, table, rows, inputs)
        for group in route.groups:
            parts = next(results)
            for index, extent in enumerate(extents):
                batches[index] = self._backend.put(batches[index], parts[index], group.places, extent)
                parts[index] = None
        return batches

    def _results(
        self, route: Route, table: SizeTable, rows: Rows, inputs: list[Physical]
    ) -> Iterator[list[Physical]]:
        groups = route.groups
        sizes = [table.of(tuple(rows[place] for place in group.places), tight=True) for group in groups]
        columns = []
        for tensor, spec in zip(inputs, self._input_specs):
            if spec.shared:
                columns.append([tensor] * len(groups))
            else:
                portions = [(group.places, own.lengths(spec)) for group, own in zip(groups, sizes)]
                columns.append(self._backend.split(tensor, portions))
        paused = []
        for index, group in enumerate(groups):
            program = self.program(group.form, shares=len(groups) > 1)
            parts = [column[index] for column in columns]
            arguments = program.arguments(parts, sizes[index], self._backend)
            result: Any = program.function(False)(*arguments)
            if program.pauses:
                paused.append(result)
            else:
                yield result
        yield from _in_step(paused)

    def _in_form(self, form: Form, packs_everything: bool = False) -> tuple[Wiring, Sequence[int]]:
        if form is Form.PACKED:
            return packed(self._wiring, self._outputs, stretches(self._wiring, everything=packs_everything))
        return tuple((in_form(lowering, form), numbers) for lowering, numbers in self._wiring), self._outputs


@lru_cache(maxsize=512)
def programs_for(wiring: Wiring, outputs: tuple[int, ...], mode: Hashable, backend: Backend) -> Programs:
    return Programs(wiring, outputs, mode, backend)


def _in_step(runs: Sequence[Generator[Any, Any, list[Physical]]]) -> Iterator[list[Physical]]:
    """Take programs that pause from one pooled step to the next, and give the results of each."""
    replies: list[Any] = [None] * len(runs)
    while runs:
        parts = []
        for run in runs:
            try:
                pooled, own = run.send(replies.pop(0))
                parts += own
            except StopIteration as stop:
                yield stop.value
        if not parts:
            return
        replies = [[result] for result in pooled(parts)]
