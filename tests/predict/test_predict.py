import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import anybatch as ab
from anybatch._core._models import uncompiled
from anybatch.torch import exact, predict
from anybatch.torch._exact import lowerings_made
from anybatch.torch._predict import _adapter
from anybatch.torch._predict._adapter import ModelAdapter
from tests.predict.models import RowByRow, classifier, images

routes = pytest.mark.parametrize("route", ["fastest", "batched"])


def loop(model, samples):
    with torch.no_grad():
        return [model(sample[None])[0] for sample in samples]


@pytest.fixture
def batches(monkeypatch):
    """The shape of each padded batch that goes to `exact`."""
    shapes, original = [], ModelAdapter.run_batch

    def watched(self, items):
        largest = np.max([item.shapes[0] for item in items], axis=0)
        shapes.append((len(items), *largest.tolist()))
        return original(self, items)

    monkeypatch.setattr(ModelAdapter, "run_batch", watched)
    return shapes


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(3, 40), max_size=14)
    | st.lists(st.integers(3, 40), min_size=40, max_size=60),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 6),
            "budget": st.none() | st.integers(10, 300),
            "buffer_size": st.none() | st.integers(1, 9),
            "route": st.sampled_from(["fastest", "batched"]),
            "lazy": st.booleans(),
        }
    ),
)
def test_results_are_those_of_the_loop_in_its_order(lengths, options):
    model = nn.Sequential(nn.Conv1d(2, 3, 3, 2), nn.GroupNorm(1, 3), nn.Conv1d(3, 2, 3, padding=1))
    samples = [torch.randn(2, length) for length in lengths]
    assert_close(list(predict(model, samples, **options)), loop(model, samples), atol=1e-4, rtol=1e-4)


def test_similar_sizes_share_a_batch_within_the_budget(batches):
    model, samples = nn.Conv1d(1, 1, 1), [torch.ones(1, n) for n in (5, 90, 6, 91, 300, 7)]
    predict(model, samples, route="batched", batch_size=3, budget=200)
    assert sorted(batches) == [(2, 1, 91), (3, 1, 7)]


@routes
def test_the_model_runs_in_evaluation_mode_and_is_left_as_it_was(route):
    model, samples = classifier(), images()
    expected, state = loop(model, samples), {key: value.clone() for key, value in model.state_dict().items()}
    model.train()[0].eval()
    results = predict(model, samples, route=route)
    assert_close(results, expected)
    assert not any(result.requires_grad for result in results)
    assert [module.training for module in (model, model[0], model[1])] == [True, False, True]
    assert_close(model.state_dict(), state)


@routes
def test_samples_are_not_written_to_and_results_own_their_memory(route):
    samples = [torch.full((n,), -1.0) for n in (2, 50, 3, 4, 5)]
    results = predict(nn.ReLU(inplace=True), samples, route=route)
    assert all((sample == -1).all() for sample in samples)
    assert [result.untyped_storage().nbytes() for result in results] == [sample.nbytes for sample in samples]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 3, bidirectional=True, batch_first=True)

    def forward(self, ids, audio, gain, mode="sum"):
        tags, (last, _) = self.lstm(self.embed(ids))
        return {"tags": tags, "last": last, "pair": (getattr(audio, mode)(1) * gain, None)}


@routes
@pytest.mark.parametrize("form", [dict, tuple])
def test_several_inputs_and_nested_outputs(route, form):
    model, rng = Tagger(), np.random.default_rng(0)
    samples = [
        {"ids": [1, 5, 2, 8, 3][:n], "audio": rng.random(9 - n, "float32"), "gain": n / 2, "mode": mode}
        for n, mode in [(1, "sum"), (4, "sum"), (2, "mean"), (5, "sum"), (3, "mean")]
    ]
    results = predict(model, [s if form is dict else tuple(s.values()) for s in samples], route=route)
    for sample, result in zip(samples, results, strict=True):
        tensors = [torch.tensor(sample[key])[None] for key in ("ids", "audio", "gain")]
        alone = model(*tensors, sample["mode"])
        assert_close(result["tags"], alone["tags"][0])
        assert_close(result["last"], alone["last"][:, 0])
        assert_close(result["pair"], (alone["pair"][0][0], None))


@routes
def test_a_model_may_take_the_whole_dict(route):
    samples = [{"x": torch.rand(n), "y": torch.rand(7 - n)} for n in range(1, 6)]
    results = predict(lambda batch: batch["x"].mean(1) + batch["y"].amax(1), samples, route=route)
    assert_close(results, [sample["x"].mean() + sample["y"].max() for sample in samples])


def test_an_output_with_no_batch_axis_keeps_its_shape():
    samples = [torch.tensor(values) for values in ([0.0, 1.0], [1.0, 1.0, 1.0], [0.0])]
    results = predict(lambda batch: batch.nonzero(), samples)
    assert [tuple(result.shape) for result in results] == [(1, 2), (3, 2), (0, 2)]


class Labelled(torch.utils.data.Dataset):
    def __init__(self):
        self.images = images()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index % len(self)], {"name": str(index)}


@pytest.mark.parametrize("inputs", [0, "0", lambda sample: sample[0]])
def test_inputs_picks_the_part_for_the_model(inputs):
    model, dataset = classifier(), Labelled()
    with pytest.raises(TypeError, match=r"(?s)Sample \d.*inputs=0"):
        predict(model, dataset)
    assert_close(predict(model, dataset, inputs=inputs), loop(model, dataset.images))


def test_a_loader_without_batches_can_read_ahead():
    model, dataset = classifier(), Labelled()
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1, timeout=60)
    assert_close(predict(model, loader, inputs=0), loop(model, dataset.images))


def test_lazy_results_come_from_an_endless_stream_and_leave_the_caller_alone():
    model, read = nn.Dropout().train(), itertools.count()
    results = predict(model, (torch.full((1 + n % 7,), float(n)) for n in read), lazy=True, buffer_size=10)
    assert [next(results)[0].item() for _ in range(12)] == list(range(12))
    assert (next(read), model.training, torch.is_grad_enabled()) == (20, True, True)


def test_the_progress_bar_counts_samples(capsys, monkeypatch):
    monkeypatch.setattr("anybatch._sizes._find.PROGRESS_DELAY", 0)
    predict(classifier(), images(), progress=False)
    assert not capsys.readouterr().err
    predict(classifier(), images())
    assert "/5 " in capsys.readouterr().err


def test_a_compiled_model_is_unwrapped():
    model = classifier()
    assert uncompiled(torch.compile(model, backend="eager")) is uncompiled(model) is model


@routes
def test_a_sample_that_the_model_rejects_is_named_by_its_position(route):
    samples = [torch.ones(1, n) for n in (9, 8, 30, 31, 7, 2, 12)]
    with pytest.raises(RuntimeError, match=r"(?s)Sample 5, of shape \(1, 2\).*Kernel size"):
        predict(nn.Conv1d(1, 1, 5), samples, route=route, buffer_size=4)


def test_a_grey_image_is_not_padded_to_colour():
    with pytest.raises(RuntimeError, match=r"(?s)Sample 5, of shape \(1, 9, 9\).*channels"):
        predict(classifier(), [*images(), torch.ones(1, 9, 9)], route="batched")


def test_a_batch_that_runs_out_of_memory_is_halved(batches, monkeypatch):
    watched = ModelAdapter.run_batch

    def limited(self, items):
        # More than the address space: the allocator's own error, with no memory taken.
        return watched(self, items) if len(items) <= 2 else torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(ModelAdapter, "run_batch", limited)
    model, samples = classifier(), images(*[(9, 9)] * 16)
    assert_close(predict(model, samples, route="batched", batch_size=8), loop(model, samples))
    assert [shape[0] for shape in batches] == [2] * 8


def test_what_exact_cannot_batch_is_warned_of_only_if_batches_were_asked_for():
    model, samples = nn.Sequential(nn.Conv2d(3, 2, 1), RowByRow()), images() * 8
    expected = loop(model, samples)
    assert_close(predict(model, samples), expected)
    with pytest.warns(ab.BatchWarning):
        assert_close(predict(model, samples, route="batched"), expected)


def test_a_handful_of_small_samples_is_batched(batches):
    model, samples = classifier(), images()
    assert_close(predict(model, samples), loop(model, samples))
    assert len(batches) == 1


def test_samples_that_fill_the_cache_run_alone():
    model, samples = classifier(), [torch.rand(3, 700, 700 + n) for n in range(3)]
    results, report = predict(model, samples, with_report=True)
    assert_close(results, loop(model, samples))
    assert report.reasons["a batch would be no faster"] == 2


def test_batches_go_on_while_they_save_time_and_stop_where_the_model_falls_back():
    class Stepwise(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (x.data_ptr() > 0)

    layers, samples = [nn.Linear(600, 600) for _ in range(4)], [torch.rand(3 + n % 7, 600) for n in range(48)]
    assert predict(nn.Sequential(*layers), samples, with_report=True)[1].batched == 48
    report = predict(Stepwise(*layers), samples, with_report=True)[1]
    assert (report.partly_batched, report.alone) == (16, 32)


def test_equal_calls_give_equal_bits():
    model, samples = classifier(), images() * 8
    assert all(map(torch.equal, predict(model, samples), predict(model, samples)))


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((nn.ReLU(), []), {"batch_size": 0}, "batch_size"),
        ((nn.ReLU(), []), {"budget": 0}, "budget"),
        ((nn.ReLU(), []), {"route": "fast"}, "route"),
        ((nn.ReLU(), {"x": 1}), {}, "samples must be"),
        ((nn.ReLU, []), {}, "Expected a model"),
        ((nn.ReLU(), ["a.jpg"]), {}, "Sample 0 is a str"),
    ],
)
def test_bad_arguments(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        predict(*arguments, **options)


def test_a_second_call_lowers_nothing_and_sees_new_weights():
    model, samples = classifier(), images()
    fast = exact(model, with_sizes=True)
    predict(fast, samples, route="batched")
    lowered = lowerings_made(fast)
    model[0].weight.data.mul_(2)
    results = predict(fast, samples, route="batched")
    assert lowerings_made(fast) == lowered
    assert_close(results, loop(model, samples))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_result_may_be_sparse(lazy):
    samples = [torch.rand(2, length) for length in (3, 5, 4)]
    results = predict(lambda x: x[0].to_sparse(), samples, lazy=lazy, keep_batch_axis=True)
    assert_close([result.to_dense() for result in results], samples)


def test_calls_on_single_samples_of_new_sizes_soon_lower_nothing(monkeypatch):
    model = classifier()
    for side in (20, 21):
        predict(model, [torch.rand(3, side, side)])
    wrappers = []
    monkeypatch.setattr(_adapter, "estimate_of", wrappers.append)
    predict(model, [torch.rand(3, 25, 31)])
    assert [(lowerings_made(fast), fast.fallbacks) for fast in wrappers] == [(0, ())]
