"""_scanning."""

from anybatch._doctor._scanning._field import ScannedField
from anybatch._doctor._scanning._inspect import SampleInspector, layout_at
from anybatch._doctor._scanning._log import CONTAINER_KINDS, MOST_EXAMPLES, MarkKey, ValueForm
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
    "MarkKey",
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
