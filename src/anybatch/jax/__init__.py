"""anybatch for JAX: batches of a few static shapes, on Grain."""

from anybatch._errors import require

require("jax", extra="jax")
require("grain", extra="jax")

from anybatch.jax._batch import batch  # noqa: E402

__all__ = ["batch"]
