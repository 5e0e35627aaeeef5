"""What all four loaders share: from options to a sampler and a collator, the ranks, the order, and resuming.

When a loader is built:

    _options          checks its options, and gathers them in a `LoaderRequest`
    _planning         probes the dataset, finds the sizes, and chooses how to load
    _planned_fields   finds the fields and axes that the sizes describe
    _fitting          makes the collator pad and pack as the planner has counted
    _fillers          decides on filler rows, for TensorFlow and JAX

In each epoch:

    _epochs/          chooses the epoch and its seed, and counts the batches received
    _state            is the format in which that position is saved
    _ranks/           finds this process's share, and checks that the ranks agree
    _sampler          yields batches of indices: the public `BatchSampler`
    _regroup          groups loaded samples instead, if their sizes cannot be known beforehand
    _streams          counts and peeks at iterable datasets
    _steps            loads any batch by epoch and step, for TensorFlow and JAX

For each batch:

    _caller           passes the dataset indices and an allocator through the user's `collate_fn`
    _collate_fn       receives them: the public `Collate`

`_foreign/` works out the same things under loaders and trainers that we do not own.

To add a planning option, add it to `_plan.PlanOptions`, to `BatchSampler`, and to each loader's signature, docstring
and `options`. If it changes the batches, add it to `_state.plan_identity`, in such a way that old states still load.
"""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports

if TYPE_CHECKING:
    from anybatch._loader._caller import (
        CollateFn,
        Fetched,
        Indices,
        as_indices,
        call_collate_fn,
        private_memory,
    )
    from anybatch._loader._collate_fn import Collate, collate, collate_under_stock_loader
    from anybatch._loader._epochs import AccelerateEpochs, BatchCounter, Pass, Progress, Share
    from anybatch._loader._fillers import (
        RESUME_WITH_FILLERS,
        checked_fillers,
        decide_fillers,
        warn_of_cost_without_fillers,
    )
    from anybatch._loader._fitting import with_layouts
    from anybatch._loader._foreign import (
        cannot_share_stream,
        find_accelerate_call,
        find_torch_fetch,
        guard_stock_loader,
        refuse_gathered_evaluation,
    )
    from anybatch._loader._options import (
        LoaderRequest,
        given_options,
        has_own_collator_options,
        suggests_option_names,
        wants_plan,
        warn_of_stock_order,
    )
    from anybatch._loader._planning import LoadingSetup, plan_loading, prepare_loading, probe_dataset
    from anybatch._loader._ranks import Ranks, RankSource
    from anybatch._loader._regroup import Regroup
    from anybatch._loader._sampler import BatchSampler
    from anybatch._loader._steps import BatchSource
    from anybatch._loader._streams import chunk_stream, count_batches, is_stream

__all__ = [
    "RESUME_WITH_FILLERS",
    "AccelerateEpochs",
    "BatchCounter",
    "BatchSampler",
    "BatchSource",
    "Collate",
    "CollateFn",
    "Fetched",
    "Indices",
    "LoaderRequest",
    "LoadingSetup",
    "Pass",
    "Progress",
    "RankSource",
    "Ranks",
    "Regroup",
    "Share",
    "as_indices",
    "call_collate_fn",
    "cannot_share_stream",
    "checked_fillers",
    "chunk_stream",
    "collate",
    "collate_under_stock_loader",
    "count_batches",
    "decide_fillers",
    "find_accelerate_call",
    "find_torch_fetch",
    "given_options",
    "guard_stock_loader",
    "has_own_collator_options",
    "is_stream",
    "plan_loading",
    "prepare_loading",
    "private_memory",
    "probe_dataset",
    "refuse_gathered_evaluation",
    "suggests_option_names",
    "wants_plan",
    "warn_of_cost_without_fillers",
    "warn_of_stock_order",
    "with_layouts",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_caller": "CollateFn Fetched Indices as_indices call_collate_fn private_memory",
            "_collate_fn": "Collate collate collate_under_stock_loader",
            "_epochs": "AccelerateEpochs BatchCounter Pass Progress Share",
            "_fillers": "RESUME_WITH_FILLERS checked_fillers decide_fillers warn_of_cost_without_fillers",
            "_fitting": "with_layouts",
            "_foreign": "cannot_share_stream find_accelerate_call find_torch_fetch guard_stock_loader "
            "refuse_gathered_evaluation",
            "_options": "LoaderRequest given_options has_own_collator_options suggests_option_names wants_plan "
            "warn_of_stock_order",
            "_planning": "LoadingSetup plan_loading prepare_loading probe_dataset",
            "_ranks": "Ranks RankSource",
            "_regroup": "Regroup",
            "_sampler": "BatchSampler",
            "_steps": "BatchSource",
            "_streams": "chunk_stream count_batches is_stream",
        },
    )
