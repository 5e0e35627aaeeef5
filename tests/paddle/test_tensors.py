"""`masked`, `mask`, `uncollate`, geometry and `check_padding` give for Paddle's tensors what they give in NumPy."""

import numpy as np
import paddle
import pytest
from paddle import nn

import anybatch as ab
from anybatch.geometry import Resize, renormalize, restore


def assert_same(tensor, array):
    assert isinstance(tensor, paddle.Tensor)
    assert tuple(tensor.shape) == array.shape
    np.testing.assert_allclose(tensor.numpy().astype(float), array.astype(float), rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("name", ab.masked.__all__)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32"])
def test_masked_reductions(name, dtype):
    rng, reduce = np.random.default_rng(0), getattr(ab.masked, name)
    for shape in [(3, 4, 2), (3, 0, 2), (3, 4, 0), (0, 4, 2)]:
        array, mask = rng.integers(-100, 100, shape).astype(dtype), rng.random(shape[:2]) > 0.4
        mask[:1] = False
        for given in (mask, mask.astype("int64")):
            result = reduce(paddle.to_tensor(array), paddle.to_tensor(given), axis=1)
            assert_same(result, reduce(array, given, axis=1))


def test_nan_in_the_padding_reaches_no_gradient():
    values = paddle.to_tensor([[1.0, 3.0], [5.0, np.nan]], stop_gradient=False)
    ab.masked.mean(values, np.array([[True, True], [True, False]])).sum().backward()
    assert values.grad.tolist() == [[0.5, 0.5], [1, 0]]


@pytest.mark.parametrize("counts", [(1, 3), (0, 2), (0, 0)])
@pytest.mark.parametrize("layout", [ab.Pad(), ab.Pad(side="left"), ab.Pack()], ids=repr)
@pytest.mark.parametrize("stop_gradient", [True, False])
def test_a_batch_comes_apart_again(counts, layout, stop_gradient):
    arrays = [np.arange(count * 4, dtype="float32").reshape(count, 4) for count in counts]
    samples = [{"boxes": paddle.to_tensor(array, stop_gradient=stop_gradient)} for array in arrays]
    batch, sizes = ab.Collate({"boxes": layout}, with_sizes=True)(samples)
    for sample, array in zip(ab.uncollate(batch, sizes), arrays, strict=True):
        assert_same(sample["boxes"], array)


@pytest.mark.parametrize("sizes", [[[1, 2], [3, 1]], [[0, 2], [0, 1]]])
def test_masks_from_sizes(sizes):
    like = np.zeros((2, *np.max(sizes, axis=0)), "float32")
    mask = ab.mask(paddle.to_tensor(sizes), like=paddle.to_tensor(like))
    assert_same(mask, ab.mask(np.array(sizes), like=like))


@pytest.mark.parametrize("count", [0, 2])
def test_resizing_and_the_way_back(count):
    rng = np.random.default_rng(0)
    sample = {
        "image": rng.integers(0, 255, (3, 20, 30), "uint8"),
        "label": rng.integers(0, 5, (20, 30)),
        "boxes": np.sort(rng.uniform(0, 20, (count, 4)).astype("float32")),
    }
    resize = Resize(canvas=(32, 32), masks="label", mask_fill=255, boxes="boxes", record="record")
    tensors, arrays = resize({key: paddle.to_tensor(array) for key, array in sample.items()}), resize(sample)

    def back(resized):
        record, logits = resized["record"], resized["image"].astype("float32")
        fractions = renormalize(record, canvas=(64, 32), boxes=resized["boxes"])["boxes"]
        restored = restore(record, boxes=resized["boxes"], masks=resized["label"], logits=logits)
        return restored | {"fractions": fractions}

    for got, expected in [(tensors, arrays), (back(tensors), back(arrays))]:
        for key, array in expected.items():
            assert_same(got[key], array)


def convolution(channels):
    return nn.Conv2D(channels, 4, 3, padding=1, bias_attr=nn.initializer.Constant(1))


def test_check_padding_finds_leaks_and_their_causes():
    paddle.seed(0)
    images = [paddle.rand([3, *size]) for size in [(9, 14), (20, 11), (9, 14)]]
    norm = nn.BatchNorm2D(4)
    assert ab.check_padding(nn.Sequential(convolution(3), norm, nn.Dropout()), images).ok
    assert norm.training
    assert not norm._mean.numpy().any()
    assert ab.check_padding(nn.Sequential(convolution(3), convolution(4)), images).cause == "content"
    assert ab.check_padding(nn.Sequential(convolution(3), nn.AdaptiveAvgPool2D(1)), images).cause == "amount"
