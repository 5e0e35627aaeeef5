"""The largest budget whose worst batches fit in memory, found by running the real training step."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from anybatch._collate import Layout
from anybatch._core import BatchError, BatchWarning, Tree, first_few
from anybatch._loader import Collate, has_own_collator_options
from anybatch._plan import CostFunction, Multiples, Oversize, Sizes, check_integer, read_size_table
from anybatch._sizes import DatasetCopy
from anybatch.torch._out_of_memory import in_trial_step, release_memory
from anybatch.torch._training._budget_plans import BudgetPlanner
from anybatch.torch._training._budget_search import UNEXPLAINED, BudgetSearch, Trial
from anybatch.torch._training._ddp import DdpRanks
from anybatch.torch._training._meters import CudaMeter, LiveTensorMeter, format_bytes
from anybatch.torch._training._snapshot import Preservable, TrainingSnapshot
from anybatch.torch._training._trial_steps import TrialCollators, TrialRunner


class Budget(int):
    """What `fit_budget` returns: an ordinary integer, with what was measured to find it.

    Attributes:
        peak: The predicted peak memory of the worst planned batch, in bytes.
        max_bytes: The limit that applied.
        trials: A `Trial` for each step that ran.
    """

    peak: int
    max_bytes: int
    trials: tuple[Trial, ...]

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)  # A checkpoint that holds a budget should load without anybatch.


def fit_budget(
    step: Callable[[Tree], object],
    dataset: Dataset[Tree] | Sequence[Tree],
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
    collate_fn: Callable[[list[Tree]], Tree] | None = None,
    watch: Sizes | None = None,
    preserve: Iterable[Preservable] = (),
    epochs: int | None = None,
    max_trials: int = 12,
    batch_size: int | None = None,
    cost: CostFunction | None = None,
    multiple_of: Multiples | None = None,
    max_shapes: int | None = None,
    oversize: Oversize = "raise",
    shuffle: bool = True,
    mixing: int | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    worst_first: bool = False,
    drop_last: bool = False,
    seed: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    budget: None = None,
    pack: None = None,
) -> Budget:
    """The largest budget at which the worst planned batches fit in memory.

    It runs `step` on a few of the batches that a sampler would plan. It fits their peaks to measures of a batch,
    such as its padded elements, their square and its rows, and confirms the budget on the batches that are
    predicted to be worst. On CUDA a peak is the allocator's. Elsewhere it is the bytes of live tensors, which
    leaves out the scratch space of kernels and the rest of the process.

    Weights, buffers, gradients, optimiser state and the global random generators are put back, even if `step`
    raises. So are the gradients of tensors outside the model. The copies are held in host memory.
    Under `DistributedDataParallel`, call it on every rank; all get the smallest of their budgets.

    Args:
        step: One real training step, from a collated batch to the optimiser's update.
        dataset: As the loader will get it. Samples are read from a copy of it, if it can be copied.
        sizes: As the loader will get them. Give the largest that augmentation can produce.
        model: What `step` trains. Its parameters say which device to measure.
        optimizer: The optimiser, or several. It is needed only if `step` may skip the update, as it does
            under a gradient scaler, so that the optimiser's state is counted.
        max_bytes: The limit. On CUDA the default is all that this process can get; elsewhere it is needed.
        headroom: The share of the limit to leave free, for fragmentation and for later epochs.
        layouts: As for the loader.
        fill: As for the loader.
        with_sizes: As for the loader.
        real: As for the loader.
        skip_none: As for the loader.
        collate_fn: The collator of training, in place of those five.
        watch: Sizes that affect memory but are not in `sizes`, such as `{"boxes": counts}`. One
            unlucky batch may then set the budget, so that most batches leave memory unused.
        preserve: Whatever else `step` changes: a scheduler, a scaler, an averaged model, a generator,
            a tensor that it updates without an optimiser.
        epochs: How many epochs' plans are searched for the worst batches. By default 1 to 20,
            the more the smaller the dataset. To cover a whole run, give its length, and either call
            `torch.manual_seed` first or give `seed`.
        max_trials: The most batches that are measured. Under `cudnn.benchmark`, `step` runs twice on each.
        batch_size: As for `BatchSampler`. Train with the same value of this and the next ten options.
        cost: As for `BatchSampler`.
        multiple_of: As for `BatchSampler`.
        max_shapes: As for `BatchSampler`.
        oversize: As for `BatchSampler`.
        shuffle: As for `BatchSampler`.
        mixing: As for `BatchSampler`.
        weights: As for `BatchSampler`.
        groups: As for `BatchSampler`.
        worst_first: As for `BatchSampler`.
        seed: As for `BatchSampler`.
        drop_last: Accepted, but it does not change the result, since it only makes batches smaller or fewer.
        rank: Accepted, but it does not change the result.
        world_size: Accepted, but it does not change the result.
        budget: Refused, since the budget is the result.
        pack: Refused, since packed rows have no budget.

    Returns:
        An integer, with `.peak` (the predicted peak in bytes), `.max_bytes` and `.trials`.

    Raises:
        torch.OutOfMemoryError: If no budget fits.

    Warns:
        BatchWarning: If memory depends on something other than the sizes. The budget is then lowered.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(16, 256)
        >>> dataset = [torch.ones(length, 16) for length in range(1, 200)]
        >>> step = lambda batch: model(batch).tanh().sum().backward()
        >>> budget = fit_budget(step, dataset, [len(x) for x in dataset], model=model, max_bytes=4 * 2**20)
        >>> 1500 < budget < 2000, budget.peak <= 0.9 * budget.max_bytes
        (True, True)
    """
    for name, value in {"budget": budget, "pack": pack}.items():
        if value is not None:
            raise TypeError(f"fit_budget finds the budget of a sampler, so it takes no {name}=.")
    if not 0 <= headroom < 1:
        raise ValueError(f"headroom is a share of the limit, from 0 up to 1; got {headroom!r}.")
    if max_bytes is not None and not (isinstance(max_bytes, Real) and 1 < max_bytes < float("inf")):
        raise ValueError(f"max_bytes is a number of bytes, such as 16 * 2**30; got {max_bytes!r}.")
    check_integer("max_trials", max_trials, 3)
    own_collator = Collate(layouts, fill=fill, with_sizes=with_sizes, real=real, skip_none=skip_none)
    has_own_collator_options(own_collator, collate_fn)
    device = _device_of(model)
    count = _count_samples(dataset, sizes)
    epochs = _default_epochs(count) if epochs is None else check_integer("epochs", epochs, 1)
    sampler_options = {
        "batch_size": batch_size,
        "cost": cost,
        "multiple_of": multiple_of,
        "max_shapes": max_shapes,
        "oversize": oversize,
        "shuffle": shuffle,
        "mixing": mixing,
        "weights": weights,
        "groups": groups,
        "worst_first": worst_first,
        "seed": seed,
        "rank": rank,
        "world_size": world_size,
    }
    sampler_options = {name: value for name, value in sampler_options.items() if value is not None}

    found = _make_budget(0, peak=0, max_bytes=0, trials=())
    failure = None
    with DatasetCopy(dataset) as copy:
        collate = collate_fn or replace(own_collator, framework="torch")
        collators = TrialCollators(copy, sizes, collate, sampler_options)
        planner = BudgetPlanner(sizes, watch, epochs, collators.options)
        ranks = DdpRanks(model, "fit_budget")
        meter, limit = _choose_meter(device, max_bytes, ranks)
        snapshot = TrainingSnapshot(model)
        with snapshot.restored(_as_sequence(optimizer), preserve), ranks.no_sync():
            runner = TrialRunner(step, copy, collators, snapshot, meter)
            token = in_trial_step.set(True)
            try:
                found = _find_budget(runner, planner, limit, headroom, max_trials)
            except Exception as error:
                failure = error  # It is raised below, where the other ranks hear of it.
            finally:
                in_trial_step.reset(token)
    release_memory()
    smallest, peak = min(ranks.gather([found, found.peak], failure))
    return _make_budget(int(smallest), int(peak), found.max_bytes, found.trials)


def _device_of(model: nn.Module) -> torch.device:
    parameters = list(model.parameters())
    if not parameters or any(map(nn.parameter.is_lazy, parameters)):
        raise ValueError(
            "The model's parameters must exist. If it has lazy modules, run one batch through it."
        )
    return parameters[0].device


def _count_samples(dataset: object, sizes: Sizes) -> int:
    _, columns = read_size_table(sizes)
    count: int = columns.shape[1]
    if hasattr(dataset, "__len__") and len(dataset) != count:
        raise BatchError(f"sizes has {count:,} rows, but the dataset has {len(dataset):,} samples.")
    return count


def _default_epochs(samples: int) -> int:
    """Among few batches the worst one is a matter of luck. Among very many, one epoch holds every kind."""
    if samples > 100_000:
        return 1
    return min(max(20_000 // samples, 3), 20)


def _as_sequence(optimizer: Optimizer | Sequence[Optimizer] | None) -> Sequence[Optimizer]:
    if optimizer is None:
        return []
    if isinstance(optimizer, Sequence):
        return optimizer
    return [optimizer]


def _choose_meter(
    device: torch.device, max_bytes: float | None, ranks: DdpRanks
) -> tuple[CudaMeter | LiveTensorMeter, int]:
    """The meter for a device, and the limit in bytes."""
    if device.type == "cuda":
        meter = CudaMeter(device)
        return meter, int(min(max_bytes or float("inf"), meter.available()))
    if max_bytes is None:
        raise ValueError(
            f"On {device.type}, say how many bytes tensors may take, for example max_bytes=8 * 2**30."
        )
    return LiveTensorMeter(device, max_bytes, unseen=ranks.bucket_bytes()), int(max_bytes)


def _make_budget(value: int, peak: int, max_bytes: int, trials: Iterable[Trial]) -> Budget:
    budget = Budget(value)
    budget.peak = peak
    budget.max_bytes = max_bytes
    budget.trials = tuple(trials)
    return budget


def _find_budget(
    runner: TrialRunner, planner: BudgetPlanner, max_bytes: int, headroom: float, max_trials: int
) -> Budget:
    # The first step only warms up: an optimiser allocates its state in it, after the activations are gone.
    smallest = planner.plan(planner.least_budget)
    indices = smallest.batches[smallest.heaviest].tolist()
    trials = [Trial(smallest.budget, indices, runner.measure(smallest.budget, indices))]

    if trials[0].peak is not None:
        search = BudgetSearch(planner, runner.measure, runner.idle_bytes(), max_bytes * (1 - headroom))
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
            budget, peak = result
            return _make_budget(budget, peak, max_bytes, trials)

    last = trials[-1]
    samples = first_few([f"{index} of size {planner.size_of(index)}" for index in last.indices])
    noun = "index" if len(last.indices) == 1 else "indices"
    if last.peak is None:
        outcome = "runs out of memory"
        hint = runner.other_cause_hint
    else:
        outcome = f"takes {format_bytes(last.peak)}"
        hint = ""
    raise torch.OutOfMemoryError(
        f"No budget fits {format_bytes(max_bytes)} with {headroom:.0%} headroom. At a budget of {last.budget:,}, the "
        f"step {outcome} on dataset {noun} {samples}.\n"
        f'Shrink the largest samples, or leave them out: pass oversize="skip" here and to the sampler.{hint}'
    )
