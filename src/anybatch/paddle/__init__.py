"""anybatch for Paddle: a loader that pads, plans and never hangs, and padding for loaders you cannot reach."""

from anybatch._errors import require

require("paddle", extra="paddle")

from anybatch.paddle._loader import DataLoader  # noqa: E402
from anybatch.paddle._padded import Padded  # noqa: E402

__all__ = ["DataLoader", "Padded"]
