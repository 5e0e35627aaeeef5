"""PyTorch/XLA, whose processes often have no `torch.distributed` group."""

import sys


def xla_processes() -> tuple[int, int]:
    """The number of this process, and how many there are. Without SPMD, each device counts as one."""
    runtime = sys.modules.get("torch_xla.runtime")
    # Asking for a rank before the runtime is up would start it, and `xmp.spawn` would then fail.
    if runtime is None or not sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized():
        return 0, 1
    if runtime.is_spmd():
        return runtime.process_index(), runtime.process_count()
    return runtime.global_ordinal(), runtime.world_size()


def xla_share_error() -> str | None:
    """Under SPMD, what a host must load depends on an option of a loader that is built after ours."""
    if not sys.modules["torch_xla.runtime"].is_spmd():
        return None
    return (
        "Under SPMD on several hosts, say what each host loads. XLA divides a whole batch by itself:\n"
        "  world_size=1\n"
        "With ShardingSpec(..., minibatch=True), each host loads a share:\n"
        "  rank=xr.process_index(), world_size=xr.process_count()"
    )
