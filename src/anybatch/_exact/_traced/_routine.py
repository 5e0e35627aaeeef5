"""Lowered operations as a function of physical tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from anybatch._exact._codegen import BatchForm, StepProgram, Wiring, in_form, link_and_optimise
from anybatch._exact._ir import Spec, Tensor
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._run_sizes import RunFrame, RunSizes


class Routine:
    """The whole model, or a part of it that a step runs, such as the body of a loop."""

    def __init__(
        self, wiring: Wiring, inputs: int, outputs: Sequence[int], specs: Sequence[Spec], kernels: Kernels
    ) -> None:
        self.specs = list(specs)
        """Those of its results."""
        padded = tuple((in_form(lowering, BatchForm.PADDED), operands) for lowering, operands in wiring)
        steps = link_and_optimise(padded, inputs, outputs)
        self.effect = any(step.effect for step in steps.steps)
        """Whether it must run even if nothing reads its results."""
        self.program = StepProgram(steps, None, _Speller(kernels))
        self._function = self.program.own_function()

    def run(self, sizes: RunSizes, inputs: Sequence[Tensor]) -> list[Tensor]:
        tables = self.program.tables
        ints = [sizes.each[formula] for formula in tables["ints"]]
        reals = [sizes.each[formula] for formula in tables["reals"]]
        padded = [sizes.padded[formula] for formula in tables["padded"]]
        frame = RunFrame(sizes, list(tables["keys"]))
        return self._function(inputs, self.program.constants, frame, sizes.rows, ints, reals, padded)


class _ByName(Mapping[str, Callable[..., Any]]):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getitem__(self, name: str) -> Callable[..., Any]:
        kernel: Callable[..., Any] = getattr(self._kernels, name)
        return kernel

    def __iter__(self) -> Iterator[str]:
        return iter(dir(self._kernels))

    def __len__(self) -> int:
        return len(dir(self._kernels))


class _Speller:
    """Steps from a trace all run in the caller's mode, and none is compiled by us."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels: Mapping[str, Callable[..., Any]] = _ByName(kernels)
        self.namespace: Mapping[str, Any] = {}

    def spell_mode(self, mode: Any, outer: Any) -> str:
        raise AssertionError("Steps from a trace have no mode.")

    def method_name(self, function: Callable[..., Any]) -> None:
        return None

    def on_host(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function
