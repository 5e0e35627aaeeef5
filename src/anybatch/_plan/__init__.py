"""Grouping samples into batches from their sizes alone."""

from anybatch._plan._sampler import BatchSampler
from anybatch._plan._store import load_sizes, save_sizes
from anybatch._plan._stream import bucket

__all__ = ["BatchSampler", "bucket", "load_sizes", "save_sizes"]
