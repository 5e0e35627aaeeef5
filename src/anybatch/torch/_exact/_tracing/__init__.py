"""The state of one call, which every other part of the package reads and updates.

_trace          `TorchTrace`: the current samples, the running modules, the graph, and when the graph runs
_queue          which samples to run next, after some have taken another path
_errors         the exceptions that end a run, and the notes that become `fallbacks`
_randomness     keeps random numbers right, although dropout is deferred
_module_state   detects whether a module has changed its own state
"""

from anybatch.torch._exact._tracing._errors import (
    FallbackNote,
    NeedsPlainCalls,
    RestartModel,
    batch_norm_error,
    clear_frames,
    has_training_batch_norm,
)
from anybatch.torch._exact._tracing._module_state import ModuleState, are_same, contents_of
from anybatch.torch._exact._tracing._queue import SampleQueue, union_of_rows
from anybatch.torch._exact._tracing._randomness import DrawReport, random_state_restored
from anybatch.torch._exact._tracing._trace import (
    BEFORE_THE_CALL,
    DEAD_REFERENCE,
    ModuleRun,
    TorchTrace,
    live_stand_ins,
)

__all__ = [
    "BEFORE_THE_CALL",
    "DEAD_REFERENCE",
    "DrawReport",
    "FallbackNote",
    "ModuleRun",
    "ModuleState",
    "NeedsPlainCalls",
    "RestartModel",
    "SampleQueue",
    "TorchTrace",
    "are_same",
    "batch_norm_error",
    "clear_frames",
    "contents_of",
    "has_training_batch_norm",
    "live_stand_ins",
    "random_state_restored",
    "union_of_rows",
]
