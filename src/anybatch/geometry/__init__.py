"""Resizing without distortion, and mapping a model's results back to each original image."""

from anybatch.geometry._coco import from_coco
from anybatch.geometry._resize import Resize
from anybatch.geometry._restore import renormalize, restore
from anybatch.geometry._rule import resized_size

__all__ = ["Resize", "from_coco", "renormalize", "resized_size", "restore"]
