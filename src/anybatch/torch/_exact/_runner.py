"""What lasts from one call of a wrapper to the next: which axes are ragged, and which fallbacks were reported.

A call is a generator that yields each program for `run_jobs` to call. Under `torch.compile`, those programs are then
all that the compiler sees. Pickles of release 0.1.0 name `Runner` in this module, with the arguments (model, strict).
"""

import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anybatch._core import BatchError, BatchWarning, Tree
from anybatch._exact import CostEstimate, PendingCall, RouteName
from anybatch.torch._exact._batch_call import BatchCall
from anybatch.torch._exact._inputs import BatchInputs, RaggedAxes
from anybatch.torch._exact._kernels import is_traced
from anybatch.torch._exact._outputs import GroupOutput, ItemCount
from anybatch.torch._exact._plain_calls import find_batch_axes
from anybatch.torch._exact._tracing import FallbackNote

_MOST_SHOWN = 5
SeenAxes = dict[Hashable, tuple[list[torch.Size], RaggedAxes]]
"""By the ranks of the inputs: their first shapes, and the axes that have varied since."""


class BatchResult(NamedTuple):
    """The outputs of the groups that a batch ran in, and what is needed to reduce their losses."""

    parts: list[GroupOutput]
    inputs: BatchInputs
    items: ItemCount


class Runner:
    """Runs the batches of one wrapper, and warns once of each fallback."""

    def __init__(self, model: nn.Module, strict: bool, route: RouteName = "fastest") -> None:
        self.model, self.strict, self.route = model, strict, route
        self.estimate = CostEstimate()
        self.fallbacks: tuple[str, ...] = ()
        self.lowerings = 0
        self.seen: SeenAxes = {}
        self._reported: set[str] = set()

    def run(
        self, inputs: BatchInputs, *, compiled: bool, needs_axes: bool
    ) -> Generator[PendingCall, list[Tensor], BatchResult]:
        self.fallbacks = ()
        # A compiler or tracer could not follow the choice of groups, which is made on the host.
        route: RouteName = "padded" if is_traced() else self.route
        call = BatchCall(self.model, inputs, self._ragged_axes(inputs), route)
        parts = yield from call.run(compiled=compiled)
        self.estimate = call.trace.graph.estimate
        self.lowerings += call.trace.lowerings
        self._report(call.trace.notes)
        if needs_axes and any(part.axes is None for part in parts):
            find_batch_axes(parts, self.model, inputs, may_run=not call.trace.has_batch_norm)
        return BatchResult(parts, inputs, call.count)

    def _ragged_axes(self, inputs: BatchInputs) -> RaggedAxes:
        """The axes whose padded lengths have differed between calls, and those that earlier calls found ragged."""
        shapes = [tensor.shape[1:] for tensor in inputs.tensors]
        ranks = tuple(map(len, shapes))
        first_shapes, ragged = self.seen.setdefault(ranks, (shapes, set()))
        for index, (shape, first_shape) in enumerate(zip(shapes, first_shapes)):
            for axis, length in enumerate(shape):
                if length != first_shape[axis]:
                    ragged.add((index, axis))
        return ragged

    def _report(self, notes: list[FallbackNote]) -> None:
        if not notes:
            return
        names = {id(module): name for name, module in self.model.named_modules()}
        self.fallbacks = tuple(dict.fromkeys(_describe(note, names) for note in notes))
        fresh = [note for note in self.fallbacks if self.strict or note not in self._reported]
        if not fresh:
            return
        lines = "".join(f"\n  {note}" for note in fresh[:_MOST_SHOWN])
        if len(fresh) > _MOST_SHOWN:
            lines += f"\n  and {len(fresh) - _MOST_SHOWN} more"
        if self.strict:
            raise BatchError(
                f"This cannot run on the whole batch:{lines}\n"
                "Add a rule with register_rule, or let it run one sample at a time:\n  exact(model, strict=False)"
            )
        self._reported.update(fresh)
        warnings.warn(
            f"This does not run on the whole batch, which is slower:{lines}",
            BatchWarning,
            _caller_stack_level(),
        )


def _describe(note: FallbackNote, names: dict[int, str]) -> str:
    """One line of `fallbacks`. `names` has the name of each submodule of the model by its id."""
    module, name = _innermost_named(note.modules, names)
    if note.operation and name:
        return f"{note.operation} in {name!r} {note.reason}"
    if note.operation:
        return f"{note.operation} {note.reason}"
    if name:
        return f"{name!r} ({type(module).__name__}) {note.reason}"
    return f"the model {note.reason}"


def _innermost_named(modules: Sequence[nn.Module], names: dict[int, str]) -> tuple[nn.Module | None, str]:
    """A module that the model creates during the call has no name, so the nearest one around it is reported."""
    if not modules:
        return None, ""
    for module in reversed(modules):
        if names.get(id(module)):
            return module, names[id(module)]
    innermost = modules[-1]
    return innermost, names.get(id(innermost), type(innermost).__name__)


def _caller_stack_level() -> int:
    """The stack level of the first frame outside this library and PyTorch."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), start=1):
        module_name = frame.f_globals.get("__name__", "")
        if not module_name.startswith(("anybatch.", "torch.")):
            return level
    return 1


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def run_jobs(
    start: Callable[[], Generator[PendingCall, list[Tensor], Tree]], compiler: Callable[[Any], Any] | None
) -> Tree:
    """Call each program that the generator yields, and return the generator's result.

    This frame and the generator are hidden from `torch.compile`. The programs are not.
    """
    jobs = _uncompiled(start)
    done, value = _uncompiled(_advance, jobs.send, None)
    while not done:
        program, arguments = value
        try:
            if compiler is not None:
                program = compiler(program)
            resume, result = jobs.send, program(*arguments)
        except Exception as error:
            resume, result = jobs.throw, error

        done, value = _uncompiled(_advance, resume, result)
    return value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled(function: Callable[..., object], *args: object) -> object:
    return function(*args)


def _advance(
    resume: Callable[[Any], PendingCall], result: list[Tensor] | Exception | None
) -> tuple[bool, PendingCall | Tree]:
    """Whether the generator has finished, and its result if so, or else its next job."""
    try:
        return False, resume(result)
    except StopIteration as stop:
        return True, stop.value
