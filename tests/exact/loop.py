"""The reference for every test of `exact`: the model, run on one sample at a time."""

import warnings

from anybatch import BatchWarning
from tests.support import need

torch = need("torch")
from torch.utils._pytree import tree_leaves  # noqa: E402

from anybatch.torch import exact  # noqa: E402


def draw(shapes, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype) + 0.3 for shape in shapes]


def pad(samples, fill=float("nan"), extra=0):
    """A batch and its sizes. `extra` is further padding along the axes that differ."""
    sizes = torch.tensor([sample.shape for sample in samples], dtype=torch.int64)
    shape = sizes.amax(0) + extra * (sizes.amax(0) != sizes.amin(0))
    batch = samples[0].new_full(
        [len(samples), *shape.tolist()], fill if samples[0].is_floating_point() else -7
    )
    for row, sample in zip(batch, samples):
        row[tuple(map(slice, sample.shape))] = sample.detach()
    return batch, sizes


def disturb(model, seed=0):
    """Give the model biases and statistics like trained ones. Fresh zeros and ones would hide leaks."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point() or tensor.squeeze().ndim > 1:
                continue
            if name.endswith(("running_var", "weight", "gamma", "layer_scale")):
                tensor.uniform_(0.6, 1.3, generator=generator)
            elif name.endswith(("running_mean", "bias")):
                tensor.normal_(0, 0.2, generator=generator)
    return model


def assert_close(found, expected, tolerance=1e-4, floor=1e-2):
    if not isinstance(expected, torch.Tensor):
        assert found == expected
        return
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if not (expected.is_floating_point() or expected.is_complex()):
        assert torch.equal(found, expected)
        return
    finite = expected.detach()[expected.isfinite()]
    scale = max(float(finite.abs().max()) if finite.numel() else 0, floor)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def loss_of(outputs):
    """A loss that weighs every element differently."""
    tensors = [x for x in tree_leaves(outputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    tensors = [torch.view_as_real(x) if x.is_complex() else x for x in tensors]
    return sum((x * torch.arange(x.numel()).view(x.shape).add(1).sin()).sum() for x in tensors)


def assert_exact(model, *fields, fast=None, strict=True, grad=True, extra=0, tolerance=1e-4):
    """Compare outputs and gradients with a loop. A field is a list of samples. Returns the wrapper."""
    fast = exact(model, strict=strict) if fast is None else fast
    weights = [p for p in model.parameters() if p.requires_grad] if isinstance(model, torch.nn.Module) else []
    fields = [[x.detach().requires_grad_(grad and x.is_floating_point()) for x in field] for field in fields]
    batches, sizes = zip(*(pad(field, extra=extra) for field in fields))
    for batch, field in zip(batches, fields):
        batch.requires_grad_(field[0].requires_grad)
    with torch.set_grad_enabled(grad), warnings.catch_warnings():
        warnings.simplefilter("ignore", BatchWarning)
        expected = [model(*(x[None].clone() for x in sample)) for sample in zip(*fields)]
        found = getattr(fast, "per_sample", fast)(*batches, sizes)
    for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert_close(a, b, tolerance)
    if isinstance(loss_of(expected), torch.Tensor):
        inputs = [(batch, field) for batch, field in zip(batches, fields) if batch.requires_grad]
        ours = _gradients(found, [*weights, *(batch for batch, _ in inputs)])
        theirs = _gradients(expected, [*weights, *(x for _, field in inputs for x in field)])
        # A gradient that is zero but for rounding is held to the scale of the others.
        floor = max([1e-2, *(float(g.nan_to_num().abs().max()) * 1e-2 for g in theirs if g.numel())])
        for _ in weights:
            assert_close(ours.pop(0), theirs.pop(0), tolerance, floor)
        for gradient, (_, field) in zip(ours, inputs):
            assert_close(gradient, pad([theirs.pop(0) for _ in field], 0, extra)[0], tolerance, floor)
    return fast


def _gradients(outputs, leaves):
    return list(torch.autograd.grad(loss_of(outputs), leaves, allow_unused=True, materialize_grads=True))
