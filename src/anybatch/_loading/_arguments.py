"""What the loaders' arguments mean, in every framework."""

import warnings
from collections.abc import Mapping
from typing import Any

from anybatch._collate import Collate
from anybatch._errors import BatchWarning


def is_configured(own: Collate, collate_fn: object) -> bool:
    """Whether the loader's `own` collator was given options. With a `collate_fn` they would be ignored."""
    configured = repr(own) != "Collate()"
    if configured and collate_fn is not None:
        raise ValueError(
            "layouts, fill, with_sizes, real and skip_none cannot go with collate_fn, which replaces the "
            f"collator that they configure. Pass this as collate_fn, or call it from yours:\n  anybatch.{own!r}"
        )
    return configured


def any_may_meet(options: Mapping[str, Any], *, batch_size: int | None, shuffle: bool | None) -> bool:
    """Whether any two samples may share a batch under these planning options."""
    several = options.get("budget") is not None or (batch_size or 0) > 1
    return bool(shuffle) and several and options.get("mixing") != 0 and options.get("pack") is None


def warn_of_stock_order() -> None:
    """For `load_state_dict` on a loader that has no plan."""
    message = "Batches in the stock order resume at the start of an epoch. Only planned ones resume exactly."
    warnings.warn(message, BatchWarning, stacklevel=3)
