"""Reads every sample once, and keeps a few bytes about each of its fields.

_scan       the loop over a dataset or a stream; `_processes` spreads it over workers
_inspect    `SampleInspector` walks one sample. It asks these modules about a value:
  _roles      is it an image, a mask or boxes?
  _masks      does this mask hold classes, noise, or nothing?
  _boxes      are these boxes possible?
  _sparse     is it a sparse tensor?
_log        `ScanLog`, in which the inspector writes
_field      `ScannedField`, one field of the log as arrays over the dataset, for the checks
_pixels     a small colour copy of an image
"""

from anybatch._doctor._scanning._field import ScannedField
from anybatch._doctor._scanning._inspect import SampleInspector, layout_at
from anybatch._doctor._scanning._log import CONTAINER_KINDS, MOST_EXAMPLES, ValueForm
from anybatch._doctor._scanning._masks import WHITE, MaskContent, channels_agree
from anybatch._doctor._scanning._pixels import THUMBNAIL_SIDE, small_rgb
from anybatch._doctor._scanning._roles import spatial_axes
from anybatch._doctor._scanning._scan import STREAM_SAMPLES, STREAM_SECONDS, ScanResult, scan

__all__ = [
    "CONTAINER_KINDS",
    "MOST_EXAMPLES",
    "STREAM_SAMPLES",
    "STREAM_SECONDS",
    "THUMBNAIL_SIDE",
    "WHITE",
    "MaskContent",
    "SampleInspector",
    "ScanResult",
    "ScannedField",
    "ValueForm",
    "channels_agree",
    "layout_at",
    "scan",
    "small_rgb",
    "spatial_axes",
]
