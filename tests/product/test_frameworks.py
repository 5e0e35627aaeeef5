"""All four frameworks in one process."""

import numpy as np
import pytest

import anybatch as ab
from tests.support import need

FRAMEWORKS = ("torch", "paddle", "tensorflow", "jax")
SAMPLES = [{"wave": np.full((length, 2), length, np.float32)} for length in (1, 3)]
EXPECTED = [[[1, 1], [0, 0], [0, 0]], [[3, 3], [3, 3], [3, 3]]]


@pytest.fixture(scope="module")
def kinds():
    """The array type of each framework, with all of them imported."""
    return {name: getattr(need(name), "Array" if name == "jax" else "Tensor") for name in FRAMEWORKS}


@pytest.mark.parametrize("source", ["numpy", *FRAMEWORKS])
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_samples_of_any_framework_become_a_batch_of_any_other(kinds, source, target):
    samples = ab.uncollate(*ab.Collate(with_sizes=True, framework=source)(SAMPLES))
    assert isinstance(samples[0]["wave"], kinds.get(source, np.ndarray))
    batch = ab.Collate(framework=target)(samples)
    assert isinstance(batch["wave"], kinds[target])
    assert np.asarray(batch["wave"]).dtype == np.float32
    assert np.asarray(batch["wave"]).tolist() == EXPECTED


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_the_batch_is_the_buffer_that_the_collator_filled(kinds, name, monkeypatch):
    backend, filled = need(f"anybatch._backends._{name}").backend, []
    convert = type(backend).from_numpy

    def watched(self, array, *dtype):
        filled.append(array)
        return convert(self, array, *dtype)

    monkeypatch.setattr(type(backend), "from_numpy", watched)
    batch = ab.Collate(framework=name)(SAMPLES)["wave"]
    (buffer,) = filled
    assert batch.data_ptr() == buffer.ctypes.data
    buffer[0, 2, 1] = 7
    assert float(batch[0, 2, 1]) == 7


def test_a_buffer_passes_from_torch_to_paddle_and_back_without_a_copy(kinds):
    torch, paddle = (need(f"anybatch._backends._{name}").backend for name in ("torch", "paddle"))
    batch = ab.Collate(framework="torch")(SAMPLES)["wave"]
    there = paddle.from_numpy(torch.to_numpy(batch))
    back = torch.from_numpy(paddle.to_numpy(there))
    assert batch.data_ptr() == there.data_ptr() == back.data_ptr()
