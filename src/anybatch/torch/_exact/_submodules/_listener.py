"""Following the model into its submodules and out again, which is where samples that went apart can meet."""

from typing import Any

import torch
from torch import Tensor, nn

from anybatch._core import BatchError
from anybatch._exact import batch_axis
from anybatch.torch._exact._internals import is_batch_norm
from anybatch.torch._exact._reader import PerSampleCalls, TorchReader
from anybatch.torch._exact._stand_ins import NEEDS_NUMBER, alias_of
from anybatch.torch._exact._submodules._rerun import SubmoduleRerun
from anybatch.torch._exact._tracing import BEFORE_THE_CALL, ModuleRun, TorchTrace, contents_of

_NO_SYNC_BATCH_NORM = (
    "exact cannot train SyncBatchNorm: the ranks would wait for each other at different steps.\n"
    "Leave out convert_sync_batchnorm; plain BatchNorm then sees each rank's own batch."
)


class ModuleListener:
    """Is told of every module that the model calls."""

    def __init__(self, trace: TorchTrace, reader: TorchReader) -> None:
        self._trace, self._reader = trace, reader
        self.reruns_modules = True

    def enter(self, module: nn.Module, args: Any) -> None:
        trace = self._trace
        if isinstance(module, nn.SyncBatchNorm) and module.training and _ranks() > 1:
            trace.stop(BatchError(_NO_SYNC_BATCH_NORM))
        if not trace.paused:
            module_run = trace.begin(module, trace.module_stack[-1].scope.rows)
            if len(args) != 1 or type(args[0]) is not Tensor:
                module_run.contents = contents_of(args)
        elif trace.plain_module is not None and module.training and is_batch_norm(module):
            trace.refuse_batch_norm(*trace.plain_module)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """The output to go on with, or None for the module's own."""
        trace = self._trace
        if trace.paused or trace.stopped is not None:
            return None
        module_run = trace.module_stack[-1]
        if module_run.module is not module:
            # The module has caught an error of one inside it.
            module_run = next(
                module_run for module_run in reversed(trace.module_stack) if module_run.module is module
            )
            trace.unwind(module_run)
        self._reader.real_tensor_fallback.look_for_custom_functions(output)
        if (
            module_run.scope.rows != module_run.rows or module_run.fallback_reason is not None
        ) and self._should_rerun(module_run):
            with trace.pausing():
                try:
                    rerun = SubmoduleRerun(trace, self._reader, (args, kwargs))
                    if rerun.has_no_side_effects(output):
                        self._reader.invalidate_recording()
                        return rerun.output_for_all(output)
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
            calls = PerSampleCalls(trace, self._reader.shared, ((value,), {}))
            calls.loop(lambda tensor: tensor)
        real: Tensor = calls.outputs[0]
        return real

    def _should_rerun(self, module_run: ModuleRun) -> bool:
        module_stack = self._trace.module_stack
        if not self.reruns_modules or any(outer.fallback_reason for outer in module_stack[:-1]):
            return False
        if len(module_stack) > 2:
            return True
        # The model itself runs again from the top, with fresh arguments, unless its runs may become one again.
        return set(module_run.reasons) == {NEEDS_NUMBER} and not (
            module_run.fallback_reason or self._trace.has_batch_norm
        )


def _ranks() -> int:
    started = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if started else 1
