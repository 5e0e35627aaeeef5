"""The model's Python runs on every call, so its state, side effects and hooks are those of a plain call."""

import collections
import contextlib
import gc
import math
import os
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anybatch import BatchError, BatchWarning
from anybatch.torch._exact import lowerings_made
from tests.exact.loop import assert_close, assert_exact, disturb, draw, exact, pad, torch
from tests.exact.test_model_code import BATCHES, Inside

from torch.nn.attention import SDPBackend, sdpa_kernel  # isort: skip

nn, F = torch.nn, torch.nn.functional
GAIN = 1
SETTINGS = collections.UserDict(deep=[types.SimpleNamespace(gain=1)])


def helper():
    return GAIN * SETTINGS["deep"][0].gain * float(os.environ.get("ANYBATCH_TEST_GAIN", 1))


class Tuned(nn.Module):
    shift = 0

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)
        self.gain, self.flags, self.array, self.table = 1, set(), np.ones(2, np.float32), torch.ones(1)
        self.register_buffer("switch", torch.tensor(True))

    @property
    def bonus(self):
        return len(self.flags) + self.shift

    def forward(self, x):
        y = self.norm(self.conv(x)) * self.gain * helper() * float(self.array[0]) * self.table + self.bonus
        return y if self.switch else -y


CHANGES = {
    "attribute": lambda m, patch: setattr(m, "gain", 3),
    "class attribute": lambda m, patch: patch.setattr(Tuned, "shift", 3),
    "method": lambda m, patch: patch.setattr(Tuned, "forward", lambda self, x: -self.conv(x)),
    "set": lambda m, patch: m.flags.add("a"),
    "array": lambda m, patch: m.array.fill(3),
    "plain tensor": lambda m, patch: m.table.fill_(3),
    "branch on a buffer": lambda m, patch: m.switch.fill_(False),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 3),
    "deep setting": lambda m, patch: patch.setattr(SETTINGS["deep"][0], "gain", 3),
    "environment": lambda m, patch: patch.setenv("ANYBATCH_TEST_GAIN", "3"),
    "weights": lambda m, patch: disturb(m, seed=5),
    "parameter data": lambda m, patch: setattr(m.conv.weight, "data", torch.ones(2, 2, 5, 5)),
    "submodule": lambda m, patch: setattr(m, "norm", nn.GroupNorm(1, 2)),
    "option of a layer": lambda m, patch: setattr(m.conv, "stride", (2, 2)),
    "frozen": lambda m, patch: m.conv.requires_grad_(False),
    "hook": lambda m, patch: m.conv.register_forward_hook(lambda _, __, y: y - y.mean()),
    "pre-hook": lambda m, patch: m.conv.register_forward_pre_hook(lambda _, args: args[0].flip(3)),
    "parametrisation": lambda m, patch: nn.utils.parametrizations.weight_norm(m.conv),
    "patched PyTorch": lambda m, patch: patch.setattr(F, "batch_norm", lambda x, *args: x * 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_call_sees_any_change(name, monkeypatch):
    model, samples = disturb(Tuned()).eval(), draw(BATCHES[0])
    fast = assert_exact(model, samples)
    CHANGES[name](model, monkeypatch)
    assert_exact(model, samples, fast=fast)


def test_the_python_runs_once_a_call_and_each_operation_is_lowered_once():
    runs = []
    model = nn.Sequential(Inside(lambda x: runs.append(1) or x), nn.Conv2d(2, 7, 3, padding=1), nn.Softplus())
    fast = exact(model, strict=True)
    fast(*pad(draw(BATCHES[0])))
    lowered = lowerings_made(fast)
    for shapes in BATCHES:
        fast(*pad(draw(shapes)))
    assert len(runs) == 1 + len(BATCHES)
    assert lowerings_made(fast) == lowered > 0


def test_a_tensor_that_changes_during_the_call_is_read_as_it_was_then():
    gain, array = torch.ones(1), np.ones(1, np.float32)

    def model(x):
        gain.fill_(2)
        array[0] = 3
        early = x * gain * torch.from_numpy(array)
        gain.numpy()[0] = 4
        gain.fill_(5)
        array[0] = 7
        return early + x * gain

    assert_exact(model, draw(BATCHES[0]), grad=False)


def test_running_statistics_are_read_after_they_have_moved():
    norm = nn.BatchNorm2d(2)
    _, mean = exact(lambda x: (norm(x), x.sum() * 0 + norm.running_mean.clone()))(*pad(draw(BATCHES[0])))
    assert norm.running_mean.all()
    assert_close(mean[0].detach(), norm.running_mean)


def test_threads_may_share_a_model_and_other_threads_see_nothing():
    model = disturb(Tuned()).eval()
    fast, jobs = exact(model, strict=True), [draw(shapes) for shapes in BATCHES * 3]

    def both(samples):
        return fast.per_sample(*pad(samples)), [model(x[None]) for x in samples]

    with ThreadPoolExecutor(3) as pool:
        for found, expected in pool.map(both, jobs, timeout=60):
            for a, b in zip(found, expected, strict=True):
                assert_close(a, b)


def test_another_thread_runs_the_same_modules_plainly_in_the_middle_of_a_call():
    layer, seen = nn.Conv2d(2, 2, 1), []

    def model(x):
        thread = threading.Thread(target=lambda: seen.append(layer(torch.ones(3, 2, 1, 1)).tolist()))
        thread.start()
        thread.join(30)
        return layer(x)

    exact(model, strict=True)(*pad(draw(BATCHES[0])))
    assert seen == [layer(torch.ones(3, 2, 1, 1)).tolist()]


class Remembering(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.register_buffer("total", torch.zeros(()))
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        if self.kind == "average":
            self.total.lerp_(x.mean(), 0.5)
        elif self.kind == "replaced":
            self.total = self.total + x.mean()
        elif self.kind == "by a size":
            self.weight.data.add_(x.shape[2])
        elif self.kind == "assigned":
            self.weight.data = self.weight.data + x.mean()
        else:
            self.weight.data[:1] += x.mean()
        return x * (self.total + self.weight.detach())


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["average", "replaced", "by a size", "assigned", "through a view"])
def test_samples_that_write_into_the_model_do_so_in_turn(kind, nested):
    model, twin = (nn.Sequential(Remembering(kind), nn.Tanh()) if nested else Remembering(kind) for _ in "ab")
    fast = exact(model)
    with pytest.warns(BatchWarning, match="the model (writes|stores) a sample's values"):
        found = [y for shapes in BATCHES for y in fast.per_sample(*pad([x / 50 for x in draw(shapes)]))]
    for y, x in zip(found, [x / 50 for shapes in BATCHES for x in draw(shapes)], strict=True):
        assert_close(y, twin(x[None]))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_counter_moves_once_a_call():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls * steps.add_(1)

    steps, (batch, sizes) = torch.zeros(()), pad(draw(BATCHES[0]), 0)
    fast = exact(Counting(), strict=True)
    for count in (1, 2, 3):
        assert_close(fast(batch, sizes), batch * count**2)


class Growing(nn.Module):
    """A table of positions that is made again for a longer input."""

    length, table = 0, None

    def forward(self, x):
        if self.length < x.shape[3]:
            self.length, self.table = x.shape[3], torch.arange(x.shape[3]).sin()
        return x + self.table[: x.shape[3]]


def test_a_cache_that_grows_with_the_sizes_stays_right_for_the_plain_model_too():
    model = Growing()
    fast = exact(nn.Sequential(model))
    for shapes in BATCHES:
        assert_exact(Growing(), draw(shapes), fast=fast)
        assert type(model.length) is int
        assert_close(model.table, torch.arange(model.length).sin())


def test_a_hook_keeps_the_padded_batch_with_its_gradient():
    model, kept, samples = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh()), [], draw(BATCHES[0])
    model[0].register_forward_hook(lambda _, __, y: kept.append((y, y.mean(), y.shape[3])))
    exact(model, strict=True)(*pad(samples))
    ((features, means, width),) = kept
    expected = [model[0](x[None])[0] for x in samples]
    assert_close(features, pad(expected, 0)[0])
    assert_close(means, torch.stack([y.mean() for y in expected]))
    assert (width, width + 1, f"{width}") == (11, 12, "11")
    (gradient,) = torch.autograd.grad(features.sum(), model[0].bias)
    assert gradient.tolist() == [sum(x[0].numel() for x in samples)] * 3


def test_a_hook_that_reads_values_sees_each_sample_once():
    for register in ("register_forward_hook", "register_forward_pre_hook"):
        model, seen, samples = nn.Sequential(nn.Identity(), nn.Tanh()), [], draw(BATCHES[0])
        getattr(model[0], register)(lambda _, args, *__, seen=seen: seen.append(args[0].max().item()))
        with pytest.warns(BatchWarning, match="values in Python"):
            exact(model)(*pad(samples))
        assert seen == [x.max().item() for x in samples]


class Recurrent(nn.Module):
    state = 0

    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def forward(self, x):
        self.state = self.state * 0.5 + self.reduce(x)
        return self.state * 1


def test_a_state_with_a_batch_axis_goes_on_for_each_row():
    fast = exact(Recurrent(lambda x: x.mean((2, 3))), strict=True)
    twins = [Recurrent(lambda x: x.mean((2, 3))) for _ in BATCHES[0]]
    for seed in range(3):
        samples = draw(BATCHES[0], seed)
        assert_close(fast(*pad(samples)), torch.cat([twin(x[None]) for twin, x in zip(twins, samples)]))
        fast.state = fast.state.detach()
    with pytest.raises(BatchError, match="kept from other samples"):
        fast(*pad(draw(BATCHES[1])))


def test_a_state_without_a_batch_axis_is_refused_when_it_is_read():
    fast = exact(Recurrent(torch.mean))
    fast(*pad(draw(BATCHES[0])))
    with pytest.raises(BatchError, match="register_buffer"):
        fast(*pad(draw(BATCHES[0])))


class Cache:
    def __init__(self, keys):
        self.layers, self.window = [{"keys": keys}], torch.tensor(4)


def test_an_object_in_the_output_holds_the_batch_or_each_samples_own():
    fast, samples = exact(lambda x: Cache(x * 2), strict=True), draw(BATCHES[0])
    whole = fast(*pad(samples))
    assert_close(whole.layers[0]["keys"], pad(samples, 0)[0] * 2)
    assert whole.window.ndim == 0
    for own, x in zip(fast.per_sample(*pad(samples)), samples, strict=True):
        assert_close(own.layers[0]["keys"], x[None] * 2)


def test_a_function_in_the_output_gets_each_samples_own_tensor():
    samples = draw(BATCHES[0])
    with pytest.warns(BatchWarning, match="returns a function"):
        found = exact(lambda x: lambda: x * 2).per_sample(*pad(samples))
    for later, x in zip(found, samples, strict=True):
        assert_close(later(), x[None] * 2)


def test_a_call_leaves_nothing_for_the_garbage_collector():
    model, (batch, sizes) = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)), pad(draw(BATCHES[0]))
    fast = exact(model)
    fast(batch, sizes)
    gc.disable()
    try:
        references = [weakref.ref(batch), weakref.ref(fast(batch, sizes))]
        del batch
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_an_attribute_holds_all_samples_though_they_ran_in_groups():
    class Auxiliary(nn.Module):
        def forward(self, x):
            self.loss = x.square().mean()
            return x.flip(3) if x.shape[3] % 2 else x

    model, samples = Auxiliary(), draw(BATCHES[1])
    exact(model, strict=True)(*pad(samples))
    assert_close(model.loss, torch.stack([x.square().mean() for x in samples]))


def test_an_interrupt_leaves_the_models_cache_usable():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = Growing()
    handle = model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        exact(model)(*pad(draw(BATCHES[0])))
    handle.remove()
    assert_close(model.table, torch.arange(11).sin())


def test_settings_for_a_block_apply_to_the_operations_in_it():
    def model(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(x, x, x)
        torch.set_default_dtype(torch.float64)
        try:
            return y, x.long() / 3
        finally:
            torch.set_default_dtype(torch.float32)

    batch, sizes = pad(draw([(2, 5, 8), (2, 3, 8)]))
    y, thirds = assert_exact(model, draw([(2, 5, 8), (2, 3, 8)]))(batch.requires_grad_(), sizes)
    assert thirds.dtype == torch.float64
    # Only this kernel has a second derivative.
    (slope,) = torch.autograd.grad(y.square().sum(), batch, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), batch)[0].isfinite().all()


def test_a_layer_that_makes_its_weights_on_the_first_call():
    model = nn.Sequential(nn.LazyConv2d(3, 3, padding=1), nn.Softmax(3))
    fast = exact(model, strict=True)
    fast(*pad(draw(BATCHES[0])))
    assert_exact(model, draw(BATCHES[0]), fast=fast)
    assert math.prod(model[0].weight.shape) == 54


def resizes_out(x):
    """The traced run is left here, and the whole model runs plainly."""
    return torch.sin(x.detach(), out=x.new_empty(0))


def modes():
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")


BLOCKS = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "set_grad_enabled": lambda: torch.set_grad_enabled(not torch.is_grad_enabled()),
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_that_a_fallback_leaves_puts_its_mode_back(block, swallows, grad):
    seen = set()

    def model(x):
        seen.add(modes())
        with BLOCKS[block](), contextlib.suppress(*[Exception] * swallows):
            waves = resizes_out(x)
        return x + waves.clone()

    assert assert_exact(model, draw(BATCHES[0]), strict=False, grad=grad).fallbacks
    assert seen == {(grad, False, False)}


def test_an_error_inside_no_grad_leaves_gradients_on():
    model = torch.no_grad()(lambda x: x.view(11, 13))
    with torch.enable_grad():
        with pytest.raises(BatchError, match="invalid for input"):
            exact(model)(*pad(draw(BATCHES[0])))
        assert torch.is_grad_enabled()


def test_a_finally_clause_restores_weights_when_a_fallback_leaves_it():
    class Borrows(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, x):
            self.gain.requires_grad_(False).mul_(4)
            try:
                y = x * self.gain + resizes_out(x)
            finally:
                self.gain.div_(4).requires_grad_(True)
            return y

    model = Borrows()
    assert assert_exact(model, draw(BATCHES[0]), strict=False, grad=False).fallbacks
    assert (model.gain.item(), model.gain.requires_grad) == (1, True)
