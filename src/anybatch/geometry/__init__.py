"""Resizing without distortion, and mapping a model's results back to each original image."""

from anybatch.geometry._coco import from_coco
from anybatch.geometry._resize import Resize
from anybatch.geometry._restore import renormalize, restore
from anybatch.geometry._rule import resized_size
from anybatch.geometry._segmentation import decode_run_lengths as decode_run_lengths  # For the doctor.

__all__ = ["Resize", "from_coco", "renormalize", "resized_size", "restore"]
