"""Running the user's step on the batches that a loader would build."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from anybatch._core import BatchError, preserved_random_state
from anybatch._loader import Collate, Loading, Request, plan_loading
from anybatch._sizes import DatasetCopy, probe, read_batch
from anybatch.torch._out_of_memory import is_out_of_memory, other_cause, release
from anybatch.torch._training._meters import CudaMeter, LiveBytes, autotunes, tensors_in
from anybatch.torch._training._snapshot import Snapshot

Collator = Callable[[list[Any]], Any]


class Collators:
    """The collator that the loader would use under each budget, and the sampler `options` it would plan by.

    The loader pads to the plan's multiples and static shapes, and plans for its layouts' multiples.
    """

    def __init__(self, copy: DatasetCopy, sizes: Any, collate: Collator, options: Mapping[str, Any]) -> None:
        self.copy, self.sizes, self.options = copy, sizes, dict(options)
        self.collate = collate
        if isinstance(self.collate, Collate):
            self.collate = probe(copy, self.collate)
            loading = self._loading({"multiple_of": options.get("multiple_of")}, batch_size=1)
            assert loading.sampler is not None
            self.collate = loading.collator
            self.options["multiple_of"] = loading.sampler._planner.options.multiple_of
        elif options.get("max_shapes") is not None:
            raise ValueError(
                "The shapes of max_shapes change with the budget, so the collator must be one that can "
                "be given them: collate_fn=anybatch.Collate({...})"
            )

    def at(self, budget: int) -> Collator:
        if self.options.get("max_shapes") is None:
            return self.collate
        options = {**self.options, "budget": budget}
        for name in ("shuffle", "drop_last"):
            options.pop(name, None)
        collator: Collator = self._loading(options, batch_size=options.pop("batch_size", None)).collator
        return collator

    def _loading(self, options: Mapping[str, Any], batch_size: int | None) -> Loading:
        assert isinstance(self.collate, Collate)
        request = Request(options={**options, "sizes": self.sizes}, batch_size=batch_size, shuffle=True)
        return plan_loading(self.copy, self.collate, request)


class Runner:
    """Runs and measures the user's step."""

    def __init__(
        self,
        step: Callable[[Any], object],
        copy: DatasetCopy,
        collators: Collators,
        snapshot: Snapshot,
        meter: CudaMeter | LiveBytes,
    ) -> None:
        self.step, self.copy, self.collators = step, copy, collators
        self.snapshot, self.meter = snapshot, meter
        self.other_cause = ""  # Of the last step that ran out. The error itself would hold its activations.

    def measure(self, budget: int, indices: list[int]) -> int | None:
        """The peak of a step on these samples, or None if it runs out of memory."""
        samples = self._read(indices)
        if autotunes(self.meter.device):
            # The workspace of autotuning shrinks to what is free, so it is no part of the batch's need. A first
            # run gets it over with, and draws the same random numbers, so that the second has the same shapes.
            # Switching autotuning off would measure other algorithms, which PyTorch would keep for training.
            with preserved_random_state():
                if self._run(budget, deepcopy(samples)) is None:
                    return None
        return self._run(budget, samples)

    def _read(self, indices: list[int]) -> Any:
        try:
            return self.copy.call(read_batch, indices)
        except BatchError:
            # The user has asked for steps on these samples, and only the dataset itself can give them.
            return read_batch(self.copy.dataset, indices)

    def _run(self, budget: int, samples: Any) -> int | None:
        batch = self.collators.at(budget)(samples)
        try:
            return self.meter.peak(partial(self.step, batch), self._held(batch))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.other_cause = other_cause(error)
        for parameter in self.snapshot.parameters:
            parameter.grad = None
        release()
        return None

    def settle(self) -> int:
        """Make sure that the optimisers have their state, and return the memory held between steps."""
        for optimizer in self.snapshot.optimizers:
            if not optimizer.state:  # A gradient scaler skips its first steps, and `step` may skip most.
                trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
                missing = [parameter for parameter in trained if parameter.grad is None]
                for parameter in trained:
                    parameter.grad = torch.zeros_like(parameter)
                optimizer.step()
                for parameter in missing:
                    parameter.grad = None
        return self.meter.now(self._held(None))

    def _held(self, batch: Any) -> Iterator[torch.Tensor]:
        snapshot = self.snapshot
        states = [optimizer.state for optimizer in snapshot.optimizers]
        gradients = [parameter.grad for parameter in snapshot.parameters]
        return tensors_in(
            [batch, states, gradients, list(snapshot.parameters), list(snapshot.model.buffers())]
        )
