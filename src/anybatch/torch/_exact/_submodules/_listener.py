"""Following the model into its submodules and out again. Samples that took different paths can meet at each exit."""

import torch
from torch import Tensor, nn

from anybatch._core import BatchError, Tree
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
    """Called by `_hooks` for every module that the model calls."""

    def __init__(self, trace: TorchTrace, reader: TorchReader) -> None:
        self._trace = trace
        self._reader = reader
        self.reruns_modules = True
        """False once a submodule has turned out to keep state. The whole model then runs for each group."""

    def enter(self, module: nn.Module, args: tuple[Tree, ...]) -> None:
        trace = self._trace
        if isinstance(module, nn.SyncBatchNorm) and module.training and _world_size() > 1:
            trace.stop(BatchError(_NO_SYNC_BATCH_NORM))
        if not trace.paused:
            module_run = trace.begin(module, trace.module_stack[-1].scope.rows)
            if len(args) != 1 or type(args[0]) is not Tensor:
                module_run.contents = contents_of(args)
        elif trace.plain_module is not None and module.training and is_batch_norm(module):
            trace.refuse_batch_norm(*trace.plain_module)

    def leave(self, module: nn.Module, args: tuple[Tree, ...], kwargs: dict[str, Tree], output: Tree) -> Tree:
        """The output that the caller should get, or None for the module's own."""
        trace = self._trace
        if trace.paused or trace.stopped is not None:
            return None
        module_run = trace.module_stack[-1]
        if module_run.module is not module:
            # The module has caught an error of one inside it, whose run is still open.
            module_run = next(run for run in reversed(trace.module_stack) if run.module is module)
            trace.unwind(module_run)
        self._reader.real_tensor_fallback.look_for_custom_functions(output)
        is_incomplete = module_run.scope.rows != module_run.rows or module_run.fallback_reason is not None
        if is_incomplete and self._should_rerun(module_run):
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

    def keep_buffer(self, value: Tensor | None) -> Tensor | None:
        """The real tensor to store in a buffer. One sample hands such state to the next, so they run in turn."""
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
        callers = self._trace.module_stack[:-1]
        if not self.reruns_modules or any(caller.fallback_reason for caller in callers):
            return False
        # The bottom of the stack is the run that `BatchCall` began, and the model itself is next.
        is_submodule = len(callers) > 1
        if is_submodule:
            return True
        # The model runs again from the top with fresh arguments, unless its runs may be merged into one.
        only_needs_numbers = set(module_run.reasons) == {NEEDS_NUMBER}
        return only_needs_numbers and not (module_run.fallback_reason or self._trace.has_batch_norm)


def _world_size() -> int:
    started = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if started else 1
