import numpy as np
import pytest

import anybatch as ab
from anybatch._backends import get_backend
from anybatch._collate import aligned_empty
from tests.support import need, run_python

jax = need("jax")
grain = need("grain")
jnp = jax.numpy

RAGGED = [{"wave": np.ones(n, np.float32)} for n in (2, 3, 5)]


def test_an_aligned_buffer_is_shared_both_ways():
    backend, buffer = get_backend("jax"), aligned_empty((64, 64), np.dtype("float32"))
    buffer[:] = 1
    array = backend.from_numpy(buffer).block_until_ready()
    assert array.unsafe_buffer_pointer() == buffer.ctypes.data == backend.to_numpy(array).ctypes.data


def test_a_later_batch_does_not_overwrite_an_earlier_one():
    samples = [{"x": np.full(4096, value, np.float32)} for value in range(8)]
    assert [float(batch["x"].mean()) for batch in list(ab.jax.batch(samples, 1))] == list(range(8))


def test_bfloat16_is_padded_as_bfloat16():
    samples = [jnp.full(n, 1.5, jnp.bfloat16) for n in (1, 2)]
    for batch in ab.Collate(fill=-1)(samples), next(iter(ab.jax.batch(samples, 2, fill=-1))):
        assert isinstance(batch, jax.Array)
        assert (batch.dtype, batch.tolist()) == (jnp.bfloat16, [[1.5, -1], [1.5, 1.5]])


def test_arrays_of_two_frameworks_in_one_field_name_it():
    with pytest.raises(ab.BatchError, match=r"(?s)'a\.x'.*different libraries.*jax array"):
        ab.collate([{"a": {"x": jnp.ones(2)}}, {"a": {"x": np.ones(3, np.float32)}}])


def test_a_mapping_that_jit_rejects_becomes_a_plain_dict():
    class Sample(dict):
        pass

    step = jax.jit(lambda batch: batch["wave"].sum())
    with pytest.raises(TypeError):
        step(Sample(RAGGED[0]))
    assert step(next(iter(ab.jax.batch(list(map(Sample, RAGGED)), 3)))) == 10


def test_masks_and_masked_means_work_under_jit_and_grad():
    batch, sizes = next(iter(ab.jax.batch(RAGGED, 3, fill=float("nan"), with_sizes=True)))

    def loss(wave, sizes):
        return ab.masked.mean(wave, ab.mask(sizes, like=wave), axis=1).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(batch["wave"], sizes["wave"])
    assert value == 3
    np.testing.assert_allclose(gradient[0], [0.5, 0.5, 0, 0, 0])


def test_grains_own_batching_fails_on_ragged_samples_and_takes_our_collator():
    source = grain.MapDataset.source(RAGGED)
    with pytest.raises(ValueError, match="same structure"):
        source.batch(2)[0]
    with pytest.raises(ValueError, match="same structure"):
        grain.experimental.batch_and_pad(RAGGED[:2], batch_size=4)
    for dataset in source, source.to_iter_dataset():
        assert [batch["wave"].shape for batch in dataset.batch(2, batch_fn=ab.collate)] == [(2, 3), (1, 5)]


def test_grain_claims_no_element_spec_for_shapes_that_vary():
    with pytest.raises(NotImplementedError, match="element_spec"):
        grain.experimental.get_element_spec(ab.jax.batch(RAGGED, 2))


@pytest.mark.parametrize(
    ("package", "absent"), [("jax", "jax"), ("jax", "grain"), ("tensorflow", "tensorflow")]
)
def test_a_missing_framework_says_how_to_install_it(package, absent):
    done = run_python(
        ["-c", f"import sys; sys.modules[{absent!r}] = None; import anybatch.{package}"], check=False
    )
    assert f"pip install {absent}" in done.stderr
