"""The pieces of a batch that ran out of memory must be the batches that their samples would have made."""

import dataclasses
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch

import anybatch as ab
from anybatch.torch import accumulate
from tests.memory.models import exhaust_memory
from tests.support import need

Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    name: str


def pieces(batch, layouts=None):
    """What `loss_fn` is given when the whole batch runs out of memory."""
    model, seen = torch.nn.Linear(1, 1), []

    def loss_fn(piece):
        if piece is batch:
            exhaust_memory()
        seen.append(piece)
        return model.bias.sum(), 1

    accumulate(model, [batch], loss_fn, layouts=layouts)
    return seen


def plain(value):
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [plain(row) for row in value.unbind()]
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, (list, tuple)):
        return type(value), [plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return type(value), plain(vars(value))
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def ragged(at, *tail):
    """Sample 1 is empty, and every other has values of its own."""
    return torch.full(([3, 0, 2, 4, 1][at], *tail), at + 1.0)


def graph(at):
    return {
        "nodes": torch.full((at + 2, 2), at + 1.0),
        "edges": torch.tensor([[0] * at, [at + 1] * at]).long(),
    }


# A slice of a batch keeps the whole batch's padded length. So a case needs a fixed shape, or samples of one length.
FIXED = {"axes": 0, "shapes": [6]}
SIBLINGS = {"offsets": "offsets", "positions": "positions", "segments": "segments"}
CASES = {
    "array": (lambda at: torch.full((2,), at), None),
    "numpy": (lambda at: {"x": np.full(2, at)}, None),
    "tuple": (lambda at: (torch.full((2,), at), at, f"{at}.jpg"), None),
    "list": (lambda at: [torch.full((2,), at), at], None),
    "namedtuple": (lambda at: Pair(torch.full((2,), at), str(at)), None),
    "dataclass": (lambda at: Record(torch.full((2,), at), str(at)), None),
    "annotations": (lambda at: (torch.full((2,), at), [{"id": at}] * at), None),
    "inner tuple": (lambda at: {"views": (torch.full((2,), at), torch.full((3,), at))}, None),
    "padded": (lambda at: {"x": ragged(at), "y": at}, {"x": ab.Pad(**FIXED, mask="real")}),
    "left": (lambda at: {"x": ragged(at)}, {"x": ab.Pad(**FIXED, side="left", mask="real")}),
    "left beside packed": (
        lambda at: {"x": ragged(at), "y": ragged(at, 2)},
        {"x": ab.Pad(**FIXED, side="left"), "y": ab.Pack(offsets="offsets")},
    ),
    "bare padded": (ragged, {"": ab.Pad(**FIXED, mask="real")}),
    "kept": (lambda at: (ragged(at, 2), {"boxes": ragged(at, 4)}), {"0": ab.Keep(), "1": ab.Keep()}),
    "nested": (lambda at: {"x": ragged(at, 2)}, {"x": ab.Nested()}),
    "packed": (lambda at: {"x": ragged(at, 2), "y": at}, {"x": ab.Pack(**SIBLINGS)}),
    "bare packed": (ragged, {"": ab.Pack(offsets="offsets")}),
    "packed in a tuple": (lambda at: (ragged(at), at), {"0": ab.Pack(**SIBLINGS)}),
    "packed after a dropped position": (
        lambda at: (ragged(at, 2), ragged(at), at),
        {"0": ab.Drop(), "1": ab.Pack(**SIBLINGS)},
    ),
    "inner axis": (lambda at: {"x": ragged(at, 2).T}, {"x": ab.Pack(axis=-1, offsets="offsets")}),
    "labels beside boxes": (
        lambda at: {"target": {"boxes": ragged(at, 4), "labels": ragged(at).long()}},
        {"target.boxes": ab.Pack(offsets="offsets"), "target.labels": ab.Pack()},
    ),
    "graph": (graph, {"nodes": ab.Pack(segments="batch"), "edges": ab.Pack(axis=1, shift_by="nodes")}),
}


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("with_sizes", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_pieces_are_the_batches_of_their_samples(case, with_sizes, count):
    make, layouts = CASES[case]
    samples, collate = [make(at) for at in range(count)], ab.Collate(layouts, with_sizes=with_sizes)
    expected = [collate(samples[: count // 2]), collate(samples[count // 2 :])]
    assert plain(pieces(collate(samples), collate.layouts)) == plain(expected)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize(
    "collate",
    [list, lambda samples: tuple(zip(*samples)), lambda samples: [list(column) for column in zip(*samples)]],
    ids=["samples", "zipped", "lists"],
)
def test_the_batches_of_detection_recipes_need_no_layouts(collate, count):
    samples = [(torch.ones(3, 5 + at, 9), {"boxes": ragged(at, 4), "id": at}) for at in range(count)]
    expected = [collate(samples[: count // 2]), collate(samples[count // 2 :])]
    assert plain(pieces(collate(samples))) == plain(expected)


def test_rows_of_a_pack_are_cut_between_rows():
    collate = ab.Collate({"x": ab.Pack(length=4, rows=4, positions="positions", segments="segments")})
    _, second = pieces(collate([{"x": ragged(at)} for at in range(5)]), collate.layouts)
    assert {name: value.tolist() for name, value in second.items()} == {
        "x": [[4, 4, 4, 4], [5, 0, 0, 0]],
        "positions": [[0, 1, 2, 3], [0, 0, 0, 0]],
        "segments": [[0, 0, 0, 0], [1, -1, -1, -1]],
    }


def test_the_fields_left_after_a_dropped_position_are_not_taken_for_samples():
    collate = ab.Collate({"0": ab.Drop()}, with_sizes=True)
    samples = [("name", torch.full((3,), at + 1.0), torch.full((2, 2), at + 1.0)) for at in range(2)]
    assert plain(pieces(collate(samples))) == plain([collate(samples[:1]), collate(samples[1:])])


def test_a_tokenisers_batch_keeps_its_type_and_shared_options():
    class Encoding(UserDict):
        def to(self, device):
            return Encoding({key: value.to(device) if key == "ids" else value for key, value in self.items()})

    first, second = pieces(Encoding(ids=torch.arange(6).view(3, 2), use_cache=False, task="tag"))
    assert first.to("cpu")["ids"].tolist() == [[0, 1]]
    assert (second["use_cache"], second["task"]) == (False, "tag")


def test_typed_images_keep_their_type():
    image = need("torchvision.tv_tensors").Image
    assert [type(piece) for piece in pieces(image(torch.ones(2, 3, 4, 4)))] == [image] * 2


@pytest.mark.parametrize("siblings", [{"offsets": "offsets"}, {"segments": "segments"}])
def test_a_packed_batch_is_never_cut_inside_a_sample(siblings):
    collate = ab.Collate({"x": ab.Pack(**siblings)})
    batch = collate([{"x": ragged(at)} for at in (0, 3)])
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)cannot be split safely.*layouts=collate.layouts"):
        pieces(batch)
    assert [piece["x"].tolist() for piece in pieces(batch, collate.layouts)] == [[1] * 3, [4] * 4]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.ones(4), "y": torch.ones(3)}, "'y' has 3 rows, where the batch has 4"),
        ([torch.ones(3, 8, 9), torch.ones(3, 7, 7)], "either images or fields"),
        ({"x": torch.ones(4), "tokens": 17}, "'tokens' is one int for the whole batch"),
        ({"views": [torch.ones(2, 3), torch.ones(2, 3)], "y": torch.ones(2)}, "either samples or fields"),
    ],
)
def test_a_batch_that_could_be_read_in_two_ways_is_refused(batch, message):
    with pytest.raises(torch.OutOfMemoryError, match=message):
        pieces(batch)
