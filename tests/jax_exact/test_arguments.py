"""Whatever the collator emits goes into `exact` rightly, or is refused with a fix that works."""

from dataclasses import dataclass

import numpy as np
import pytest

import anybatch as ab
from tests.support import need

jax = need("jax")
exact = need("anybatch.jax").exact

TEXTS = [np.arange(1, length + 1, dtype=np.int32) for length in (9, 2, 4)]
LAST_TOKENS = [9, 2, 4]


def collate(side="right", **more):
    samples = [{"ids": ids, **more} for ids in TEXTS]
    return ab.Collate({"ids": ab.Pad(fill=0, side=side, mask="mask")}, with_sizes=True)(samples)


def last_token(batch):
    return batch["ids"][:, -1] * batch["mask"][:, 0]


def pasted(error, sizes):
    """The first sizes that an error offers."""
    line = next(line for line in str(error).splitlines() if line.startswith("  sizes="))
    return eval(line.removeprefix("  sizes="), {"sizes": sizes, "np": np})


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["on the host", "traced"])
def test_left_padding_is_moved_to_the_end(wrap):
    batch, sizes = collate("left")
    assert wrap(exact(last_token, strict=True))(batch, sizes).tolist() == LAST_TOKENS
    flagged = {"": sizes["ids"], "left_padding": True}
    assert wrap(exact(lambda ids: ids[:, -1], strict=True))(batch["ids"], flagged).tolist() == LAST_TOKENS


def refused_calls():
    left, left_sizes = collate("left")
    batch, sizes = collate()
    named, named_sizes = collate(name="a")
    weights = {"gain": np.ones(2, np.int32)}
    return {
        "padded on the left": (lambda ids: ids[:, -1], [left["ids"]], left_sizes["ids"]),
        "is the mask": (last_token, [batch], {"ids": sizes["ids"]}),
        "entries of the list 'name'": (last_token, [named], named_sizes),
        "needs a row for each sample": (
            lambda weights, ids: ids[:, -1] * weights["gain"][1],
            [weights, batch["ids"]],
            (None, sizes["ids"]),
        ),
    }


@pytest.mark.parametrize("message", refused_calls())
def test_a_refusal_offers_sizes_that_work(message):
    model, args, sizes = refused_calls()[message]
    with pytest.raises(ab.BatchError, match=message) as caught:
        exact(model)(*args, sizes)
    assert exact(model, strict=True)(*args, sizes=pasted(caught.value, sizes)).tolist() == LAST_TOKENS


def test_containers_keep_their_types_and_a_callable_dataclass_is_not_entered():
    @dataclass
    class Record:
        fields: list

    @dataclass
    class Module:
        gain: np.ndarray

        def __call__(self, record):
            assert (type(record), type(record.fields)) == (Record, list)
            return record.fields[0][:, -1] * self.gain[1]

    batch, sizes = collate()
    fast = exact(lambda module, record: module(record), strict=True)
    found = fast(Module(np.ones(2, np.int32)), Record([batch["ids"]]), (None, {"fields.0": sizes["ids"]}))
    assert found.tolist() == LAST_TOKENS


def test_traced_sizes_of_the_wrong_shape_or_type_are_refused():
    fast = jax.jit(exact(lambda ids: ids.sum(1)))
    batch, sizes = collate()
    with pytest.raises(ab.BatchError, match=r"its sizes need shape \(3, 1\)"):
        fast(batch["ids"], sizes["ids"][:2])
    with pytest.raises(ab.BatchError, match="table of integers"):
        fast(batch["ids"], np.ones(3, np.float32))
