"""What Accelerate is doing with a sampler (accelerate 1.16; tests/trainers).

`prepare` builds a loader of its own around the batch sampler and tells the sampler nothing:

    DataLoaderShard          calls set_epoch with its own count of finished passes
      SkipBatchSampler       only after skip_first_batches
        BatchSamplerShard    only on several ranks; keeps one batch in every `num_processes`
          any wrapper of the user's
            our sampler

Where nothing is recognised the sampler behaves as it does alone, and `world_size=1` leaves the sharding to
Accelerate.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anybatch._loader._foreign._stack import running_methods

if TYPE_CHECKING:
    from anybatch._loader._schedule import Schedule

_MODULE = "accelerate.data_loader"


@dataclass
class Prepared:
    """The parts of Accelerate that are calling."""

    shard: Any = None
    """The `BatchSamplerShard`, if it divides the batches among several ranks."""
    epoch: int | None = None
    """The loader's own epoch, if it is beginning a pass."""
    read_ahead: int = 0
    """How many more batches that loader draws than its loop has received."""
    loader: Any = None
    skips: bool = False
    dispatches: bool = False
    measuring: bool = False
    """Whether the loader is being asked for its length."""


def find_prepared() -> Prepared | None:
    """None if Accelerate's loader is not calling."""
    prepared = None
    for name, owner in running_methods(_MODULE):
        prepared = prepared or Prepared()
        # Not isinstance: Accelerate's loaders give another class as their own.
        kinds = {kind.__name__ for kind in type(owner).__mro__}
        if "BatchSamplerShard" in kinds and owner.num_processes > 1:
            prepared.shard = owner
        elif "SkipBatchSampler" in kinds:
            prepared.skips = True
        elif "DataLoaderAdapter" in kinds:
            prepared.loader = owner
            prepared.dispatches |= "DataLoaderDispatcher" in kinds
            prepared.measuring |= name == "__len__"
            if name == "__iter__":
                prepared.epoch = getattr(owner, "iteration", None)
                prepared.read_ahead = 1 + owner.num_workers * (owner.prefetch_factor or 0)
    return prepared


class EpochCounter:
    """Accelerate counts only the passes that run to their end, so it would repeat an epoch left with `break`."""

    def __init__(self) -> None:
        self.drawn = 0
        """How many steps the last pass has drawn."""
        self._last_epoch: int | None = None
        self._expected = False

    def expect_pass(self) -> None:
        """Accelerate has announced a pass, which it may do several times. It may then start it twice, too."""
        self._expected = True

    def choose_epoch(self, schedule: Schedule, prepared: Prepared) -> None:
        """Move the schedule to the epoch of the pass that Accelerate is beginning."""
        # Its announcement does not get past a wrapper of the user's, but its count of passes still moves.
        finished = prepared.epoch != self._last_epoch
        if prepared.epoch is not None and prepared.skips:
            # After skip_first_batches, the user's set_epoch may reach no further than Accelerate's loader.
            schedule.name_epoch(prepared.epoch)
        elif prepared.epoch is not None and (self._expected or finished):
            looked = not finished and self.drawn <= 1 + prepared.read_ahead
            schedule.advance(looked=looked, at_least=prepared.epoch)
        self._last_epoch, self._expected = prepared.epoch, False


def discard_early_pass(prepared: Prepared) -> None:
    """With `use_stateful_dataloader`, `prepare` has begun a pass in epoch 0, to have a first state.

    torchdata 0.11 would use it for the first epoch, whichever that is (tests/ranks/test_accelerate.py).
    """
    inner = getattr(prepared.loader, "base_dataloader", None)
    if inner is not None and getattr(inner, "_initial_iter_for_state_dict", False):
        inner._initial_iter_for_state_dict = False


def processes_per_share() -> int:
    """How many processes take the same data, by the rule of `prepare_data_loader`."""
    module = sys.modules.get("accelerate.state")
    state = {} if module is None else module.AcceleratorState._shared_state
    mesh = state.get("ds_device_mesh") or state.get("device_mesh")
    sharing = 1
    for axis in ("tp", "cp"):
        if mesh is not None and axis in mesh.mesh_dim_names:
            sharing *= mesh[axis].size()
    return sharing


def check_wrapper(prepared: Prepared, sampler: object, steps: int | None) -> None:
    """Refuse a wrapper of the user's that would make Accelerate lose batches. `steps` are one rank's."""
    shard = prepared.shard
    if shard is None or shard.batch_sampler is sampler:
        return
    wrapper = shard.batch_sampler
    name = type(wrapper).__name__
    if shard.batch_size is not None:
        raise ValueError(
            f"{name} has a batch_size, so Accelerate would drop or regroup the planned batches of other "
            "sizes. Remove that attribute."
        )
    if hasattr(wrapper, "__len__") and len(wrapper) == steps:
        raise ValueError(
            f"{name} has the length of one rank's share, which Accelerate would divide among the ranks "
            "again. Build the sampler for the whole dataset, and leave the sharding to Accelerate:\n"
            "  world_size=1"
        )


def refuse_dispatch(prepared: Prepared) -> None:
    """For several ranks. Accelerate's dispatcher would share the first rank's batches among them all."""
    if prepared.dispatches:
        raise ValueError(
            "With dispatch_batches, Accelerate loads the first rank's share alone and cuts its batches up, so "
            "the other samples would be lost. Let each rank load its own:\n"
            "  Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))"
        )


def cannot_share_stream() -> ValueError:
    """For several ranks. Accelerate shares out a stream only in batches of one size and shape."""
    return ValueError(
        "This loader groups samples after loading them, and Accelerate cannot share such batches among "
        "ranks. Leave the loader out of accelerator.prepare(), and move each batch yourself:\n"
        "  batch = accelerate.utils.send_to_device(batch, accelerator.device)"
    )
