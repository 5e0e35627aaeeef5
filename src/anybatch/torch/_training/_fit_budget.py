"""The largest budget whose worst batches fit in memory, found by running the real training step."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from anybatch._collate import Layout
from anybatch._core import BatchError, BatchWarning, first_few
from anybatch._loader import Collate, is_configured
from anybatch._plan import Sizes, check_integer, read_table
from anybatch._sizes import DatasetCopy
from anybatch.torch._out_of_memory import measuring, release
from anybatch.torch._training._budget_plans import Planning
from anybatch.torch._training._budget_search import UNEXPLAINED, Search, Trial
from anybatch.torch._training._meters import CudaMeter, LiveBytes, in_units
from anybatch.torch._training._ranks import Ranks
from anybatch.torch._training._snapshot import Snapshot
from anybatch.torch._training._trial_steps import Collators, Runner


class Budget(int):
    """A budget, which is an ordinary integer, with what was measured to find it.

    `peak` is the predicted peak of the worst planned batch and `max_bytes` the limit, in bytes. `trials`
    has the `budget`, `indices` and `peak` of each step that ran.
    """

    peak: int
    max_bytes: int
    trials: tuple[Trial, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # A checkpoint that holds a budget should load without anybatch.


def fit_budget(
    step: Callable[[Any], object],
    dataset: Any,
    sizes: Sizes,
    *,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    max_bytes: float | None = None,
    headroom: float = 0.1,
    layouts: Mapping[Any, Layout] | None = None,
    fill: float | Sequence[float] | str | None = None,
    with_sizes: bool = False,
    real: str | None = None,
    skip_none: bool | str = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    watch: Sizes | None = None,
    preserve: Iterable[Any] = (),
    epochs: int | None = None,
    max_trials: int = 12,
    **sampler_options: Any,
) -> Budget:
    """The largest budget at which the worst planned batches fit in memory.

    Weights, buffers, gradients, optimiser state and the global random generators are put back.
    Under `DistributedDataParallel`, call it on every rank; all get the smallest of their budgets.

    Args:
        step: One real training step, from a collated batch to the optimiser's update.
        dataset, sizes: As the loader will get them.
        model: What `step` trains. Its parameters say which device to measure.
        optimizer: The optimiser, or several. Its state is counted.
        max_bytes: The limit. On CUDA the default is all that this process can get; elsewhere it is needed.
        headroom: The share of the limit to leave free, for fragmentation and for later epochs.
        layouts: As the loader will get them, and so are `fill`, `with_sizes`, `real` and `skip_none`.
        collate_fn: The collator of training, in place of those five.
        watch: Further sizes that memory follows but the plan does not, such as `{"boxes": counts}`.
        preserve: Whatever else `step` changes: a scheduler, a scaler, an averaged model, a generator,
            a tensor that it updates without an optimiser.
        epochs: How many epochs' plans are searched for the worst batches. By default 1 to 20,
            the more the smaller the dataset.
        max_trials: The most batches that are measured. Under `cudnn.benchmark`, `step` runs twice on each.
        **sampler_options: The other options of the `BatchSampler`, such as `multiple_of` or `cost`.

    Returns:
        An integer, with `.peak` (the predicted peak in bytes), `.max_bytes` and `.trials`.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(16, 256)
        >>> dataset = [torch.ones(length, 16) for length in range(1, 200)]
        >>> step = lambda batch: model(batch).tanh().sum().backward()
        >>> budget = fit_budget(step, dataset, [len(x) for x in dataset], model=model, max_bytes=4 * 2**20)
        >>> 1500 < budget < 2000, budget.peak <= 0.9 * budget.max_bytes
        (True, True)
    """
    for name in ("budget", "pack"):
        if name in sampler_options:
            raise TypeError(f"fit_budget finds the budget of a sampler, so it takes no {name}=.")
    if not 0 <= headroom < 1:
        raise ValueError(f"headroom is a share of the limit, from 0 up to 1; got {headroom!r}.")
    if max_bytes is not None and not (isinstance(max_bytes, Real) and 1 < max_bytes < float("inf")):
        raise ValueError(f"max_bytes is a number of bytes, such as 16 * 2**30; got {max_bytes!r}.")
    check_integer("max_trials", max_trials, 3)
    own = Collate(layouts, fill=fill, with_sizes=with_sizes, real=real, skip_none=skip_none)
    is_configured(own, collate_fn)
    parameters = list(model.parameters())
    if not parameters or any(map(nn.parameter.is_lazy, parameters)):
        raise ValueError(
            "The model's parameters must exist. If it has lazy modules, run one batch through it."
        )
    count = read_table(sizes)[1].shape[1]
    if hasattr(dataset, "__len__") and len(dataset) != count:
        raise BatchError(f"sizes has {count:,} rows, but the dataset has {len(dataset):,} samples.")
    if epochs is None:
        # Few batches make the worst one a matter of luck; among very many, one epoch holds every kind.
        epochs = min(max(20_000 // count, 3), 20) if count <= 100_000 else 1
    with DatasetCopy(dataset) as copy:
        collators = Collators(copy, sizes, collate_fn or replace(own, framework="torch"), sampler_options)
        planning = Planning(sizes, watch, check_integer("epochs", epochs, 1), collators.options)
        ranks, device = Ranks(model, "fit_budget"), parameters[0].device
        meter: CudaMeter | LiveBytes
        if device.type == "cuda":
            meter = CudaMeter(device)
            max_bytes = min(max_bytes or float("inf"), meter.available())
        elif max_bytes is None:
            raise ValueError(
                f"On {device.type}, say how many bytes tensors may take, for example max_bytes=8 * 2**30."
            )
        else:
            shared = (p for wrapper in ranks.wrappers for p in wrapper.parameters() if p.requires_grad)
            meter = LiveBytes(device, max_bytes, unseen=sum(p.nbytes for p in shared))  # DDP's buckets.
        snapshot = Snapshot(model)
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer] if optimizer else []
        failure, found = None, Budget(0)
        with snapshot.restored(optimizers, preserve), ranks.apart():
            runner = Runner(step, copy, collators, snapshot, meter)
            token = measuring.set(True)
            try:
                found = _find(runner, planning, int(max_bytes), headroom, max_trials)
            except Exception as error:
                failure = error
            finally:
                measuring.reset(token)
    release()
    mine = [
        (rank == ranks.rank) * n for rank in range(ranks.size) for n in (found, getattr(found, "peak", 0))
    ]
    numbers = ranks.add(mine, failure)
    budget, peak = min(zip(numbers[::2], numbers[1::2]))
    return _budget(int(budget), int(peak), found.max_bytes, found.trials)


def _budget(value: int, peak: int, max_bytes: int, trials: Iterable[Trial]) -> Budget:
    budget = Budget(value)
    budget.peak, budget.max_bytes, budget.trials = peak, max_bytes, tuple(trials)
    return budget


def _find(runner: Runner, planning: Planning, max_bytes: int, headroom: float, max_trials: int) -> Budget:
    plans = planning.at(planning.least)
    indices = plans.batches[plans.heaviest].tolist()
    # An optimiser allocates its state in its first step, after the activations are gone.
    trials = [Trial(plans.budget, indices, runner.measure(plans.budget, indices))]
    if trials[0].peak is not None:
        search = Search(planning, runner.measure, runner.settle(), max_bytes * (1 - headroom))
        result = search.run(max_trials - 1)
        trials += search.trials
        if search.misfit > UNEXPLAINED:
            warnings.warn(
                f"The sizes do not explain the memory of the trial steps (they miss by {search.misfit:.0%}), so "
                "a worse batch may have been overlooked. Give the sizes after augmentation, and name what "
                'else memory follows, for example watch={"boxes": counts}.',
                BatchWarning,
                stacklevel=3,
            )
        if result is not None:
            return _budget(*result, max_bytes, trials)
    last = trials[-1]
    schema, real = plans.planner.schema, plans.planner.real
    samples = first_few(
        [f"{index} of size {schema.as_given(real[:, index].tolist())}" for index in last.indices]
    )
    if last.peak is None:
        outcome, other_cause = "runs out of memory", runner.other_cause
    else:
        outcome, other_cause = f"takes {in_units(last.peak)}", ""
    raise torch.OutOfMemoryError(
        f"No budget fits {in_units(max_bytes)} with {headroom:.0%} headroom. At a budget of {last.budget:,}, the "
        f"step {outcome} on dataset {'index' if len(last.indices) == 1 else 'indices'} {samples}.\n"
        f'Shrink the largest samples, or leave them out: pass oversize="skip" here and to the sampler.{other_cause}'
    )
