"""What Accelerate is doing with our sampler (accelerate 1.16; tests/trainers).

`prepare` builds a loader of its own around the batch sampler, and passes the sampler nothing about it:

    DataLoaderShard          calls set_epoch with its own count of finished passes
      SkipBatchSampler       only after skip_first_batches
        BatchSamplerShard    only on several ranks; keeps one batch in every `num_processes`
          any wrapper of the user's
            our sampler

Our sampler yields one rank's share, so `BatchSamplerShard` would drop most of it. The sampler therefore looks
for these classes on the call stack. If it finds none it behaves as it does alone, and `world_size=1` leaves
the sharding to Accelerate.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from anybatch._loader._foreign._stack import running_methods

if TYPE_CHECKING:
    from accelerate.data_loader import BatchSamplerShard, DataLoaderAdapter


@dataclass
class AccelerateCall:
    """The parts of Accelerate's loader that are on the call stack."""

    loader: DataLoaderAdapter | None = None
    shard: BatchSamplerShard | None = None
    """Present only if it divides the batches among several ranks."""
    epoch: int | None = None
    """The loader's own epoch, if it is beginning a pass."""
    read_ahead: int = 0
    """How many more batches the loader draws than the training loop has received."""
    skips_batches: bool = False
    dispatches_batches: bool = False
    asks_for_length: bool = False

    def discard_early_pass(self) -> None:
        """With `use_stateful_dataloader`, `prepare` has begun a pass in epoch 0, to have a first state.

        torchdata 0.11 would use it for the first epoch, whichever that is (tests/ranks/test_accelerate.py).
        """
        inner = getattr(self.loader, "base_dataloader", None)
        if inner is not None and getattr(inner, "_initial_iter_for_state_dict", False):
            inner._initial_iter_for_state_dict = False

    def check_wrapper(self, sampler: object, steps_per_rank: int | None) -> None:
        """Refuse a wrapper of the user's around `sampler` that would make Accelerate lose batches."""
        if self.shard is None or self.shard.batch_sampler is sampler:
            return
        wrapper = self.shard.batch_sampler
        name = type(wrapper).__name__
        if self.shard.batch_size is not None:
            raise ValueError(
                f"{name} has a batch_size, so Accelerate would drop or regroup the planned batches of other "
                "sizes. Remove that attribute."
            )
        if hasattr(wrapper, "__len__") and len(wrapper) == steps_per_rank:
            raise ValueError(
                f"{name} has the length of one rank's share, which Accelerate would divide among the ranks "
                "again. Build the sampler for the whole dataset, and leave the sharding to Accelerate:\n"
                "  world_size=1"
            )

    def refuse_dispatch(self) -> None:
        """Call this on several ranks, where the dispatcher would share the first rank's batches among all."""
        if self.dispatches_batches:
            raise ValueError(
                "With dispatch_batches, Accelerate loads the first rank's share alone and cuts its batches up, so "
                "the other samples would be lost. Let each rank load its own:\n"
                "  Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))"
            )


def find_accelerate_call() -> AccelerateCall | None:
    """None if Accelerate's loader is not calling."""
    call = None
    for method, owner in running_methods("accelerate.data_loader"):
        if call is None:
            call = AccelerateCall()
        # Not isinstance: Accelerate's loaders give another class as their own.
        classes = {base.__name__ for base in type(owner).__mro__}
        if "BatchSamplerShard" in classes and owner.num_processes > 1:
            call.shard = owner
        elif "SkipBatchSampler" in classes:
            call.skips_batches = True
        elif "DataLoaderAdapter" in classes:
            call.loader = owner
            if "DataLoaderDispatcher" in classes:
                call.dispatches_batches = True
            if method == "__len__":
                call.asks_for_length = True
            if method == "__iter__":
                call.epoch = getattr(owner, "iteration", None)
                call.read_ahead = 1 + owner.num_workers * (owner.prefetch_factor or 0)
    return call


def accelerate_processes_per_share() -> int:
    """How many processes take the same data under tensor or context parallelism, as in `prepare_data_loader`."""
    module = sys.modules.get("accelerate.state")
    if module is None:
        return 1
    state = module.AcceleratorState._shared_state
    mesh = state.get("ds_device_mesh") or state.get("device_mesh")
    if mesh is None:
        return 1
    processes = 1
    for axis in ("tp", "cp"):
        if axis in mesh.mesh_dim_names:
            processes *= mesh[axis].size()
    return processes


def cannot_share_stream() -> ValueError:
    """The error for several ranks, since Accelerate shards a stream only in batches of one size and shape."""
    return ValueError(
        "This loader groups samples after loading them, and Accelerate cannot share such batches among "
        "ranks. Leave the loader out of accelerator.prepare(), and move each batch yourself:\n"
        "  batch = accelerate.utils.send_to_device(batch, accelerator.device)"
    )
