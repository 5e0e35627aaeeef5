"""The calls that are running in this thread."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def running_methods(package: str) -> Iterator[tuple[str, Any]]:
    """The name and the `self` of each running function of a package or module, innermost first."""
    if package not in sys.modules:
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module == package or module.startswith(f"{package}."):
            yield frame.f_code.co_name, frame.f_locals.get("self")
        frame = frame.f_back
