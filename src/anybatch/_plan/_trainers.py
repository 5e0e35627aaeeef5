"""What Accelerate and the Hugging Face Trainer are doing with a sampler.

Neither tells a sampler that it has been wrapped, so the call stack is asked (accelerate 1.16,
transformers 5.27; tests/trainers). Where nothing is recognised the sampler behaves as it does alone,
and `world_size=1` leaves the sharding to the trainer.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple


class Dealer(NamedTuple):
    """Accelerate's wrapper, which keeps one in every `world_size` batches. `epoch` is its loader's."""

    rank: int
    world_size: int
    epoch: int | None


def find_dealer(sampler: object) -> Dealer | None:
    """The wrapper that is calling `sampler`, if one is."""
    callers = _callers("accelerate")
    for _, wrapper in callers:
        names = getattr(wrapper, "__dict__", {})
        if names.get("batch_sampler") is sampler and names.get("num_processes", 1) > 1:
            # After skip_first_batches, the loader's set_epoch no longer reaches the sampler.
            passes = (getattr(owner, "iteration", None) for name, owner in callers if name == "__iter__")
            epoch = next((epoch for epoch in passes if epoch is not None), None)
            return Dealer(wrapper.process_index, wrapper.num_processes, epoch)
    return None


def refuse_dispatch() -> None:
    """For several ranks. Accelerate's dispatcher would share the first rank's batches among them all."""
    if any(type(owner).__name__ == "DataLoaderDispatcher" for _, owner in _callers("accelerate")):
        raise ValueError(
            "With dispatch_batches, Accelerate loads the first rank's share alone and cuts its batches up, so "
            "the other samples would be lost. Let each rank load its own:\n"
            "  Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))"
        )


def refuse_prepared_stream() -> None:
    """For several ranks. Accelerate shares out a stream only in batches of one size and shape."""
    if _callers("accelerate"):
        raise ValueError(
            "This loader groups samples after loading them, and Accelerate cannot share such batches among "
            "ranks. Leave the loader out of accelerator.prepare(), and move each batch yourself:\n"
            "  batch = accelerate.utils.send_to_device(batch, accelerator.device)"
        )


def refuse_gathered_evaluation() -> None:
    """For several ranks. The Trainer gathers each step's results as tensors of one size."""
    if any(name == "evaluation_loop" for name, _ in _callers("transformers")):
        raise ValueError(
            "The Trainer evaluates on several ranks only if their batches have one size, and planned batches "
            "do not. Leave get_eval_dataloader and get_test_dataloader as they are, and give the collator:\n"
            "  Trainer(..., data_collator=anybatch.Collate({...}, framework='torch'))"
        )


def _callers(package: str) -> list[tuple[str, Any]]:
    """The name and the `self` of each function of `package` that is running, innermost first."""
    found = []
    frame: Any = sys._getframe(1) if package in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] == package:
            found.append((frame.f_code.co_name, frame.f_locals.get("self")))
        frame = frame.f_back
    return found
