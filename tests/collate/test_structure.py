"""What each kind of value becomes by default, and how paths choose layouts."""

from collections import OrderedDict, UserDict, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import anybatch as ab
from tests.collate.faults import fault, mended
from tests.support import need


class Pair(NamedTuple):
    x: object
    y: object


@dataclass(frozen=True)
class Record:
    x: object
    y: object


@pytest.mark.parametrize("kind", [OrderedDict, UserDict, dict])
def test_any_mapping_becomes_a_plain_dict(kind):
    batch = ab.collate([kind(x=[1.0]), kind(x=[2.0, 3.0])])
    assert type(batch) is dict
    assert batch["x"].tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize("kind", [Pair, Record])
def test_records_keep_their_class(kind):
    batch, sizes = ab.Collate(with_sizes=True)([kind([1.0], "a"), kind([2.0, 3.0], "b")])
    assert (type(batch), batch.x.tolist(), batch.y) == (kind, [[1, 0], [2, 3]], ["a", "b"])
    assert [(type(s), s.x.tolist(), s.y) for s in ab.uncollate(batch, sizes)] == [
        (kind, [1], "a"),
        (kind, [2, 3], "b"),
    ]


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_root_sequence_is_structure(kind):
    batch = ab.collate([kind([np.ones(1), 4]), kind([np.ones(2), 5])])
    assert (type(batch), batch[0].shape, batch[1].tolist()) == (kind, (2, 2), [4, 5])


def test_a_root_list_of_numbers_is_one_field():
    assert ab.Collate(fill=0)([[1], [2, 3]]).tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [([1, 2], "int64"), ([1, 2.5], "float64"), ([2.5, 1], "float64"), ([True, False], "bool"), ([1j, 2], "complex128"),
     ([np.bool_(True)] * 2, "bool"), ([np.float32(1), np.float32(2)], "float32"), ([2**53 + 1, 1], "int64")],
)  # fmt: skip
def test_numbers_become_one_array_with_no_value_changed(numbers, dtype):
    batch = ab.collate(numbers)
    assert (batch.dtype.name, batch.tolist()) == (dtype, numbers)


@pytest.mark.parametrize(
    "values",
    [["a", None], [["a"], ["b", "c"]], [["a", "b"], ["c", "d"]], [Path("a"), Path("b")], [b"a", b"bc"],
     [[{"id": 1}], []], [[[1, 2]], [[3], [4]]], [{1}, {2}], [[1, "a"], [2, "b"]], [None, None], [[1, None], [2]]],
)  # fmt: skip
def test_everything_else_is_kept_whole_and_never_transposed(values):
    assert ab.collate([{"x": value} for value in values]) == {"x": values}


def test_arrays_of_strings_are_kept():
    arrays = [np.array(["a"]), np.array(["b", "cd"])]
    assert all(a is b for a, b in zip(ab.collate([{"x": a} for a in arrays])["x"], arrays))


def test_a_key_that_only_a_later_sample_has_is_not_lost():
    assert ab.collate([{"id": "a"}, {"id": "b", "note": "c"}]) == {"id": ["a", "b"], "note": [None, "c"]}


def test_a_defaultdict_invents_nothing():
    samples = [defaultdict(int, x=1, y=2), defaultdict(int, x=1)]
    assert mended(samples, match="'y': some samples lack it")["y"] == [2, None]
    assert "y" not in samples[1]


def test_metadata_with_varying_keys_can_be_kept():
    samples = [{"meta": {"kvp": 120}}, {"meta": {"echo": 4.5, "kvp": "n/a"}}]
    assert ab.Collate({"meta": ab.Keep()})(samples)["meta"] == [sample["meta"] for sample in samples]


def test_paths_take_positions_wildcards_and_awkward_keys():
    samples = [({"a.b": [1] * n, 7: [2] * n}, {"x": [3] * n, "y": [4] * n, "z": "gone"}) for n in (1, 2)]
    layouts = {(0, "a.b"): ab.Pad(fill=-1), "0.7": ab.Pack(), "1.*": ab.Pad(fill=9), "1.z": ab.Drop()}
    (first, second), sizes = ab.Collate(layouts, with_sizes=True)(samples)
    assert (first["a.b"].tolist(), first[7].tolist()) == ([[1, -1], [1, 1]], [2, 2, 2])
    assert {key: value.tolist() for key, value in second.items()} == {
        "x": [[3, 9], [3, 3]],
        "y": [[4, 9], [4, 4]],
    }
    assert list(sizes) == [(0, "a.b"), "0.7", "1.x", "1.y"]


def test_an_unmatched_path_names_the_nearest_one():
    collate = ab.Collate({"target.box": ab.Pack()})
    fault([{"target": {"boxes": np.ones((1, 4)), "id": 1}}], collate, match="Did you mean 'target.boxes'")


def test_fields_turns_a_list_of_dicts_into_columns():
    notes = [[{"bbox": [1.0, 2, 3, 4], "tag": "a"}, {"bbox": [5.0, 6, 7, 8], "tag": "b"}], []]
    layouts = {"notes": ab.Fields(), "notes.bbox": ab.Pack(offsets="offsets", empty=(0, 4))}
    batch, sizes = ab.Collate(layouts, with_sizes=True)([{"notes": own} for own in notes])
    assert batch["notes"]["bbox"].shape == (2, 4)
    assert (batch["notes"]["offsets"].tolist(), batch["notes"]["tag"]) == ([0, 2, 2], [["a", "b"], []])
    returned = [sample["notes"] for sample in ab.uncollate(batch, sizes, layouts=layouts)]
    assert [[{**note, "bbox": note["bbox"].tolist()} for note in own] for own in returned] == notes


def test_a_layout_inside_a_list_says_to_use_fields():
    samples = [{"notes": [{"area": 1.0}]}, {"notes": []}]
    batch = mended(samples, ab.Collate({"notes.area": ab.Pad()}), match="inside this list")
    assert batch["notes"]["area"].tolist() == [[1], [0]]


@pytest.mark.parametrize("style", [None, "numpy", "torch"])
def test_a_slice_of_a_hugging_face_dataset_is_a_dict_of_columns(style):
    rows = {"ids": [[1], [2, 3]], "text": ["a", "b"], "meta": [{"n": 1}, {"n": 2}]}
    batch = ab.Collate(fill=0)(need("datasets").Dataset.from_dict(rows).with_format(style)[:2])
    assert (batch["ids"].tolist(), batch["text"], batch["meta"]["n"].tolist()) == (
        [[1, 0], [2, 3]],
        ["a", "b"],
        [1, 2],
    )


def test_one_sample_passed_bare_is_told_to_go_in_a_list():
    fault({"image": np.ones((3, 4)), "label": 1}, match=r"collate\(\[sample\]\)")


def test_samples_that_are_none_are_skipped_only_when_asked_and_counted(caplog):
    samples = [{"x": 1}, None, {"x": 3}]
    assert mended(samples, match="some are None.*batch item 1")["x"].tolist() == [1, 3]
    assert "Skipped 1 of 3" in caplog.text
    assert ab.Collate(skip_none="skipped")(samples)["skipped"] == 1
    assert ab.Collate(skip_none=True)([None, None]) is None
    assert mended([], match="no samples") is None
