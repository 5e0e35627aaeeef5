"""x"""

from anybatch.torch._exact._reader._dispatch import TorchReader
from anybatch.torch._exact._reader._per_sample import PerSampleCalls
from anybatch.torch._exact._reader._recording import MergedRecording, Recording, recordings_agree
from anybatch.torch._exact._reader._scalar_draws import share_draws
from anybatch.torch._exact._reader._shared import SharedTensors

__all__ = [
    "MergedRecording",
    "PerSampleCalls",
    "Recording",
    "SharedTensors",
    "TorchReader",
    "recordings_agree",
    "share_draws",
]
