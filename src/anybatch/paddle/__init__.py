"""anybatch for Paddle: a loader that pads, plans and never hangs, and padded batches with exact results."""

from anybatch._core import import_optional

import_optional("paddle")

from anybatch.paddle._check_padding import check_padding  # noqa: E402
from anybatch.paddle._exact_layer import ExactLayer, exact  # noqa: E402
from anybatch.paddle._loader import DataLoader, Padded  # noqa: E402
from anybatch.paddle._predict import predict  # noqa: E402

__all__ = ["DataLoader", "ExactLayer", "Padded", "check_padding", "exact", "predict"]
