"""The options of `anybatch run` and `anybatch.patch`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anybatch._collate import Layout


@dataclass(frozen=True)
class PatchOptions:
    """See `anybatch.patch`. From the command line, `layouts` is the source of a dict."""

    layouts: Mapping[Any, Layout] | str | None = None
    fill: float | Sequence[float] | str | None = None
    bucket: bool = False
    multiple_of: int | None = None
    eval_batch_size: int | None = None
    calibration_size: Sequence[int] | None = None

    def read_layouts(self) -> dict[Any, Layout]:
        from anybatch._patching._layouts import parse_layouts

        if isinstance(self.layouts, str):
            return parse_layouts(self.layouts)
        return dict(self.layouts or {})
