"""Lightning and Fabric (2.6; tests/trainers), which give the data-parallel rank only to a sampler of their own."""

import sys

from anybatch._loader._foreign._stack import running_methods

_TRAINERS = ("lightning", "pytorch_lightning")
_PACKAGES = (*_TRAINERS, "lightning_fabric")


def lightning_processes_per_share() -> int | None:
    """How many processes take the same data under `ModelParallelStrategy`. None if Lightning does not say."""
    if not any(package in sys.modules for package in _PACKAGES):
        return None
    from_mesh = _tensor_parallel_size()
    if from_mesh is None:
        return None
    # The mesh may be left over from an earlier run, and a running Trainer knows better.
    for package in _TRAINERS:
        for _, owner in running_methods(package):
            if type(owner).__name__ == "Trainer" and owner.distributed_sampler_kwargs:
                return int(owner.world_size // owner.distributed_sampler_kwargs["num_replicas"])
    return from_mesh


def _tensor_parallel_size() -> int | None:
    """From the groups that PyTorch made for the latest mesh with Lightning's two axes.

    A loader has no way to Fabric's strategy. An axis that spans all processes gets no group of its own.
    """
    distributed = sys.modules["torch.distributed"]
    for group in reversed(list(distributed.distributed_c10d._world.pg_map)):
        if group.group_desc == "mesh_tensor_parallel":
            return int(group.size())
        if group.group_desc == "mesh_data_parallel":
            return int(distributed.get_world_size() // group.size())
    return None


def refuse_second_sharding() -> None:
    """Call this on several ranks. Lightning lists a sampler that it does not know, and divides the list again."""
    if _is_running("_DatasetSamplerWrapper"):
        raise ValueError(
            "Lightning would share this rank's batches among all ranks again, and lose the others. "
            "Each rank has its share already, so pass:\n  use_distributed_sampler=False"
        )


def fabric_is_setting_epoch() -> bool:
    """Whether the caller is the wrapper from `setup_dataloaders`, which sets the epoch to its count of passes."""
    return _is_running("_FabricDataLoader")


def _is_running(class_name: str) -> bool:
    """Whether a method of this class of Lightning's is on the call stack."""
    for package in _PACKAGES:
        for _, owner in running_methods(package):
            if type(owner).__name__ == class_name:
                return True
    return False
