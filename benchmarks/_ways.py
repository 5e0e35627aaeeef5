"""The ways to run one ragged batch, as work to be timed. It needs only PyTorch."""

import os
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from anybatch.torch import exact

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start and stop.


def padded(samples):
    """The batch, and its sizes."""
    sizes = [tuple(sample.shape) for sample in samples]
    batch = samples[0].new_zeros(len(samples), *np.max(sizes, axis=0).tolist())
    for row, sample in zip(batch, samples):
        row[tuple(map(slice, sample.shape))] = sample
    return placed(batch), sizes


def placed(x):
    """Images on a GPU have their channels last."""
    return x.contiguous(memory_format=torch.channels_last) if x.is_cuda and x.ndim == 4 else x


def padding_of(samples):
    return 1 - sum(sample.numel() for sample in samples) / padded(samples)[0].numel()


def passes(model, function, calls):
    """One forward pass for each call, and in training a backward pass. A GPU computes in bfloat16."""
    kind = next(model.parameters()).device.type
    for arguments in calls:
        with torch.set_grad_enabled(model.training), torch.autocast(kind, torch.bfloat16, kind == "cuda"):
            output = function(*arguments)
        if model.training:
            (output if isinstance(output, torch.Tensor) else output[0]).mean().backward()
        del output
    if model.training:
        model.zero_grad()
    if kind == "cuda":
        torch.cuda.synchronize()


def ways(model, batches, *routes):
    """By name: `exact`, each of the routes, the loop and plain padding. Padded tokens get the usual mask."""
    pairs = [padded(samples) for samples in batches]
    plain = []
    for batch, sizes in pairs:
        if batch.is_floating_point():
            plain.append((batch,))
        else:
            mask = torch.arange(batch.shape[1]) < torch.tensor(sizes)
            plain.append((batch, mask.long().to(batch.device)))
    work = {
        "exact": partial(passes, model, exact(model, strict=True), pairs),
        "loop": partial(passes, model, model, [(placed(x[None]),) for samples in batches for x in samples]),
        "plain": partial(passes, model, model, plain),
    }
    for route in routes:
        work[route] = partial(passes, model, exact(model, strict=True, route=route), pairs)
    return work


def peak_bytes(work, *, on_gpu=False):
    """The most memory that tensors made during the work hold at once."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


class Operators(TorchDispatchMode):
    """Lists the operators that run, but for views and for memory that nothing is written to."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not (function.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
        return function(*args, **(kwargs or {}))


def operators(work):
    work()
    with Operators() as counted:
        work()
    return counted.names


def sentence_lengths(count, longest, seed=0):
    """Mostly short, with a long tail. A batch of them has about 60% padding."""
    return (6 + np.random.default_rng(seed).beta(1.2, 2.2, count) * (longest - 6)).astype(int).tolist()
