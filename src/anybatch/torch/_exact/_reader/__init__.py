"""The reader: it intercepts each PyTorch call of the model, and gives the model stand-ins for the results.

    _dispatch        `TorchReader`, the `TorchFunctionMode` that decides how each call is handled
    _function_info   what is known of a function from its name: whether it writes, draws or reads values
    _intercepted     one call, split into its tensors and a cache key for the other arguments

A call then goes to one of these:

    _shared          no stand-in is among its arguments, so it runs at once
    _by_rule         it has a rule, so it joins the graph. `_plans` lowers it, and caches the result
    _no_rule         it has none, or Python needs its values, so `_per_sample` runs it for each sample
    _real_tensors    it needs a real tensor, so the module around it falls back to plain calls

These keep several runs of the model's Python consistent, when samples have taken different paths:

    _batch_norm      BatchNorm's statistics stay those of the whole batch
    _scalar_draws    a random choice in Python is made once for the batch
    _recording       runs that differ only in numbers are recorded, and replayed as one
"""

from anybatch.torch._exact._reader._dispatch import TorchReader
from anybatch.torch._exact._reader._per_sample import PerSampleCalls
from anybatch.torch._exact._reader._recording import MergedRecording, Recording, recordings_agree
from anybatch.torch._exact._reader._scalar_draws import share_draws
from anybatch.torch._exact._reader._shared import NOT_FROM_DATA, SharedTensors

__all__ = [
    "NOT_FROM_DATA",
    "MergedRecording",
    "PerSampleCalls",
    "Recording",
    "SharedTensors",
    "TorchReader",
    "recordings_agree",
    "share_draws",
]
