"""anybatch for TensorFlow: batching in `tf.data`, and exact results for padded batches."""

from anybatch._core import import_optional

import_optional("tensorflow")

from anybatch.tensorflow._batch import batch  # noqa: E402
from anybatch.tensorflow._check_padding import check_padding  # noqa: E402
from anybatch.tensorflow._exact import exact  # noqa: E402
from anybatch.tensorflow._predict import predict  # noqa: E402

__all__ = ["batch", "check_padding", "exact", "predict"]
