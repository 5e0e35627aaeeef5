"""Running the user's step on the batches that a loader would build."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from anybatch._core import BatchError, Tree, preserved_random_state
from anybatch._loader import Collate, LoaderRequest, LoadingSetup, plan_loading, probe_dataset
from anybatch._plan import Sizes
from anybatch._sizes import DatasetCopy, read_batch
from anybatch.torch._out_of_memory import is_out_of_memory, other_cause_hint, release_memory
from anybatch.torch._training._meters import CudaMeter, LiveTensorMeter, autotunes, tensor_leaves
from anybatch.torch._training._snapshot import TrainingSnapshot

CollateFunction = Callable[[list[Tree]], Tree]


class TrialCollators:
    """The collator that the loader would use under each budget, and the sampler `options` it would plan by.

    The loader pads to the plan's multiples and static shapes, and plans for its layouts' multiples.
    """

    def __init__(
        self, copy: DatasetCopy, sizes: Sizes, collate: CollateFunction, options: Mapping[str, Any]
    ) -> None:
        self.copy = copy
        self.sizes = sizes
        self.options = dict(options)
        self.collate = collate
        if isinstance(self.collate, Collate):
            self.collate = probe_dataset(copy, self.collate)
            loading = self._loading({"multiple_of": options.get("multiple_of")}, batch_size=1)
            assert loading.sampler is not None
            self.collate = loading.collator
            self.options["multiple_of"] = loading.sampler._planner.options.multiple_of
        elif options.get("max_shapes") is not None:
            raise ValueError(
                "The shapes of max_shapes change with the budget, so the collator must be one that can "
                "be given them: collate_fn=anybatch.Collate({...})"
            )

    def for_budget(self, budget: int) -> CollateFunction:
        if self.options.get("max_shapes") is None:
            return self.collate
        options = {**self.options, "budget": budget}
        for name in ("shuffle", "drop_last"):
            options.pop(name, None)
        batch_size = options.pop("batch_size", None)
        collator: CollateFunction = self._loading(options, batch_size).collator
        return collator

    def _loading(self, options: Mapping[str, Any], batch_size: int | None) -> LoadingSetup:
        assert isinstance(self.collate, Collate)
        request = LoaderRequest(options={**options, "sizes": self.sizes}, batch_size=batch_size, shuffle=True)
        return plan_loading(self.copy, self.collate, request)


class TrialRunner:
    """Runs and measures the user's step."""

    def __init__(
        self,
        step: Callable[[Tree], object],
        copy: DatasetCopy,
        collators: TrialCollators,
        snapshot: TrainingSnapshot,
        meter: CudaMeter | LiveTensorMeter,
    ) -> None:
        self.step = step
        self.copy = copy
        self.collators = collators
        self.snapshot = snapshot
        self.meter = meter
        # Of the last step that ran out of memory. The error itself would hold its activations.
        self.other_cause_hint = ""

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

    def _read(self, indices: list[int]) -> Tree:
        try:
            return self.copy.call(read_batch, indices)
        except BatchError:
            # The user has asked for steps on these samples, and only the dataset itself can give them.
            return read_batch(self.copy.dataset, indices)

    def _run(self, budget: int, samples: Tree) -> int | None:
        batch = self.collators.for_budget(budget)(samples)
        try:
            return self.meter.peak(partial(self.step, batch), self._held(batch))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.other_cause_hint = other_cause_hint(error)
        for parameter in self.snapshot.parameters:
            parameter.grad = None
        release_memory()
        return None

    def idle_bytes(self) -> int:
        """The memory that is held between steps, once the optimisers have their state."""
        for optimizer in self.snapshot.optimizers:
            if not optimizer.state:  # A gradient scaler skips its first steps, and `step` may skip most.
                _allocate_state(optimizer)
        return self.meter.now(self._held(None))

    def _held(self, batch: Tree) -> Iterator[torch.Tensor]:
        """The tensors that are alive as a step begins.

        This is a generator, so that a meter which does not read it keeps no gradient alive through the step.
        """
        parameters = list(self.snapshot.parameters)
        gradients = [parameter.grad for parameter in parameters]
        states = [optimizer.state for optimizer in self.snapshot.optimizers]
        buffers = list(self.snapshot.model.buffers())
        yield from tensor_leaves([batch, states, gradients, parameters, buffers])


def _allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Take one step on gradients of zero."""
    without_gradient = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                if parameter.grad is None:
                    without_gradient.append(parameter)
                parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for parameter in without_gradient:
        parameter.grad = None
