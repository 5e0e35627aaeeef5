"""`exact` with autocast, channels-last, inference mode, `torch.compile` and DDP."""

import copy

import pytest

import anybatch as ab
from tests.exact.loop import assert_close, assert_exact, draw, exact, loss_of, pad, torch
from tests.exact.test_wrapper import SHAPES, Median, classifier, net
from tests.support import run_python

nn = torch.nn


def test_autocast_keeps_the_types_of_the_loop():
    model = net(nn.GroupNorm(2, 4), nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AdaptiveAvgPool2d(2))
    fast = assert_exact(model, draw(SHAPES))
    with torch.autocast("cpu", torch.bfloat16):
        assert_exact(model, draw(SHAPES), fast=fast, tolerance=0.05)
        fast.train()(*pad(draw(SHAPES))).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("training", [False, True])
def test_channels_last_stays_channels_last(training):
    model, (batch, sizes) = net().train(training), pad(draw(SHAPES))
    expected = exact(model)(batch, sizes)
    found = exact(model)(batch.contiguous(memory_format=torch.channels_last), sizes)
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert_close(found, expected)


def test_inference_mode():
    with torch.inference_mode():
        assert_exact(classifier(), draw(SHAPES), grad=False)
    model = classifier()
    with torch.inference_mode():
        fast = assert_exact(model, draw(SHAPES), grad=False)
    assert_exact(model, draw(SHAPES), fast=fast)


@pytest.mark.parametrize("order", ["outside", "inside"])
def test_compile_gets_one_graph_for_all_sizes(order):
    graphs, model = [], classifier()
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    wrap = lambda module: torch.compile(module, backend=backend)  # noqa: E731
    fast = wrap(exact(model, strict=True)) if order == "outside" else exact(wrap(model), strict=True)
    for shapes in (SHAPES, [(3, 17, 5), (3, 9, 21), (3, 2, 2)]):
        assert_exact(model, draw(shapes), fast=lambda *arguments, fast=fast: fast(*arguments).split(1))
    assert len(graphs) == 1
    assert "conv2d" in graphs[0].code


# The compiler looks at the gradient of each input, and the part after a fallback has inputs that are no leaves.
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_compiled_training_and_fallbacks_match_eager():
    torch.compiler.reset()
    model = net(Median(), nn.Softmax(2)).train()
    twin = copy.deepcopy(model)
    with pytest.warns(ab.BatchWarning):
        found, expected = (
            f(*pad(draw(SHAPES))) for f in (torch.compile(exact(model), backend="aot_eager"), exact(twin))
        )
    (loss_of(found) + loss_of(expected)).backward()
    assert_close(found, expected)
    assert_close(model[0].weight.grad, twin[0].weight.grad)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:Skipping serialization")
def test_inductor_trains_through_max_pooling():
    model = nn.MaxPool2d(3, 2, 1, ceil_mode=True)
    fast = torch.compile(exact(lambda x: model(x).mean((2, 3)), strict=True))
    assert_exact(lambda x: model(x).mean((2, 3)), draw(SHAPES), fast=lambda *inputs: fast(*inputs).split(1))


def test_distributed_data_parallel_in_either_order(tmp_path):
    run_python(["-m", "tests.exact.two_ranks", tmp_path / "store"], timeout=100)
