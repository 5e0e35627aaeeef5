"""The fixes that the JAX loader prints, pasted."""

import numpy as np
import pytest

import anybatch as ab
from tests.support import need

need("jax")
batch = need("anybatch.jax").batch


class Cropped:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"ids": np.arange(np.random.randint(1, 20), dtype=np.int32)}


def test_packed_fields_that_change_get_a_length_and_a_fill():
    with pytest.raises(ab.BatchError, match="change between reads") as caught:
        batch(Cropped(), 4, max_shapes=2, layouts={"ids": ab.Pack(fill=-1)})
    names = {"Pack": ab.Pack, "LARGEST_TOTAL": 4 * 19, "BATCH_SIZE": 4, "FILL": -1}
    layout = eval(str(caught.value).splitlines()[-1].strip(), names)
    found = [
        (each["ids"].shape, int((each["ids"] == 0).sum()))
        for each in batch(Cropped(), 4, layouts={"ids": layout})
    ]
    assert found == [((76,), 4)] * 3
