import copy
import gc
import pickle
import random
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anybatch as ab
from anybatch.torch import DataLoader, accumulate, fit_budget
from anybatch.torch._edits import version_of
from anybatch.torch._training import _meters, _trial_steps
from benchmarks._training import BoxHead, Cnn, Transformer, allocator_peak, training_step

MIB = 2**20
RANDOM = np.random.default_rng(0)
SIZES, COUNTS, LENGTHS = (
    RANDOM.integers(8, 30, (90, 2)),
    RANDOM.geometric(0.2, 90),
    RANDOM.integers(4, 90, 90),
)
IMAGES = [{"image": torch.rand(3, *size), "boxes": torch.ones(n, 4)} for size, n in zip(SIZES, COUNTS)]
CLIPS = [{"frames": torch.rand(length, 8)} for length in LENGTHS]
PACKING = ab.Collate({"boxes": ab.Pack()})


def fit(model, dataset=CLIPS, sizes=LENGTHS, **options):
    step = training_step(model, torch.optim.AdamW(model.parameters()))
    return fit_budget(step, dataset, sizes, model=model, **{"max_bytes": MIB, "epochs": 1, **options})


class Mlp(nn.Sequential):
    def __init__(self, width=64):
        super().__init__(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width))

    def forward(self, batch):
        return super().forward(batch["frames"]).sum()


def measured(model, batches):
    optimizer = torch.optim.AdamW(model.parameters())
    return [allocator_peak(model, optimizer, batch) for batch in batches]


@pytest.mark.parametrize(
    ("make", "dataset", "sizes", "options"),
    [
        (Cnn, IMAGES, SIZES, {"collate_fn": PACKING}),
        (Transformer, CLIPS, LENGTHS, {"collate_fn": ab.collate}),
        (BoxHead, IMAGES, SIZES, {"collate_fn": PACKING, "watch": {"boxes": COUNTS}}),
    ],
    ids=["cnn", "transformer", "boxes"],
)
def test_the_predicted_peak_is_the_allocators_and_worst_batches_come_first(make, dataset, sizes, options):
    model, calls = make(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    budget = fit(model, dataset, sizes, max_bytes=8 * MIB, worst_first=True, **options)
    assert len(calls) == len(budget.trials) <= 12
    sampler = ab.BatchSampler(sizes, budget=budget, worst_first=True)
    peaks = measured(model, [options["collate_fn"]([dataset[at] for at in batch]) for batch in sampler])
    assert budget.peak == pytest.approx(max(peaks), rel=0.1)
    assert 0.75 * budget.max_bytes < max(peaks) < 0.92 * budget.max_bytes
    if "watch" not in options:  # The sampler knows nothing of what is only watched.
        assert max(peaks[: len(sampler.worst_batches())]) == pytest.approx(max(peaks), rel=0.01)


@pytest.mark.parametrize(
    ("layouts", "options"),
    [
        ({"frames": ab.Pad(axes=0, multiple_of=64)}, {}),
        (None, {"multiple_of": 64}),
        (None, {"max_shapes": 2}),
        (None, {"cost": lambda count, length: count * (length + 30)}),
    ],
)
def test_the_budget_suits_the_loader_with_the_same_options(layouts, options):
    model = Mlp()
    budget = fit(model, layouts=layouts, real="real", **options)
    loader = DataLoader(
        CLIPS, layouts=layouts, real="real", sizes=LENGTHS, budget=budget, shuffle=True, **options
    )
    largest = max(loader, key=lambda batch: batch["frames"].numel())
    assert budget.peak == pytest.approx(measured(model, [largest])[0], rel=0.02)
    assert 0.8 * MIB < budget.peak <= 0.9 * MIB


def test_optimiser_state_counts_even_if_the_trial_steps_skip_the_update():
    model = Mlp(200)
    adam, sgd = (kind(model.parameters(), 0.1) for kind in (torch.optim.Adam, torch.optim.SGD))
    heavy, light = (
        fit_budget(
            lambda batch: model(batch).backward(), CLIPS, LENGTHS, model=model, optimizer=o, max_bytes=2 * MIB
        )
        for o in (adam, sgd)
    )
    state = 2 * sum(parameter.nbytes for parameter in model.parameters())
    assert heavy.trials[1].peak - light.trials[1].peak == pytest.approx(state, rel=0.01)
    assert heavy < light
    assert not adam.state


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_everything_is_left_as_it_was(trained, fails):
    model, generator = nn.Sequential(Cnn(4, 2), nn.Dropout()), torch.Generator()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", growth_interval=1)
    schedule, average = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), copy.deepcopy(model)
    calls = []

    def step(batch):
        model.train()
        optimizer.zero_grad()
        noise = random.random() + np.random.rand() + torch.rand((), generator=generator)
        scaler.scale(model(batch) * noise).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        average.load_state_dict(model.state_dict())
        calls.append(1)
        if fails and len(calls) == 3:
            raise KeyError("the user's own")

    def state():
        parts = [part.state_dict() for part in (model, optimizer, scaler, schedule, average)]
        randomness = [random.getstate(), np.random.get_state(), torch.get_rng_state(), generator.get_state()]
        return repr_exactly([parts, randomness, [p.grad for p in model.parameters()], model.training])

    if trained:
        step(PACKING(IMAGES[:2]))
    model.eval()
    before, preserve = state(), [scaler, schedule, average, generator]
    options = {"model": model, "max_bytes": MIB, "collate_fn": PACKING, "preserve": preserve, "max_trials": 4}
    if fails:
        with pytest.raises(KeyError, match="the user's own"):
            fit_budget(step, IMAGES, SIZES, **options)
    else:
        fit_budget(step, IMAGES, SIZES, **options)
    assert len(calls) >= 3
    assert state() == before
    calls.clear()
    step(PACKING(IMAGES[:2]))
    assert state() != before


@pytest.fixture
def unfrozen():
    """The search for leaves meets every object in the process, as it does for a user. conftest.py hides most."""
    gc.unfreeze()
    yield
    gc.freeze()


@pytest.mark.usefixtures("unfrozen")
@pytest.mark.parametrize("earlier", [None, 3.0])
@pytest.mark.parametrize("update", ["never", "optimiser", "named optimiser", "by hand"])
@pytest.mark.parametrize("accumulated", [False, True])
def test_a_leaf_outside_the_model_is_left_as_it_was(accumulated, update, earlier):
    model, temperature = Mlp(), torch.tensor(2.0, requires_grad=True)
    optimizer, options = torch.optim.SGD([temperature], 1e-6), {}
    if earlier is not None:
        temperature.grad = torch.tensor(earlier)
    if update == "named optimiser":
        options["optimizer"] = optimizer
    if update == "by hand":
        options["preserve"] = [temperature]

    def loss_fn(batch):
        return checkpoint(lambda total: total / temperature, model(batch), use_reentrant=True), 1

    def step(batch):
        if "optimiser" in update:
            optimizer.zero_grad()
        if accumulated:
            accumulate(model, [batch], loss_fn)
        else:
            loss_fn(batch)[0].backward()
        if "optimiser" in update:
            optimizer.step()
        if update == "by hand":
            temperature.data += 1

    fit_budget(step, CLIPS[:4], LENGTHS[:4], model=model, max_bytes=MIB, epochs=1, max_trials=3, **options)
    assert temperature == 2
    assert temperature.grad == earlier


def test_tensors_that_the_step_does_not_reach_are_not_touched():
    bystander, lazy, meta = nn.Linear(1, 1), nn.LazyLinear(1), nn.Linear(1, 1, device="meta")
    bystander(torch.ones(1)).backward()
    meta(torch.ones(1, device="meta")).backward()
    before = [bystander.weight.grad, meta.weight.grad]
    fit(Mlp(), max_trials=3)
    assert bystander.weight.grad is before[0]
    assert meta.weight.grad is before[1]
    assert lazy.has_uninitialized_params()


def repr_exactly(value):
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.tolist()
    if isinstance(value, dict):
        return {key: repr_exactly(item) for key, item in value.items()}
    return [repr_exactly(item) for item in value] if isinstance(value, (list, tuple)) else value


def test_accumulate_in_the_step_does_not_hide_that_a_batch_is_too_large(caplog):
    model = Transformer(16, 1)

    def step(batch):
        accumulate(model, [batch], lambda piece: (model(piece), 1))
        model.zero_grad()

    def plain(batch):
        model(batch).backward()
        model.zero_grad()

    budgets = [fit_budget(s, CLIPS, LENGTHS, model=model, max_bytes=3 * MIB, epochs=1) for s in (step, plain)]
    assert budgets[0] == pytest.approx(budgets[1], rel=0.05)
    assert not caplog.messages


def test_memory_that_the_sizes_do_not_explain_gives_a_warning():
    with pytest.warns(ab.BatchWarning, match='watch={"boxes": counts}'):
        fit(BoxHead(), IMAGES, SIZES, max_bytes=8 * MIB, collate_fn=PACKING)


def test_a_sample_that_no_budget_can_hold_is_named_and_can_be_skipped():
    clips, lengths = [*CLIPS, {"frames": torch.ones(5000, 8)}], [*LENGTHS, 5000]
    with pytest.raises(torch.OutOfMemoryError, match=r'(?s)dataset index 90 of size 5000.*oversize="skip"'):
        fit(Mlp(), clips, lengths)
    budget = fit(Mlp(), clips, lengths, oversize="skip")
    assert budget == pytest.approx(fit(Mlp()), rel=0.05)


def test_a_dataset_that_fits_whole_gets_one_batch():
    budget = fit(Mlp(), CLIPS[:5], LENGTHS[:5], max_bytes=100 * MIB)
    assert budget == 5 * LENGTHS[:5].max()


def test_the_private_mode_is_found_and_the_public_profiler_agrees(monkeypatch):
    profiled, growth = [], _meters.allocator_growth
    monkeypatch.setattr(_meters, "allocator_growth", lambda *args: profiled.append(1) or growth(*args))
    watched = fit(Mlp(), max_trials=5)
    assert not profiled
    # PyTorch needs the module itself, so it is hidden from anybatch alone.
    monkeypatch.setattr(_meters, "import_module", lambda name: sys)
    public = fit(Mlp(), max_trials=5)
    assert len(profiled) == len(public.trials)
    assert public == pytest.approx(watched, rel=0.05)
    with pytest.raises(torch.OutOfMemoryError, match="No budget fits"):
        fit(Mlp(), max_bytes=10_000)


def test_a_tensor_without_a_version_always_looks_changed():
    class Uncounted(torch.Tensor):
        _version = None

    plain, uncounted = torch.ones(2), torch.ones(2).as_subclass(Uncounted)
    before = version_of(plain)
    assert version_of(plain) == before != version_of(plain.add_(1))
    assert version_of(uncounted) != version_of(uncounted)


def test_the_budget_is_saved_as_a_plain_integer():
    budget = fit(Mlp(), max_trials=3)
    assert len(budget.trials) == 3
    assert b"anybatch" not in pickle.dumps(budget)
    assert pickle.loads(pickle.dumps(budget)) == budget


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_bytes": None}, r"max_bytes=8 \* 2\*\*30"),
        ({"max_bytes": 0.9}, "number of bytes"),
        ({"max_bytes": "8GB"}, "number of bytes"),
        ({"headroom": 10}, "share of the limit"),
        ({"budget": 5}, "takes no budget="),
        ({"sizes": LENGTHS[:5]}, "5 rows, but the dataset has 90"),
        ({"watch": COUNTS[:5]}, "watch has 5 rows"),
        ({"max_trials": 1}, "at least 3"),
        ({"max_shapes": 2, "collate_fn": list}, "anybatch.Collate"),
        ({"fill": 0, "collate_fn": list}, "cannot go with collate_fn"),
        ({"multiple": 8}, "multiple"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(Mlp(), **options)


def test_memory_taken_only_on_first_seeing_a_shape_is_not_the_batchs(monkeypatch):
    model, shapes = Mlp(), []

    def step(batch):
        # As multi-scale training does, the step draws a size.
        frames = batch["frames"].repeat(1, 1, random.randint(1, 2))
        if frames.shape not in shapes:
            torch.empty(MIB // 2, dtype=torch.uint8)
        shapes.append(frames.shape)
        model({"frames": batch.pop("frames")}).backward()

    monkeypatch.setattr(_trial_steps, "autotunes", lambda device: True)
    budget = fit_budget(step, CLIPS, LENGTHS, model=model, max_bytes=MIB, epochs=1, max_trials=4)
    assert shapes[::2] == shapes[1::2]
    assert len(shapes) == 2 * len(budget.trials)
    assert budget.trials[0].peak < MIB // 2


def test_cudnn_autotunes_on_cuda_alone_and_only_when_asked(monkeypatch):
    assert not _meters.autotunes(torch.device("cuda"))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert _meters.autotunes(torch.device("cuda"))
    assert not _meters.autotunes(torch.device("cpu"))


def test_the_trials_leave_the_dataset_alone():
    class Counting:
        reads = 0

        def __len__(self):
            return 60

        def __getitem__(self, index):
            self.reads += 1
            return torch.ones(index + 1, 16)

    model, dataset = torch.nn.Linear(16, 256), Counting()
    budget = fit_budget(
        lambda batch: model(batch).tanh().sum().backward(),
        dataset,
        range(1, 61),
        model=model,
        max_bytes=2**21,
    )
    assert len(budget.trials) > 1
    assert dataset.reads == 0


def test_a_trial_keeps_no_gradient_alive_that_the_step_frees(monkeypatch):
    model, kept = Mlp(), []

    def step(batch):
        if model[0].weight.grad is not None:
            earlier = weakref.ref(model[0].weight.grad)
            model.zero_grad()
            kept.append(earlier() is not None)
        model(batch).backward()

    def peak_as_on_cuda(self, work, held):
        """The allocator counts there, so the meter never reads `held`."""
        work()
        return MIB // 2

    monkeypatch.setattr(_meters.LiveTensorMeter, "peak", peak_as_on_cuda)
    fit_budget(step, CLIPS, LENGTHS, model=model, max_bytes=MIB, epochs=1, max_trials=3)
    assert kept == [False, False]
