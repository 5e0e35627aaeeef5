"""anybatch for Paddle: a loader that pads, plans and never hangs, and padding for loaders you cannot reach."""

# Paddle 2.6 exports a zlib of its own. If it is the first to load the system's, the two mix and the next use crashes.
import zlib  # noqa: F401

from anybatch._errors import require

require("paddle", extra="paddle")

from anybatch.paddle._loader import DataLoader  # noqa: E402
from anybatch.paddle._padded import Padded  # noqa: E402

__all__ = ["DataLoader", "Padded"]
