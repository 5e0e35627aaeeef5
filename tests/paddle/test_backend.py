import numpy as np
import paddle
import pytest

import anybatch as ab
from anybatch._backends import get_backend

backend = get_backend("paddle")


def test_conversions_share_memory():
    array = np.zeros((2, 3), "float32")
    tensor = backend.from_numpy(array)
    array[1, 2] = 5
    assert tensor[1, 2] == 5
    assert np.shares_memory(backend.to_numpy(tensor), array)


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


def test_two_libraries_in_one_field_are_refused():
    with pytest.raises(ab.BatchError, match=r"a\.x"):
        ab.collate([{"a": {"x": paddle.ones([2])}}, {"a": {"x": np.ones(2, "float32")}}])


def test_sparse_tensors_are_refused():
    with pytest.raises(ab.BatchError, match=r"(?s)'x'.*dense"):
        ab.collate([{"x": paddle.ones([2, 2]).to_sparse_coo(2)}] * 2)
