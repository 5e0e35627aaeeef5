"""anybatch for TensorFlow: batching in `tf.data`, and exact results for padded batches."""

# `_batch` checks the options, and sends a `tf.data.Dataset` to `_graph` and any other dataset to `_python`. Those two
# share `_signature` (the static shape of a batch) and `_tf_data` (the private parts of `tf.data`).
# `_predict` and `_check_padding` build on `_exact`.

from typing import TYPE_CHECKING

from anybatch._core import import_optional, lazy_exports

import_optional("tensorflow")

from anybatch.tensorflow._batch import batch  # noqa: E402
from anybatch.tensorflow._check_padding import check_padding  # noqa: E402
from anybatch.tensorflow._exact import ExactModule, exact  # noqa: E402
from anybatch.tensorflow._predict import predict  # noqa: E402

if TYPE_CHECKING:
    from anybatch.tensorflow._exact import ExactModel

__all__ = ["ExactModel", "ExactModule", "batch", "check_padding", "exact", "predict"]

if not TYPE_CHECKING:
    # It is a Keras model, and Keras is imported only when it is used.
    __getattr__, __dir__ = lazy_exports(__name__, {"_exact": "ExactModel"})
