"""Finds a dataset's transforms (`_pipeline`), and watches a sample go through them (`_trace`)."""

from anybatch._doctor._transforms._pipeline import TransformPipeline, TransformStep
from anybatch._doctor._transforms._trace import (
    TransformCall,
    find_random_step,
    height_and_width,
    last_resize,
    trace_transforms,
)

__all__ = [
    "TransformCall",
    "TransformPipeline",
    "TransformStep",
    "find_random_step",
    "height_and_width",
    "last_resize",
    "trace_transforms",
]
