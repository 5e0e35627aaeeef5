"""Resizing images."""

import tensorflow as tf

from anybatch._exact import rules
from anybatch.tensorflow._exact._walk import Computed, GraphOp, reads


@reads("ResizeBilinear ResizeNearestNeighbor ResizeBicubic")
def resize(operation: GraphOp) -> Computed:
    builder = operation.builder
    x = operation.tensor(0)
    dtype = operation.dtype
    corners = operation.attribute("align_corners")
    centres = operation.attribute("half_pixel_centers")
    if operation.op.type == "ResizeNearestNeighbor":
        method = "nearest-exact" if centres else "nearest"
    elif operation.op.type == "ResizeBilinear":
        method = "linear" if centres else "linear-asymmetric"
    else:
        operation.require(centres)
        method = "keys-cubic"
    if x.dtype != dtype:
        x = builder.pointwise("cast", lambda x: tf.cast(x, dtype), [x], dtype)
    options = {"factors": [None, None], "method": method, "align_corners": corners, "antialias": False}
    return builder.apply(rules.resample, x, operation.lengths(1), first=1, **options)
