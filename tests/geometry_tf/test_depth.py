"""Tensors of more than 8 bits, eager and in a graph."""

import re

import numpy as np
import pytest

from anybatch import BatchError
from anybatch.geometry import Resize
from tests.support import need

tf = need("tensorflow")


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "uint32", "int64"])
def test_the_ends_of_the_range_do_not_wrap_around(dtype, interpolation):
    limits = np.iinfo(dtype)
    values = np.array([[limits.min, limits.max, 2049]], dtype).repeat(4, 1).repeat(8, 0)[..., None]
    resize = Resize(canvas=(24, 24), masks="label", mask_fill=32_767, interpolation=interpolation)
    floats = resize({"image": tf.constant(values, tf.float64), "label": values})
    expected = floats["image"].numpy().clip(limits.min, limits.max)
    spec = tf.TensorSpec([None, None, 1], dtype)
    for run in resize, tf.function(resize, input_signature=[{"image": spec, "label": spec}]):
        out = run({"image": tf.constant(values), "label": tf.constant(values)})
        assert out["image"].dtype == dtype
        np.testing.assert_allclose(out["image"].numpy().astype(np.float64), expected, atol=0.51, rtol=1e-6)
        assert np.array_equal(out["label"], floats["label"])


def test_the_fix_for_an_unknown_rank_keeps_16_bits_and_one_channel():
    values = np.full((4, 6, 1), 40_001, np.uint16)
    files, resize = tf.data.Dataset.from_tensors(tf.io.encode_png(values)), Resize(image="", short=8)
    unknown = files.map(lambda data: tf.io.decode_image(data, dtype=tf.uint16))
    with pytest.raises(BatchError) as caught:
        unknown.map(resize)
    options, _, call = re.findall("`(.*?)`", str(caught.value))
    added = eval(f"dict({options})", {"CHANNELS": 1})
    mended = files.map(lambda data: tf.io.decode_image(data, dtype=tf.uint16, **added))
    declared = unknown.map(
        tf.autograph.experimental.do_not_convert(eval(f"lambda image: {call}", {"tf": tf, "CHANNELS": 1}))
    )
    for images in mended, declared:
        assert np.array_equal(next(iter(images.map(resize))), np.full((8, 12, 1), 40_001))
