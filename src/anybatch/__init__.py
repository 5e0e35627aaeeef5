"""Batch samples of any shape in PyTorch, Paddle, TensorFlow and JAX."""

# Paddle 2.6 exports a zlib of its own. If it is the first to load the system's, the two mix and the next use crashes.
import zlib  # noqa: F401
from typing import TYPE_CHECKING

from anybatch._core import BatchError, BatchWarning, Filler, Shapes, lazy_exports

if TYPE_CHECKING:
    from anybatch import masked
    from anybatch._check_padding import Leak, check_padding
    from anybatch._collate import (
        Drop,
        Fields,
        Flatten,
        Keep,
        Nested,
        Pack,
        Pad,
        Stack,
        mask,
        uncollate,
    )
    from anybatch._doctor import Cost, FieldSummary, Finding, Report, Skipped
    from anybatch._exact import PredictReport
    from anybatch._loader import BatchSampler, Collate, collate
    from anybatch._plan import Stats, StreamBuckets, bucket
    from anybatch._run import Patch, patch
    from anybatch._sizes import find_sizes, load_sizes, save_sizes
    from anybatch._toolkits import doctor

__version__ = "0.1.0"

__all__ = [
    "BatchError",
    "BatchSampler",
    "BatchWarning",
    "Collate",
    "Cost",
    "Drop",
    "FieldSummary",
    "Fields",
    "Filler",
    "Finding",
    "Flatten",
    "Keep",
    "Leak",
    "Nested",
    "Pack",
    "Pad",
    "Patch",
    "PredictReport",
    "Report",
    "Shapes",
    "Skipped",
    "Stack",
    "Stats",
    "StreamBuckets",
    "bucket",
    "check_padding",
    "collate",
    "doctor",
    "find_sizes",
    "load_sizes",
    "mask",
    "masked",
    "patch",
    "save_sizes",
    "uncollate",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_collate": "Drop Fields Flatten Keep Nested Pack Pad Stack mask uncollate",
            "_loader": "BatchSampler Collate collate",
            "_plan": "Stats StreamBuckets bucket",
            "_doctor": "Cost FieldSummary Finding Report Skipped",
            "_exact": "PredictReport",
            "_sizes": "find_sizes load_sizes save_sizes",
            "_toolkits": "doctor",
            "_check_padding": "Leak check_padding",
            "_run": "Patch patch",
        },
        submodules="masked geometry torch paddle tensorflow jax",
    )
