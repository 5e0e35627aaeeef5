"""What lasts from one call of a wrapper to the next: which axes are ragged, and which fallbacks were reported."""

import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anybatch._core import BatchError, BatchWarning
from anybatch._exact import Estimate, Job, RouteName
from anybatch.torch._exact._batch_call import BatchCall
from anybatch.torch._exact._inputs import BatchInputs, RaggedAxes
from anybatch.torch._exact._kernels import is_traced
from anybatch.torch._exact._outputs import GroupOutput, ItemCount
from anybatch.torch._exact._plain_calls import find_axes
from anybatch.torch._exact._tracing import FallbackNote

_MOST_SHOWN = 5
SeenAxes = dict[Hashable, tuple[list[torch.Size], RaggedAxes]]
"""By the ranks of the inputs: their first shapes, and the axes that have varied since."""


class BatchResult(NamedTuple):
    parts: list[GroupOutput]
    inputs: BatchInputs
    items: ItemCount


class Runner:
    def __init__(self, model: nn.Module, strict: bool, route: RouteName = "fastest") -> None:
        self.model, self.strict, self.route = model, strict, route
        self.estimate = Estimate()
        self.fallbacks: tuple[str, ...] = ()
        self.lowerings = 0
        self.seen: SeenAxes = {}
        self._reported: set[str] = set()

    def run(
        self, inputs: BatchInputs, *, compiled: bool, needs_axes: bool
    ) -> Generator[Job, Any, BatchResult]:
        self.fallbacks = ()
        call = BatchCall(self.model, inputs, self._ragged(inputs), "padded" if is_traced() else self.route)
        parts = yield from call.run(compiled=compiled)
        self.estimate = call.trace.graph.estimate
        self.lowerings += call.trace.lowerings
        self._report(call.trace.notes)
        if needs_axes and any(part.axes is None for part in parts):
            find_axes(parts, self.model, inputs, may_run=not call.trace.has_batch_norm)
        return BatchResult(parts, inputs, call.count)

    def _ragged(self, inputs: BatchInputs) -> RaggedAxes:
        """The axes whose padded lengths have differed between calls, and those that earlier calls found ragged."""
        shapes = [tensor.shape[1:] for tensor in inputs.tensors]
        first, ragged = self.seen.setdefault(tuple(map(len, shapes)), (shapes, set()))
        for index, (shape, other) in enumerate(zip(shapes, first)):
            ragged.update((index, axis) for axis in range(len(shape)) if shape[axis] != other[axis])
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
    modules, reason, operation = note
    # A module that the model makes on the way has no name, so the nearest one around it stands in.
    named = [module for module in modules if names.get(id(module))]
    module = (named or modules)[-1] if modules else None
    name = "" if module is None else names.get(id(module), type(module).__name__)
    if operation:
        return f"{operation} in {name!r} {reason}" if name else f"{operation} {reason}"
    return f"{name!r} ({type(module).__name__}) {reason}" if name else f"the model {reason}"


def _caller_stack_level() -> int:
    """The stack level of the first frame outside this library and PyTorch."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(
        (level for level, name in enumerate(names, 1) if not name.startswith(("anybatch.", "torch."))), 1
    )


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def run_jobs(start: Callable[[], Generator[Job, Any, Any]], wrap: Callable[[Any], Any] | None) -> Any:
    """Call the programs that a run yields. Under `torch.compile`, they are all that gets compiled."""
    run = _uncompiled(start)
    done, value = _uncompiled(_advance, run.send, None)
    while not done:
        try:
            reply, result = run.send, (value[0] if wrap is None else wrap(value[0]))(*value[1])
        except Exception as error:
            reply, result = run.throw, error
        done, value = _uncompiled(_advance, reply, result)
    return value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _advance(reply: Callable[[Any], Job], result: list[Tensor] | Exception | None) -> tuple[bool, Any]:
    try:
        return False, reply(result)
    except StopIteration as stop:
        return True, stop.value
