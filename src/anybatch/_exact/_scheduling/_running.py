"""Running some operations along a route: the program of each form, and the groups in turn.

Each group's results go into the batch as soon as they are there, so only one group's are ever held twice. Where
BatchNorm needs all the samples, the groups' programs run in lockstep from one such step to the next.
"""

from collections.abc import Generator, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anybatch._exact._codegen import BatchForm, StepProgram, in_form, link_and_optimise
from anybatch._exact._ir import Spec, Tensor, Wiring
from anybatch._exact._scheduling._backend import DeviceRates, ExactBackend
from anybatch._exact._scheduling._costs import Costs
from anybatch._exact._scheduling._packing import operations_to_pack, pack_operations
from anybatch._exact._scheduling._routes import Route
from anybatch._exact._scheduling._sizes import HostFrame, Rows, SampleSizes, SizeTable


class Programs:
    """The programs and the cost model of one run of operations. Each is made when a route first needs it."""

    def __init__(
        self, wiring: Wiring, outputs: tuple[int, ...], mode: Hashable, backend: ExactBackend
    ) -> None:
        self._wiring = wiring
        self._outputs = outputs
        self._mode = mode
        self._backend = backend
        operands: dict[int, Spec] = {}
        results: list[Spec] = []
        for lowering, numbers in wiring:
            operands.update(zip(numbers, lowering.operand_specs))
            results += lowering.specs
        self._input_specs = [operands[number] for number in sorted(operands, reverse=True) if number < 0]
        self._output_specs = [results[number] for number in outputs]
        self._programs: dict[Hashable, StepProgram] = {}
        self._costs: dict[DeviceRates, Costs] = {}

    def program(
        self, form: BatchForm, *, in_groups: bool = False, packs_everything: bool = False
    ) -> StepProgram:
        key = form, in_groups, packs_everything
        if key not in self._programs:
            wiring, outputs = self._in_form(form, packs_everything)
            steps = link_and_optimise(wiring, len(self._input_specs), outputs)
            self._programs[key] = StepProgram(steps, self._mode, self._backend, in_groups=in_groups)
        return self._programs[key]

    def costs(self, rates: DeviceRates) -> Costs:
        if rates not in self._costs:
            forms = [BatchForm.PADDED, BatchForm.UNPADDED]
            if operations_to_pack(self._wiring, everything=False):
                forms.append(BatchForm.PACKED)
            lowerings = {}
            for form in forms:
                wiring, _ = self._in_form(form)
                lowerings[form] = [lowering for lowering, _ in wiring]
            self._costs[rates] = Costs(lowerings, rates, self._backend)
        return self._costs[rates]

    def run(self, route: Route, table: SizeTable, rows: Rows, inputs: list[Tensor]) -> list[Tensor]:
        """The outputs as padded batches of `rows`, whatever the route."""
        whole = table.of(rows)
        if route.is_as_given:
            program = self.program(route.groups[0].form, packs_everything=route.packs_everything)
            return program.function(False)(*program_arguments(program, inputs, whole, self._backend))
        extents = [(range(len(rows)), whole.lengths(spec)) for spec in self._output_specs]
        batches: list[Tensor] = [None] * len(extents)
        results = self._results(route, table, rows, inputs)
        for group in route.groups:
            parts = next(results)
            for index, extent in enumerate(extents):
                batches[index] = self._backend.put(batches[index], parts[index], group.positions, extent)
                parts[index] = None
        return batches

    def _results(
        self, route: Route, table: SizeTable, rows: Rows, inputs: list[Tensor]
    ) -> Iterator[list[Tensor]]:
        """The outputs of each group in turn."""
        groups = route.groups
        sizes = []
        for group in groups:
            group_rows = tuple(rows[position] for position in group.positions)
            sizes.append(table.of(group_rows, tight=True))
        # For each input, its part for each group.
        columns = []
        for tensor, spec in zip(inputs, self._input_specs):
            if spec.shared:
                columns.append([tensor] * len(groups))
            else:
                slices = [(group.positions, own.lengths(spec)) for group, own in zip(groups, sizes)]
                columns.append(self._backend.split(tensor, slices))
        paused = []
        for index, group in enumerate(groups):
            program = self.program(group.form, in_groups=len(groups) > 1)
            parts = [column[index] for column in columns]
            arguments = program_arguments(program, parts, sizes[index], self._backend)
            result: Any = program.function(False)(*arguments)
            if program.pauses:
                paused.append(result)
            else:
                yield result
        yield from _run_in_lockstep(paused)

    def _in_form(self, form: BatchForm, packs_everything: bool = False) -> tuple[Wiring, Sequence[int]]:
        if form is BatchForm.PACKED:
            chosen = operations_to_pack(self._wiring, everything=packs_everything)
            return pack_operations(self._wiring, self._outputs, chosen)
        wiring = tuple((in_form(lowering, form), numbers) for lowering, numbers in self._wiring)
        return wiring, self._outputs


def program_arguments(
    program: StepProgram, inputs: list[Tensor], sizes: SampleSizes, backend: ExactBackend
) -> tuple[object, ...]:
    """The arguments of a program's function. All sizes of one dtype cross to the device in one copy."""
    uploaded: list[Sequence[Tensor]] = []
    for table, dtype in (("ints", np.int64), ("reals", np.float64)):
        values = [sizes.values(size)[:-1] for size in program.tables[table]]
        if values:
            uploaded.append(backend.upload(np.array(values, dtype)))
        else:
            uploaded.append(())
    padded = [sizes.padded(size) for size in program.tables["padded"]]
    frame = HostFrame(sizes, list(program.tables["keys"]))
    return inputs, program.constants, frame, frame.rows, *uploaded, padded


@lru_cache(maxsize=512)
def programs_for(wiring: Wiring, outputs: tuple[int, ...], mode: Hashable, backend: ExactBackend) -> Programs:
    return Programs(wiring, outputs, mode, backend)


def _run_in_lockstep(runs: Sequence[Generator[Any, Any, list[Tensor]]]) -> Iterator[list[Tensor]]:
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
