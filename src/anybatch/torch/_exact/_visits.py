"""Following the model into its submodules and out again, which is where samples that went apart can meet."""

from typing import Any

import torch
from torch import Tensor, nn

from anybatch._core import BatchError
from anybatch._exact import batch_axis
from anybatch.torch._exact._aliases import alias_of
from anybatch.torch._exact._internals import is_batch_norm
from anybatch.torch._exact._module_state import contents_of
from anybatch.torch._exact._reader import Reader
from anybatch.torch._exact._reruns import Reruns
from anybatch.torch._exact._samples import PerSample
from anybatch.torch._exact._size_stand_ins import NEEDS_NUMBER
from anybatch.torch._exact._trace import BEFORE_THE_CALL, Trace, Visit

_NO_SYNC_BATCH_NORM = (
    "exact cannot train SyncBatchNorm: the ranks would wait for each other at different steps.\n"
    "Leave out convert_sync_batchnorm; plain BatchNorm then sees each rank's own batch."
)


class Listener:
    """Is told of every module that the model calls."""

    def __init__(self, trace: Trace, reader: Reader) -> None:
        self._trace, self._reader = trace, reader
        self.reruns_modules = True

    def enter(self, module: nn.Module, args: Any) -> None:
        trace = self._trace
        if isinstance(module, nn.SyncBatchNorm) and module.training and _ranks() > 1:
            trace.stop(BatchError(_NO_SYNC_BATCH_NORM))
        if not trace.paused:
            visit = trace.begin(module, trace.visits[-1].scope.rows)
            if len(args) != 1 or type(args[0]) is not Tensor:
                visit.contents = contents_of(args)
        elif trace.plain is not None and module.training and is_batch_norm(module):
            trace.refuse_batch_norm(*trace.plain)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """The output to go on with, or None for the module's own."""
        trace = self._trace
        if trace.paused or trace.stopped is not None:
            return None
        visit = trace.visits[-1]
        if visit.module is not module:
            # The module has caught an error of one inside it.
            visit = next(visit for visit in reversed(trace.visits) if visit.module is module)
            trace.unwind(visit)
        self._reader.escapes.look_for_custom_functions(output)
        if (visit.scope.rows != visit.rows or visit.escape is not None) and self._should_rerun(visit):
            with trace.pausing():
                try:
                    reruns = Reruns(trace, self._reader, (args, kwargs))
                    if reruns.can_follow(output):
                        self._reader.spoil_script()
                        return reruns.output_for_all(output)
                except Exception as error:
                    trace.stop(error)
        trace.end()
        return None

    def keep_buffer(self, value: Any) -> Tensor | None:
        """A buffer is state that one sample hands to the next, so they go one at a time and it stays real."""
        trace = self._trace
        alias = alias_of(value, trace) if isinstance(value, Tensor) and not trace.paused else None
        if alias is None or alias.variable.origin is not None:
            return None
        if batch_axis(alias.variable.spec.shape) is not None:
            return None
        with trace.pausing():
            trace.isolate(BEFORE_THE_CALL, "stores a sample's values in a buffer")
            calls = PerSample(trace, self._reader.shared, ((value,), {}))
            calls.loop(lambda tensor: tensor)
        real: Tensor = calls.outputs[0]
        return real

    def _should_rerun(self, visit: Visit) -> bool:
        visits = self._trace.visits
        if not self.reruns_modules or any(outer.escape for outer in visits[:-1]):
            return False
        if len(visits) > 2:
            return True
        # The model itself runs again from the top, with fresh arguments, unless its runs may become one again.
        return set(visit.reasons) == {NEEDS_NUMBER} and not (visit.escape or self._trace.has_batch_norm)


def _ranks() -> int:
    started = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if started else 1
