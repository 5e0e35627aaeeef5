"""Samples that take different paths: what runs again, and that BatchNorm still sees the whole batch."""

import copy
import itertools
import math
import random
import types
import warnings

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from anybatch import BatchError, BatchWarning
from tests.exact.loop import assert_close, assert_exact, disturb, draw, exact, loss_of, pad, torch
from tests.exact.test_model_code import Inside, Twice

nn, F = torch.nn, torch.nn.functional
SHAPES = [(2, 4), (2, 9), (2, 6), (2, 9), (2, 5)]
pytestmark = pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")


class Convolutions(TorchDispatchMode):
    """Notes how many samples each convolution gets."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.convolution.default:
            self.rows.append(len(args[0]))
        return function(*args, **(kwargs or {}))


def convolutions_in(fast, samples):
    fast(*pad(samples))
    with Convolutions() as seen:
        fast(*pad(samples))
    return seen.rows


def scripted(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(function)


@scripted
def ramp_like(x):
    return torch.arange(x.size(2))


APART = {
    "parity": lambda x: x.flip(2) if x.shape[2] % 2 else x,
    "range": lambda x: sum(x[..., t : t + 1] * t for t in range(x.shape[2])) + x,
    "item": lambda x: x * x.detach().max().item(),
    "values": lambda x: x * 2 if x[0, 0, 0] * 1000 % 2 > 1 else x - 1,
    "numpy": lambda x: x + torch.from_numpy(x.detach().numpy().cumsum(2)),
    "custom gradient": lambda x: Twice.apply(x * 1),
    "script that reads only a size": lambda x: x * ramp_like(x),
    "gradient hook": lambda x: (y := x * 1, y.requires_grad and y.register_hook(torch.neg))[0],
}


@pytest.mark.parametrize("name", APART)
def test_the_layers_around_a_submodule_that_goes_apart_run_on_the_whole_batch(name):
    model = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), Inside(APART[name]), nn.Conv1d(2, 2, 3, padding=1))
    fast = assert_exact(model, draw(SHAPES), strict=False)
    assert [note.partition(" (Inside) ")[0] for note in fast.fallbacks] == ["'1'"] * (name != "parity")
    assert convolutions_in(fast, draw(SHAPES)) == [5, 5]
    assert fast(*pad(draw(SHAPES))).shape == (5, 2, 9)


def test_nothing_is_computed_twice_for_a_branch_on_sizes():
    conv = nn.Conv1d(2, 2, 1)
    assert convolutions_in(exact(lambda x: APART["parity"](conv(x)), strict=True), draw(SHAPES)) == [2, 3]


def test_work_before_a_branch_on_values_does_not_grow_with_the_square_of_the_batch():
    conv = nn.Conv1d(2, 2, 1)
    fast = exact(lambda x: APART["item"](conv(x)))
    assert sum(convolutions_in(fast, draw(SHAPES * 4))) <= 3 * 20


NUMBERS = {
    "int": lambda x: x[..., : int(x.shape[2] * 0.7)],
    "sqrt": lambda x: x / math.sqrt(x.shape[2]),
    "len": lambda x: x * torch.linspace(0, 1, len(x[0, 0])),
    "a message": lambda x: (f"{x.shape}", x + 1)[1],
    "a count": lambda x: x[..., : int((x[0, 0] * 0 == 0).sum()) - 1],
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_size_as_a_plain_number_stays_batched_where_the_calls_are_the_same(name):
    conv = nn.Conv1d(2, 2, 3, padding=1)
    model = nn.Sequential(Inside(lambda x: conv(NUMBERS[name](x))), nn.Softmax(2))
    assert convolutions_in(assert_exact(model, draw(SHAPES)), draw(SHAPES)) == [5]


LEFT = {}
COUNTER = itertools.count(1)


class Telling(nn.Module):
    """Passes a number to its caller by other ways than its output."""

    def __init__(self, way):
        super().__init__()
        self.way, self.box = way, {}

    def forward(self, x, notes):
        number = int(x.shape[2])
        if self.way == "attribute":
            self.number = number
        elif self.way == "tensor":
            self.number = x.sum() + number
        else:
            {"nested": self.box, "argument": notes, "global": LEFT}[self.way]["number"] = number
        return x * 2


@pytest.mark.parametrize("way", ["attribute", "tensor", "nested", "argument", "global"])
def test_what_a_submodule_leaves_for_its_caller_is_each_samples_own(way):
    inner = Telling(way)

    def model(x):
        notes = {}
        y = inner(x, notes)
        return y * {**vars(inner), **inner.box, **notes, **(LEFT if way == "global" else {})}["number"]

    assert_exact(model, draw(SHAPES), strict=False)


class Consuming(nn.Module):
    gain = None

    def forward(self, x, options, *, keywords=None):
        gain, self.gain = self.gain or 1, None
        return APART["parity"](x) * gain * options.pop("gain", 1) * (keywords or {}).pop("gain", 1)


@pytest.mark.parametrize("way", ["attribute", "argument", "keyword"])
def test_what_a_submodule_uses_up_is_there_for_every_sample(way):
    inner = Consuming()

    def model(x):
        inner.gain = 3 if way == "attribute" else None
        keywords = {"keywords": {"gain": 3}} if way == "keyword" else {}
        return inner(x, {"gain": 3} if way == "argument" else {}, **keywords)

    assert_exact(model, draw(SHAPES))


def test_what_a_submodule_leaves_on_its_caller_or_its_output_is_each_samples_own():
    outer = nn.Sequential(Inside(lambda x: setattr(outer, "number", int(x.shape[2])) or x * 2))
    outer.append(Inside(lambda x: x * outer.number))
    assert_exact(outer, draw(SHAPES), strict=False)

    marking = Inside(lambda x: (y := APART["parity"](x) * 1, setattr(y, "gain", 4))[0])
    assert_exact(lambda x: (y := marking(x)) * getattr(y, "gain", 1), draw(SHAPES))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, factor):
        ctx.factor = factor
        return weight.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


@pytest.mark.parametrize("keeps_a_size", [False, True])
def test_a_custom_backward_pass_of_a_weight_is_kept(keeps_a_size):
    def body(x):
        if keeps_a_size:
            return x * Scaled.apply(model.weight, 1 / x.shape[2])
        return x * Scaled.apply(model.weight, 2) / math.sqrt(x.shape[2])

    model = Inside(body)
    model.weight = nn.Parameter(torch.tensor(1.3))
    assert_exact(model, draw(SHAPES), strict=False)


def test_an_object_that_collects_tensors_is_refused_for_samples_that_run_in_groups():
    def model(x, cache):
        cache.keys = torch.cat([*cache.keys, x], 2)[None]
        return APART["parity"](cache.keys[0])

    batch, sizes = pad(draw(SHAPES))
    with pytest.raises(BatchError, match=r"stores tensors in an argument \(SimpleNamespace\)"):
        exact(model)(batch, types.SimpleNamespace(keys=[]), (sizes, None))


def test_a_submodule_that_edits_its_input_or_returns_it():
    for body in (lambda x: x.mul_(len(x[0, 0])) * 2, APART["parity"]):
        inner = Inside(body)

        def model(x, inner=inner):
            y = x * 1
            inner(y).add_(1)
            return y

        assert_exact(model, draw(SHAPES), strict=False)


def test_a_submodule_that_returns_a_new_tensor_and_a_view_of_it():
    def totals(x):
        total = torch.zeros(1, 4)
        total[0] += x.sum()
        return total, total[:, :2]

    inner = Inside(totals)

    def model(x):
        whole, part = inner(x)
        whole.mul_(3)
        return part

    assert_exact(model, draw(SHAPES), strict=False, grad=False)


def test_a_caller_catches_an_error_of_only_some_samples():
    def picky(x):
        if x.shape[2] == 9:
            raise KeyError
        return x * 2

    def model(x, inner=Inside(picky)):  # noqa: B008
        try:
            return inner(x)
        except KeyError:
            return -x

    assert_exact(model, draw(SHAPES))


def test_a_fallback_lasts_for_its_own_call():
    model, samples = lambda x: x / 100 if x.abs().max() > 100 else x, draw(SHAPES)
    fast = assert_exact(model, [samples[0] * 1000, *samples[1:]], strict=False)
    assert fast.fallbacks == ("the model branches on the values of a sample",)
    assert not assert_exact(model, samples, fast=fast).fallbacks


class Normed(nn.Module):
    """Two BatchNorm layers, with the code that goes apart in one of several places."""

    def __init__(self, apart, place):
        super().__init__()
        self.apart, self.place = apart, place
        self.conv, self.first, self.second = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.BatchNorm1d(2)

    def stages(self):
        stages = [self.conv, self.first, torch.tanh, self.second]
        stages.insert(self.place, self.apart)
        return stages

    def forward(self, x):
        for stage in self.stages():
            x = stage(x)
        return x


def in_lockstep(model, samples):
    """The samples one at a time, but laid end to end in each BatchNorm."""
    outputs = [x[None] for x in samples]
    for stage in model.stages():
        if isinstance(stage, nn.BatchNorm1d):
            outputs = stage(torch.cat(outputs, 2)).split([y.shape[2] for y in outputs], 2)
        else:
            outputs = [stage(y) for y in outputs]
    return outputs


def assert_whole_batch_statistics(model, nested):
    model = disturb(model).double()
    twin, samples = copy.deepcopy(model), draw(SHAPES, dtype=torch.float64)
    found = exact(nn.Sequential(model) if nested else model).per_sample(*pad(samples))
    expected = in_lockstep(twin, samples)
    (loss_of(found) + loss_of(expected)).backward()
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-9)
    for a, b in zip(model.parameters(), twin.parameters()):
        assert_close(a.grad, b.grad, 1e-9)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("place", [1, 2, 4])
@pytest.mark.parametrize("name", ["parity", "range", "item", "values"])
def test_batch_norm_sees_the_whole_batch_on_any_path(name, place, nested):
    assert_whole_batch_statistics(Normed(APART[name], place), nested)


@pytest.mark.parametrize("name", APART)
def test_batch_norm_sees_the_whole_batch_around_a_submodule_that_falls_back(name):
    assert_whole_batch_statistics(Normed(Inside(APART[name]), 2), nested=False)


def test_samples_that_run_again_keep_the_dropout_that_batch_norm_has_seen():
    norm = nn.BatchNorm1d(2, affine=False)

    def model(x):
        dropped = F.dropout(x)
        return APART["parity"](torch.cat([dropped, norm(dropped)], 1))

    both = torch.cat(exact(model).per_sample(*pad(draw(SHAPES))), 2)
    assert_close(both[:, 2:], F.batch_norm(both[:, :2], None, None, training=True))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("chance", [random.random, lambda: torch.rand(())])
def test_a_layer_that_is_skipped_by_chance_is_skipped_on_every_path(chance, nested):
    norm = nn.BatchNorm1d(2)
    model = Inside(lambda x: norm(APART["parity"](x)) if chance() < 0.5 else APART["parity"](x) * 0)
    fast = exact(nn.Sequential(model) if nested else model, strict=True)
    random.seed(0)
    torch.manual_seed(0)
    passed = [{bool(y.any()) for y in fast.per_sample(*pad(draw(SHAPES)))} for _ in range(8)]
    assert {len(outcomes) for outcomes in passed} == {1}
    assert 0 < passed.count({True}) == norm.num_batches_tracked < 8


def refused(norm):
    return {
        "a plain call": lambda x: norm(Twice.apply(x.requires_grad_() * 1)),
        "other values in each run": lambda x: APART["parity"](norm(x * next(COUNTER))),
        "only some samples": lambda x: norm(x) if x.shape[2] % 2 else x,
        "values that need the others": lambda x: APART["item"](norm(APART["parity"](x))),
    }


@pytest.mark.parametrize("name", refused(None))
def test_batch_norm_that_cannot_see_the_whole_batch_is_refused_with_a_fix_that_works(name):
    norm = nn.BatchNorm1d(2)
    model = nn.Sequential(Inside(refused(norm)[name]))
    model[0].norm = norm
    with pytest.raises(BatchError, match="BatchNorm in training needs the whole batch") as error:
        exact(model)(*pad(draw(SHAPES)))
    exec(
        str(error.value).partition("statistics:\n")[2].replace("\n  ", "\n").strip(),
        {"model": model, "torch": torch},
    )
    assert len(exact(model)(*pad(draw(SHAPES)))) == 5


def test_a_sample_that_is_too_small_is_named_in_training_too():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Conv1d(2, 2, 5))
    with pytest.raises(RuntimeError, match=r"batch item 2, of shape \(2, 4\)"):
        exact(model)(*pad(draw([(2, 9), (2, 6), (2, 4)])))


def test_running_out_of_memory_is_raised_and_leaves_no_mark():
    class Short(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.convolution.default and len(args[0]) > 1:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            return function(*args, **(kwargs or {}))

    fast = exact(model := nn.Conv1d(2, 2, 3), strict=True)
    with pytest.raises(RuntimeError, match="allocate memory"), Short():
        fast(*pad(draw(SHAPES)))
    assert_exact(model, draw(SHAPES), fast=fast)


AXES = {
    "a single box": (lambda x: x[0].T[:: x.shape[2]], (5, 1, 2)),
    "a single box by a mask": (lambda x: x[0].T[torch.arange(x.shape[2]) == 0], (5, 1, 2)),
    "a single box through NumPy": (lambda x: torch.from_numpy(x.numpy()[0].T[:1]), (5, 1, 2)),
    "an axis that the model adds": (lambda x: x.sum()[None], (5,)),
    "the second axis": (lambda x: x.sum(2)[None], (1, 5, 2)),
    "the second axis, without a rule": (lambda x: torch.median(x[None], 3).values, (1, 5, 2)),
    "the second axis, after a loop": (lambda x: sum(x[None, ..., t] for t in range(x.shape[2])), (1, 5, 2)),
    "the second axis, in a plain call": (lambda x: x.sum(2)[None] * (x.data_ptr() > 0), (1, 5, 2)),
}


@pytest.mark.parametrize("name", AXES)
def test_the_batch_axis_is_never_guessed_from_a_length_of_one(name):
    model, shape = AXES[name]
    assert exact(model)(*pad(draw(SHAPES))).shape == shape


def test_an_axis_that_nothing_can_tell_is_refused():
    fast = exact(lambda x: x.view(1, 2, x.shape[2]) * (x.data_ptr() > 0))
    with pytest.raises(BatchError, match="per_sample"), pytest.warns(BatchWarning):
        fast(*pad(draw(SHAPES)))
    assert [y.shape[1:] for y in fast.per_sample(*pad(draw(SHAPES)))] == SHAPES
