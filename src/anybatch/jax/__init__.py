"""anybatch for JAX: batches of a few static shapes, on Grain, and models that ignore their padding."""

from anybatch._core import import_optional

import_optional("jax")
import_optional("grain")

from anybatch.jax._batch import batch  # noqa: E402
from anybatch.jax._check_padding import check_padding  # noqa: E402
from anybatch.jax._exact import ExactFunction, exact  # noqa: E402
from anybatch.jax._predict import predict  # noqa: E402

__all__ = ["ExactFunction", "batch", "check_padding", "exact", "predict"]
