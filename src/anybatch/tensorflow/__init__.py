"""anybatch for TensorFlow: batching in `tf.data`."""

from anybatch._errors import require

require("tensorflow", extra="tensorflow")

from anybatch.tensorflow._batch import batch  # noqa: E402

__all__ = ["batch"]
