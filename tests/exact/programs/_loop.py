"""The reference: the model, run on one sample at a time.

BatchNorm in training needs all samples at once. They run in lockstep: each runs up to the first such layer, the
layer sees the real elements of all of them, and each runs again from the start, with that layer's result known,
up to the next. Programs keep no other state and call a layer once, so running their start again changes nothing.
"""

import contextlib
import functools
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.modules.batchnorm import _BatchNorm


@dataclass
class Outcome:
    outputs: list
    """For each sample, the list of its outputs."""
    buffers: dict
    gradients: dict | None = None
    """By a parameter's name, or by (sample, field). None if they were not asked for, or backward fails."""


@contextlib.contextmanager
def float64():
    """Make new tensors float64, and ignore the warnings that odd programs earn."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_default_dtype(before)


def buffers_of(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def set_buffers(model, buffers):
    for name, buffer in model.named_buffers():
        buffer.data.copy_(buffers[name])


def training_norms(model):
    """The BatchNorm layers in training, in the order of their steps."""
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.training:
            layers[int(name.rpartition(".")[2][1:].partition("_")[0])] = module
    return [layers[step] for step in sorted(layers)]


def run_loop(model, samples, *, grad):
    """What the samples give alone. The model's buffers are left as they were."""
    before = buffers_of(model)
    leaves = dict(model.named_parameters())
    arguments = []
    for position, sample in enumerate(samples):
        arguments.append([tensor.detach() for tensor in sample])
        for field, tensor in enumerate(arguments[-1]):
            if tensor.is_floating_point():
                leaves[position, field] = tensor.requires_grad_(grad)
    try:
        with torch.set_grad_enabled(grad):
            outputs = _Lockstep(model, arguments).run()
        outcome = Outcome(outputs, buffers_of(model))
        if grad:
            # An edit of a tensor that backward needs, or a function without a derivative.
            with contextlib.suppress(RuntimeError):
                outcome.gradients = gradients_of(outputs, leaves)
    finally:
        set_buffers(model, before)
    return outcome


def loss_of(outputs):
    """A sum that weighs every finite element differently."""
    total = torch.zeros(())
    for position, tensors in enumerate(outputs):
        for number, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                weights = _weights(tensor.numel(), position + 5 * number).view(tensor.shape)
                total = total + (torch.where(tensor.isfinite(), tensor, 0) * weights).sum()
    return total


def gradients_of(outputs, leaves):
    loss = loss_of(outputs)
    if not loss.requires_grad:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(leaves, found))


@functools.lru_cache(maxsize=4096)
def _weights(count, phase):
    return torch.arange(count, dtype=torch.float64).add(1 + 0.37 * phase).sin()


class _Reached(BaseException):
    """Stops a sample at a layer whose statistics are not known yet."""


class _Lockstep:
    def __init__(self, model, samples):
        self._model = model
        self._samples = samples
        self._layers = training_norms(model)
        self._results = {}
        self._inputs = {}
        self._position = 0

    def run(self):
        for layer in self._layers:
            self._inputs = {layer: {}}
            self._run_samples()
            self._results[layer] = _normalise_together(layer, self._inputs[layer])
        return self._run_samples()

    def _run_samples(self):
        outputs = []
        for layer in self._layers:
            layer.forward = functools.partial(self._normalise, layer)
        try:
            for position, sample in enumerate(self._samples):
                self._position = position
                with contextlib.suppress(_Reached):
                    outputs.append(self._model(*[tensor[None].clone() for tensor in sample]))
        finally:
            for layer in self._layers:
                del layer.forward
        return outputs

    def _normalise(self, layer, x):
        layer._check_input_dim(x)
        if layer not in self._results:
            self._inputs.setdefault(layer, {})[self._position] = x
            raise _Reached
        # This has the real layer's strides, and like it needs x unchanged for backward.
        carrier = F.batch_norm(x, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]), layer.weight)
        return carrier.copy_(self._results[layer][self._position])


def _normalise_together(layer, inputs):
    """Each sample's result, from one call of the layer on a batch whose rows are all their elements."""
    if not inputs:
        return {}
    moved = [x.movedim(1, -1) for x in inputs.values()]
    rows = [x.flatten(0, -2) for x in moved]
    together = torch.cat(rows)
    spread = together.view(*together.shape, *[1] * (moved[0].ndim - 2))
    parts = layer(spread).view(together.shape).split([len(part) for part in rows])
    results = {}
    for position, part, x in zip(inputs, parts, moved):
        results[position] = part.reshape(x.shape).movedim(-1, 1)
    return results
