"""`ab.check_padding` on Paddle, Keras and JAX models. Each runs in a process of its own, as it would for a user."""

import importlib.util
import json

import pytest

from tests.support import missing, run_python

START = """
import json, numpy as np, anybatch as ab
rng = np.random.default_rng(0)
images = [rng.random((h, w, 3), "float32") for h, w in [(9, 14), (20, 11), (9, 14)]]
found = {}
def check(name, model, samples=images, **options):
    report = ab.check_padding(model, samples, **options)
    assert report.module is None and report.ok == (f"anybatch.{framework}.predict(" not in str(report))
    found[name] = report.cause
"""

PADDLE = """
framework = "paddle"
import paddle
from paddle import nn
paddle.seed(0)
conv = lambda channels: nn.Conv2D(channels, 4, 3, padding=1, data_format="NHWC", bias_attr=nn.initializer.Constant(1))
norm = nn.BatchNorm2D(4, data_format="NHWC")
check("clean", nn.Sequential(conv(3), norm, nn.Dropout()))
assert norm.training and not norm._mean.numpy().any()
check("border", nn.Sequential(conv(3), conv(4)), [paddle.to_tensor(image) for image in images])
check("pooled", nn.Sequential(conv(3), nn.AdaptiveAvgPool2D(1, data_format="NHWC")))
masked = lambda x, mask: ab.masked.mean(x, mask, axis=(1, 2))
check("masked", masked, [(x, np.ones(x.shape[:2], bool)) for x in images], framework="paddle")
"""

KERAS = """
import keras
from keras import layers
framework = keras.backend.backend()
keras.utils.set_random_seed(0)
conv = lambda: layers.Conv2D(4, 3, padding="same", bias_initializer="ones")
check("clean", keras.Sequential([conv(), layers.BatchNormalization(), layers.Dropout(0.5)]))
check("border", keras.Sequential([conv(), conv()]))
check("pooled", keras.Sequential([conv(), layers.GlobalAveragePooling2D()]))
ids, gain = keras.Input((None,), dtype="int32"), keras.Input((1,))
model = keras.Model([ids, gain], layers.GlobalAveragePooling1D()(layers.Embedding(9, 4, mask_zero=True)(ids)) * gain)
check("masked", model, [(np.arange(1, n, dtype="int32"), np.ones(1, "float32")) for n in (3, 8)])
"""

JAX = """
import jax, jax.numpy as jnp
framework = "jax"
kernel = jax.random.normal(jax.random.key(0), (3, 3, 3, 3))
conv = lambda x: 1 + jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
check("clean", jax.jit(conv))
check("border", jax.jit(lambda x: {"features": conv(conv(x))}), [jnp.asarray(image) for image in images])
check("pooled", jax.jit(lambda x: conv(x).mean((1, 2))), framework="jax")
masked = jax.jit(lambda x, mask: conv(x).mean((1, 2), where=mask[..., None]))
check("masked", masked, [{"x": x, "mask": np.ones(x.shape[:2], bool)} for x in images])
"""


@pytest.mark.parametrize(
    ("package", "code"), [("paddle", PADDLE), ("keras", KERAS), ("jax", JAX)], ids=["paddle", "keras", "jax"]
)
def test_leaks_and_their_causes_are_found_from_outputs(package, code):
    if importlib.util.find_spec(package) is None:
        missing(f"{package} is not installed")
    printed = run_python(["-c", f"{START}{code}print(json.dumps(found))"]).stdout
    expected = {"clean": None, "border": "content", "pooled": "amount", "masked": None}
    assert json.loads(printed.splitlines()[-1]) == expected
