import pytest

from tests.support import run_python
from tests.tensorflow_exact.checks import THOROUGH

# Devices can only be split before TensorFlow starts, so this needs a process of its own.
SCRIPT = """
import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

from anybatch.tensorflow import exact
from tests.tensorflow_exact import test_keras as cases
from tests.tensorflow_exact.checks import assert_close

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model, _ = cases.segmenters()
    fast = exact(model)
_, twin = cases.segmenters()
twin.set_weights(model.get_weights())
# One replica gets four samples, and the other one sample and three filler rows.
dataset = cases.batches(cases.PIXELS, 8, max_shapes=1)
history = fast.fit(dataset, verbose=0, shuffle=False).history
assert_close(history["loss"], [cases.step_on_the_mean_loss(twin, cases.PIXELS)])
for ours, theirs in zip(model.get_weights(), twin.get_weights()):
    assert_close(ours, theirs)
assert fast.predict(dataset, verbose=0).shape[0] == 5

# The last batch has one sample, so one replica gets no row.
dataset = cases.batches(cases.PIXELS, 4)
expected = exact(twin).evaluate(cases.batches(cases.PIXELS, 4), verbose=0)
assert_close(fast.evaluate(dataset, verbose=0), expected)
assert fast.predict(dataset, verbose=0).shape[0] == 5
fast.fit(dataset, verbose=0, shuffle=False)
exact(twin).fit(dataset, verbose=0, shuffle=False)
for ours, theirs in zip(model.get_weights(), twin.get_weights()):
    assert_close(ours, theirs)
"""


@pytest.mark.skipif(not THOROUGH, reason="it starts TensorFlow again; set ANYBATCH_THOROUGH=1")
def test_replicas_with_different_numbers_of_real_samples_take_the_step_of_one_device():
    run_python(["-c", SCRIPT], timeout=300)
