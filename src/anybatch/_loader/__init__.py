"""What all four loaders share: from options to a sampler and a collator, the ranks, the order, and resuming."""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports

if TYPE_CHECKING:
    from anybatch._loader._arguments import (
        Planning,
        given_options,
        is_configured,
        suggests_option_names,
        wants_plan,
        warn_of_stock_order,
    )
    from anybatch._loader._caller import Fetched, Indices, as_indices, call_collate_fn, private_memory
    from anybatch._loader._collate_fn import Collate, collate, collate_under_stock_loader
    from anybatch._loader._fillers import (
        RESUME_WITH_FILLERS,
        checked_fillers,
        decide_fillers,
        warn_of_price,
    )
    from anybatch._loader._foreign._accelerate import EpochCounter, cannot_share_stream, find_prepared
    from anybatch._loader._foreign._paddle import guard_stock_loader
    from anybatch._loader._foreign._torch import find_fetch
    from anybatch._loader._foreign._transformers import refuse_gathered_evaluation
    from anybatch._loader._layouts import with_layouts
    from anybatch._loader._passes import Pass, Share
    from anybatch._loader._planning import Loading, Request, plan_loading, prepare_loading
    from anybatch._loader._progress import Progress
    from anybatch._loader._ranks import Ranks, RankSource
    from anybatch._loader._regroup import Regroup
    from anybatch._loader._sampler import BatchSampler
    from anybatch._loader._steps import Steps
    from anybatch._loader._streams import count_batches, is_stream

__all__ = [
    "RESUME_WITH_FILLERS",
    "BatchSampler",
    "Collate",
    "EpochCounter",
    "Fetched",
    "Indices",
    "Loading",
    "Pass",
    "Planning",
    "Progress",
    "RankSource",
    "Ranks",
    "Regroup",
    "Request",
    "Share",
    "Steps",
    "as_indices",
    "call_collate_fn",
    "cannot_share_stream",
    "checked_fillers",
    "collate",
    "collate_under_stock_loader",
    "count_batches",
    "decide_fillers",
    "find_fetch",
    "find_prepared",
    "given_options",
    "guard_stock_loader",
    "is_configured",
    "is_stream",
    "plan_loading",
    "prepare_loading",
    "private_memory",
    "refuse_gathered_evaluation",
    "suggests_option_names",
    "wants_plan",
    "warn_of_price",
    "warn_of_stock_order",
    "with_layouts",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_arguments": "Planning given_options is_configured suggests_option_names wants_plan warn_of_stock_order",
            "_caller": "Fetched Indices as_indices call_collate_fn private_memory",
            "_collate_fn": "Collate collate collate_under_stock_loader",
            "_fillers": "RESUME_WITH_FILLERS checked_fillers decide_fillers warn_of_price",
            "_foreign._accelerate": "EpochCounter cannot_share_stream find_prepared",
            "_foreign._paddle": "guard_stock_loader",
            "_foreign._torch": "find_fetch",
            "_foreign._transformers": "refuse_gathered_evaluation",
            "_layouts": "with_layouts",
            "_passes": "Pass Share",
            "_planning": "Loading Request plan_loading prepare_loading",
            "_progress": "Progress",
            "_ranks": "Ranks RankSource",
            "_regroup": "Regroup",
            "_sampler": "BatchSampler",
            "_steps": "Steps",
            "_streams": "count_batches is_stream",
        },
    )
