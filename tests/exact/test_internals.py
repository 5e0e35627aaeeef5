"""The private interfaces of PyTorch that `exact` relies on. A failure here says which one has changed."""

import warnings

import pytest
from torch.utils.checkpoint import checkpoint

from tests.exact.loop import assert_exact, draw, exact, pad, torch
from tests.exact.test_model_code import BATCHES, Inside

from anybatch.torch._exact import _internals  # isort: skip

nn, F = torch.nn, torch.nn.functional


def test_a_dataless_tensor_is_a_tensor_that_reports_every_use():
    uses = []
    tensor = _internals.dataless_tensor(
        torch.float32, torch.device("cpu"), False, lambda function, *_: uses.append(function) or (4, 5)
    )
    assert type(tensor) is torch.Tensor
    assert tensor.shape == (4, 5)
    assert len(uses) > 0
    assert all(map(_internals.is_internal_attribute, vars(tensor)))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_size_may_reach_cpp_past_the_reader():
    unit = torch.jit.CompilationUnit("def ramp(length: int):\n    return torch.arange(length)\n")
    assert_exact(lambda x: x * unit.ramp(x.shape[3]), draw(BATCHES[0]), strict=False)


def test_the_body_of_a_function_shows_its_operations():
    class Following(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    seen, x = [], torch.ones(2)
    with Following():
        _internals.without_override_checks(F.softsign)(x)
    assert seen == ["abs", "add", "div"]


def test_checkpointing_never_sees_the_operations_on_the_batch():
    layer = nn.Linear(2, 2)

    def block(x):
        # A product of weights runs at once, and the branch makes the waiting operations run.
        y = F.linear(x.movedim(1, 3), layer.weight * layer.weight).softmax(1)
        return y if y.isfinite().all() else -y

    model = nn.Sequential(Inside(lambda x: checkpoint(block, x, use_reentrant=False)))
    model[0].layer = layer
    assert_exact(model, draw(BATCHES[0]))


def test_no_global_hook_is_left_for_the_compiler_to_warn_of():
    exact(nn.Tanh())(*pad(draw(BATCHES[0])))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert torch.compile(nn.Identity(), backend="eager")(torch.ones(())) == 1


def test_a_pre_hook_is_told_from_the_forward_pass():
    answers = []
    module = Inside(lambda x: answers.append(_internals.may_be_in_a_pre_hook(module)))
    module.register_forward_pre_hook(lambda *_: answers.append(_internals.may_be_in_a_pre_hook(module)))
    module(None)
    assert answers == [True, False]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_batch_norm_is_known_in_all_its_forms():
    norms = [
        nn.BatchNorm1d(2),
        nn.LazyBatchNorm2d(),
        nn.SyncBatchNorm(2),
        torch.jit.script(nn.BatchNorm2d(2)),
    ]
    assert all(map(_internals.is_batch_norm, norms))
    assert not _internals.is_batch_norm(nn.InstanceNorm1d(2))


def test_a_transform_of_torch_func_is_noticed():
    seen = []
    for transform in (torch.func.grad, torch.func.vmap):
        transform(lambda x: seen.append(_internals.is_transforming()) or x.sum())(torch.ones(2))
    assert [*seen, _internals.is_transforming()] == [True, True, False]


def test_a_dispatch_mode_sees_what_each_operator_overwrites():
    class Noting(_internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            written.extend(map(id, _internals.written_by(func, args, kwargs or {})))
            return func(*args, **(kwargs or {}))

    written, x, y = [], torch.ones(2), torch.ones(2)
    with Noting():
        x.add_(y.sin())
        torch.neg(x, out=y)
    assert written == [id(x), id(y)]


def test_the_callers_own_hooks_get_the_saved_tensors():
    saved, (batch, sizes) = [], pad(draw(BATCHES[0]))
    fast = exact(torch.sin)
    fast(batch.requires_grad_(), sizes)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        fast(batch, sizes)
    assert batch.shape in saved
