"""What must hold on a GPU. `python -m benchmarks.gpu` runs these where pytest may be missing, so none is imported.

Those in `ANYWHERE` take a CPU too, which keeps them working on machines without a GPU.
"""

import copy
import logging
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import TestCase

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import anybatch as ab
from anybatch._exact import ROUTES
from anybatch._exact._arguments import _conventions
from anybatch.geometry import Resize
from anybatch.torch import DataLoader, accumulate, exact, fit_budget, predict
from benchmarks._models import Bert, UNet, conformer
from benchmarks._training import Transformer, training_step
from benchmarks._ways import operators, padded

ANYWHERE, CUDA_ONLY = [], []
# Beyond 128, attention may take other kernels.
LENGTHS = (23, 4, 161, 9, 140, 1)


def anywhere(check):
    ANYWHERE.append(check)
    return check


def cuda_only(check):
    CUDA_ONLY.append(check)
    return check


def cases():
    """Models with samples for them, in double precision on the CPU."""
    torch.manual_seed(0)
    images = [torch.rand(3, *size).double() for size in [(17, 40), (33, 12), (16, 38), (9, 9)]]
    yield UNet(4, 2, bilinear=True).double(), images
    yield conformer(16, 1).double(), [torch.rand(length, 80).double() for length in LENGTHS]
    yield without_dropout(Bert(32, 1, 2, words=50)).double(), [torch.randint(50, (n,)) for n in LENGTHS]


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    return model


def outcome(model, samples, device, route):
    """The outputs, gradients and buffers of one step on a copy of the model."""
    model = copy.deepcopy(model).to(device)
    batch, sizes = padded([sample.to(device) for sample in samples])
    outputs = exact(model, strict=True, route=route).per_sample(batch, sizes)
    sum(output.sin().sum() for output in outputs).backward()
    return [x.cpu() for x in (*outputs, *(weight.grad for weight in model.parameters()), *model.buffers())]


@anywhere
def every_route_gives_the_results_of_the_cpu(device):
    for model, samples in cases():
        alone = [model.eval()(sample[None]) for sample in samples]
        for training in (False, True):
            expected = outcome(model.train(training), samples, "cpu", "padded")
            if not training:
                assert_close(expected[: len(alone)], alone)
            for route in ROUTES:
                assert_close(outcome(model, samples, device, route), expected, rtol=1e-6, atol=1e-6)


@anywhere
def batch_norm_takes_channels_last_and_half_precision(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh())
    samples = [torch.rand(3, *size) for size in [(70, 90), (90, 61), (33, 40)]]
    expected = outcome(model, samples, "cpu", "padded")
    for route in ROUTES:
        with torch.autocast(device.type, torch.bfloat16):
            found = outcome(model.to(memory_format=torch.channels_last), samples, device, route)
        # The bias before a BatchNorm has a gradient of zero, and so holds only rounding.
        for index in set(range(len(found))) - {len(samples) + 1}:
            assert_near(found[index], expected[index])


def assert_near(found, expected):
    """As near as bfloat16 comes."""
    assert (found.double() - expected.double()).norm() <= 0.05 * expected.double().norm()


@anywhere
def packed_attention_in_half_precision_is_that_of_each_sample(device):
    """On a GPU this takes `varlen_attn`."""
    torch.manual_seed(0)
    for causal, heads, scale, key_lengths in [
        (False, 4, None, LENGTHS),
        (True, 4, None, LENGTHS),
        (True, 2, 0.5, LENGTHS),
        (False, 4, 0.1, LENGTHS[::-1]),
        (True, 4, None, LENGTHS[::-1]),
    ]:

        def attend(query, key, causal=causal, scale=scale):
            options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
            mixed = F.scaled_dot_product_attention(query, key, key.cos(), **options)
            # Its gradient then has other strides than it has itself.
            return torch.cat([mixed, query], 1)

        queries = [torch.randn(4, length, 16, requires_grad=True) for length in LENGTHS]
        keys = [torch.randn(heads, length, 16, requires_grad=True) for length in key_lengths]
        expected = torch.cat([attend(q[None], k[None]) for q, k in zip(queries, keys)], 2)
        batches, sizes = zip(*(ab.Collate(with_sizes=True)(samples) for samples in (queries, keys)))
        operands = [batch.to(device, torch.bfloat16) for batch in batches]
        fast = exact(attend, strict=True, route="packed")
        found = torch.cat(fast.per_sample(*operands, tuple(table[""] for table in sizes)), 2).cpu()
        assert_near(found, expected)
        gradients = [torch.autograd.grad(x.float().sin().sum(), queries + keys) for x in (found, expected)]
        assert_near(*(torch.cat([x.flatten() for x in each]) for each in gradients))


@anywhere
def a_samples_own_number_gets_its_whole_gradient_in_half_precision(device):
    gains = torch.ones(2, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    batch = torch.ones(2, 2048, dtype=torch.bfloat16, device=device)
    for route in ROUTES:
        output = exact(lambda x, gain: x * gain[0, 0], route=route)(batch, gains, ([2048, 512], None))
        assert torch.autograd.grad(output.sum(), gains)[0].tolist() == [[2048], [512]]


@cuda_only
def packed_attention_takes_the_kernel_for_variable_lengths(device):
    if torch.cuda.get_device_capability(device) >= (8, 0) and torch.__version__ >= "2.10":
        fast = exact(Bert(128, 1, 2, words=50).to(device, torch.bfloat16), strict=True, route="packed")
        batch, sizes = padded([torch.randint(50, (length,), device=device) for length in LENGTHS])
        assert any("varlen" in name for name in operators(lambda: fast(batch, sizes)))


@cuda_only
def nothing_waits_for_the_device(device):
    for model, samples in cases():
        batch, sizes = padded([sample.to(device) for sample in samples])
        for route in ROUTES:
            fast = exact(model.to(device), strict=True, route=route)
            # The first calls look at the batch, for padding on the wrong side.
            _conventions.device_calls.clear()
            for _ in range(4):
                fast(batch, sizes).sum().backward()
            torch.cuda.set_sync_debug_mode("error")
            try:
                fast(batch, sizes).sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")


@anywhere
def left_padding_is_moved_or_refused(device):
    samples = [torch.rand(3, 30, width) + 1 for width in (20, 31, 9)]
    batch, sizes = ab.Collate({"": ab.Pad(side="left")}, with_sizes=True)(samples)
    found = exact(torch.mul).per_sample(batch.to(device), torch.tensor(2.0), sizes)
    assert_close([x.cpu() for x in found], [x[None] * 2 for x in samples])
    _conventions.device_calls.clear()
    with TestCase().assertRaisesRegex(ab.BatchError, "padded on the left"):  # noqa: PT027
        exact(torch.neg)(batch.to(device), sizes[""])


@anywhere
def predict_sends_inputs_there_and_brings_results_back(device):
    for model, samples in cases():
        with torch.no_grad():
            expected = [model.eval()(sample[None])[0] for sample in samples]
        for route in ("fastest", "batched"):
            assert_close(predict(model.to(device), samples, route=route, progress=False), expected)


@anywhere
def collating_and_resizing_stay_on_the_device(device):
    samples = [{"image": torch.rand(3, 20, width), "label": torch.ones(20, width)} for width in (30, 12)]
    resize = Resize(short=25, masks="label")
    collate = ab.Collate({"image": ab.Pad(mask="real"), "label": ab.Pad(fill=9)})
    found = collate([resize({name: x.to(device) for name, x in sample.items()}) for sample in samples])
    assert {x.device.type for x in found.values()} == {device.type}
    assert_close(
        found, collate([resize(sample) for sample in samples]), check_device=False, atol=1e-3, rtol=0
    )


@dataclass
class Clip:
    wave: torch.Tensor
    name: str


@cuda_only
def a_dataclass_batch_arrives_pinned(device):
    clips = [Clip(torch.ones(length), "name") for length in (3, 4)]
    for workers in (0, 2):
        (batch,) = DataLoader(clips, 2, pin_memory=True, num_workers=workers, timeout=30 * workers)
        assert batch.wave.is_pinned()


@contextmanager
def capped(limit):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@cuda_only
def accumulate_recovers_under_a_real_cap(device):
    model = nn.Sequential(nn.Linear(64, 8192), nn.Tanh(), nn.Linear(8192, 1)).to(device)
    inputs = torch.randn(16384, 64, device=device)
    expected = torch.autograd.grad(model(inputs).square().mean(), list(model.parameters()))
    with capped(2**29), TestCase().assertLogs("anybatch", logging.WARNING) as logs:
        accumulate(model, [inputs[:100], inputs[100:]], lambda x: (model(x).square().sum(), len(x)))
    assert "Out of memory" in logs.output[0]
    assert_close([weight.grad for weight in model.parameters()], expected, rtol=1e-4, atol=1e-5)


@cuda_only
def the_peak_under_cudnn_benchmark_is_that_of_a_tuned_step(device):
    model = nn.Sequential(nn.Conv2d(3, 64, 5), nn.ReLU(), nn.Conv2d(64, 64, 5)).to(device)
    images = [torch.ones(3, 97, 101)] * 256

    def step(batch):
        model.zero_grad()
        model(batch.to(device)).sum().backward()

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        options = {"max_bytes": 2**30, "epochs": 1, "max_trials": 5}
        for trial in fit_budget(step, images, [(97, 101)] * 256, model=model, **options).trials:
            torch.cuda.reset_peak_memory_stats()
            step(ab.collate([images[index] for index in trial.indices]))
            assert abs(trial.peak / torch.cuda.max_memory_allocated() - 1) < 0.05


@cuda_only
def an_epoch_fits_under_a_real_cap(device):
    model, lengths = Transformer(128, 4).to(device), np.random.default_rng(0).integers(16, 360, 900)
    train = training_step(model, torch.optim.AdamW(model.parameters()))
    clips = [torch.ones(length, 8) for length in lengths]
    with capped(2**30):
        budget = fit_budget(lambda x: train({"frames": x.to(device)}), clips, lengths, model=model, epochs=1)
        torch.cuda.reset_peak_memory_stats()
        for batch in DataLoader(clips, sizes=lengths, budget=budget, shuffle=True):
            train({"frames": batch.to(device)})
    assert abs(budget.peak / torch.cuda.max_memory_allocated() - 1) < 0.1
