import numpy as np
import paddle
import pytest

import anybatch as ab
from anybatch._backends import get_backend
from tests.support import run_python

backend = get_backend("paddle")


def test_conversions_share_memory():
    array = np.zeros((2, 3), "float32")
    tensor = backend.from_numpy(array)
    array[1, 2] = 5
    assert tensor[1, 2] == 5
    # Paddle 2.6 lends no memory to NumPy.
    assert np.shares_memory(backend.to_numpy(tensor), array) == hasattr(tensor, "__dlpack__")


def test_strided_and_read_only_arrays_keep_their_values():
    array = np.arange(6.0).reshape(2, 3)
    array.flags.writeable = False
    for view in (array, array.T, array[::-1]):
        assert (backend.from_numpy(view) + 0).tolist() == view.tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int64", "bool", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 4), (2, 3)])
def test_dtypes_survive_a_round_trip(dtype, shape):
    tensor = paddle.ones(shape).astype(dtype)
    again = backend.from_numpy(backend.to_numpy(tensor), dtype)
    assert (again.dtype, tuple(again.shape), again.tolist()) == (tensor.dtype, shape, tensor.tolist())


@pytest.mark.parametrize(
    "layout",
    [ab.Pad(fill=7, mask="m"), ab.Pad(side="left"), ab.Pad(fill="edge"), ab.Pack(), ab.Pack(length=6)],
)
def test_gradients_flow_through_a_batch(layout):
    arrays = [np.arange(2.0 * n).reshape(n, 2) + 1 for n in (1, 3)]
    tensors = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    collate = ab.Collate({"x": layout})
    batch = collate([{"x": tensor} for tensor in tensors])
    expected = collate([{"x": array} for array in arrays])
    assert {key: value.tolist() for key, value in batch.items()} == {
        k: v.tolist() for k, v in expected.items()
    }
    (batch["x"] ** 2).sum().backward()
    np.testing.assert_allclose(tensors[1].grad.numpy(), 2 * arrays[1])
    np.testing.assert_allclose(tensors[0].grad.numpy(), 2 * arrays[0] * (3 if layout.fill == "edge" else 1))


def test_a_gradient_is_not_lost_in_a_worker():
    samples = [paddle.to_tensor(np.ones(n, "float32"), stop_gradient=False) for n in (1, 2)]
    with pytest.raises(ab.BatchError, match="gradient cannot leave a worker"):
        list(ab.paddle.DataLoader(samples, batch_size=2, num_workers=1))


def test_a_layout_takes_paddles_own_dtypes():
    batch = ab.Collate({"": ab.Pad(dtype=paddle.float64)})([paddle.ones([1]), paddle.ones([2])])
    assert (batch.dtype, batch.tolist()) == (paddle.float64, [[1, 0], [1, 1]])


def test_two_libraries_in_one_field_are_refused():
    with pytest.raises(ab.BatchError, match=r"a\.x"):
        ab.collate([{"a": {"x": paddle.ones([2])}}, {"a": {"x": np.ones(2, "float32")}}])


def test_sparse_tensors_are_refused():
    with pytest.raises(ab.BatchError, match=r"(?s)'x'.*dense"):
        ab.collate([{"x": paddle.ones([2, 2]).to_sparse_coo(2)}] * 2)


def test_zlib_works_after_anybatch_has_loaded_paddle():
    """In Paddle 2.6, `import paddle, zlib` alone would crash here."""
    code = "import anybatch.paddle, zlib; print(zlib.decompress(zlib.compress(b'a' * 99)).count(b'a'))"
    assert run_python(["-c", code]).stdout == "99\n"
