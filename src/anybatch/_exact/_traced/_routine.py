"""A routine: lowered operations as a function of physical tensors, which the framework may trace and differentiate."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from anybatch._exact._codegen import BatchForm, StepProgram, in_form, link_and_optimise
from anybatch._exact._ir import Spec, Tensor, Wiring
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
        self.program = StepProgram(steps, None, _TraceTarget(kernels))
        self._function = self.program.uncached_function()

    def run(self, sizes: RunSizes, inputs: Sequence[Tensor]) -> list[Tensor]:
        tables = self.program.tables
        ints = [sizes.each[formula] for formula in tables["ints"]]
        reals = [sizes.each[formula] for formula in tables["reals"]]
        padded = [sizes.padded[formula] for formula in tables["padded"]]
        frame = RunFrame(sizes, list(tables["keys"]))
        return self._function(inputs, self.program.constants, frame, sizes.rows, ints, reals, padded)


class _KernelsByName(Mapping[str, Callable[..., object]]):
    """The methods of a `Kernels`, as the mapping that the code generator takes."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getitem__(self, name: str) -> Callable[..., object]:
        kernel: Callable[..., object] = getattr(self._kernels, name)
        return kernel

    def __iter__(self) -> Iterator[str]:
        return iter(dir(self._kernels))

    def __len__(self) -> int:
        return len(dir(self._kernels))


class _TraceTarget:
    """Steps from a trace all run in the caller's mode, and none is compiled by us."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels: Mapping[str, Callable[..., object]] = _KernelsByName(kernels)
        self.namespace: Mapping[str, object] = {}

    def mode_source(self, mode: Hashable, outer: Hashable) -> str:
        raise AssertionError("Steps from a trace have no mode.")

    def method_name(self, function: Callable[..., object]) -> None:
        return None

    def on_host(self, function: Callable[..., object]) -> Callable[..., object]:
        return function
