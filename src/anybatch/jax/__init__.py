"""anybatch for JAX: batches of a few static shapes, on Grain, and models that ignore their padding."""

# `_grain` is the loader. `_predict` builds on `_exact`. `_check_padding` looks inside a model with `_intermediates`,
# and both of them know Flax, Equinox and Keras layers through `_layers`.

from anybatch._core import import_optional

import_optional("jax")
import_optional("grain")

from anybatch.jax._check_padding import check_padding  # noqa: E402
from anybatch.jax._exact import ExactFunction, exact  # noqa: E402
from anybatch.jax._grain import BatchDataset, BatchIterator, batch  # noqa: E402
from anybatch.jax._predict import predict  # noqa: E402

__all__ = ["BatchDataset", "BatchIterator", "ExactFunction", "batch", "check_padding", "exact", "predict"]
