"""x"""

from anybatch.torch._exact._tracing._errors import (
    FallbackNote,
    NeedsPlainCalls,
    RestartModel,
    batch_norm_error,
    clear_frames,
    has_training_batch_norm,
)
from anybatch.torch._exact._tracing._module_state import ModuleState, are_same, contents_of
from anybatch.torch._exact._tracing._queue import SampleQueue
from anybatch.torch._exact._tracing._randomness import random_state_restored
from anybatch.torch._exact._tracing._trace import BEFORE_THE_CALL, DEAD, ModuleRun, TorchTrace, live_stand_ins

__all__ = [
    "BEFORE_THE_CALL",
    "DEAD",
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
]
