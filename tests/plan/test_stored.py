"""Stored formats. The files in stored/ are never rewritten: every later version must open them."""

import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import anybatch as ab

STORED = Path(__file__).parent / "stored"
LENGTHS = np.arange(120) * 37 % 101 + 1
SHAPES = np.c_[LENGTHS, np.arange(120) * 53 % 89 + 1]

PLANS = {
    "count": {"sizes": SHAPES, "batch_size": 4, "seed": 7},
    "budget": {"sizes": {"image": SHAPES, "text": LENGTHS}, "budget": 30_000, "rank": 1, "world_size": 2},
    "static": {"sizes": SHAPES, "batch_size": 4, "max_shapes": 3, "multiple_of": 8},
    "packed": {"sizes": LENGTHS, "pack": 256, "batch_size": 2},
    "weighted": {"sizes": LENGTHS, "batch_size": 4, "weights": LENGTHS % 3, "groups": LENGTHS % 2},
    "worst first": {"sizes": SHAPES, "batch_size": 4, "worst_first": True},
    "in order": {"sizes": SHAPES, "budget": 30_000, "shuffle": False},
}


def sampler(name):
    return ab.BatchSampler(**PLANS[name])


@pytest.mark.parametrize("name", PLANS)
def test_a_version_1_state_resumes_with_the_batches_that_followed_it(name):
    saved = json.loads((STORED / "states_v1.json").read_text())[name]
    resumed = sampler(name)
    resumed.load_state_dict(saved["state"])
    assert list(islice(resumed, 2)) == saved["next"]


def test_version_1_sizes_open():
    assert np.array_equal(ab.load_sizes(STORED / "sizes_v1_table.npz"), SHAPES)
    fields = ab.load_sizes(STORED / "sizes_v1_fields.npz")
    expected = {"image": SHAPES, ("a.b", 0): LENGTHS * 1000, "1.boxes": LENGTHS[:, None]}
    assert {name: table.tolist() for name, table in fields.items()} == {
        name: table.tolist() for name, table in expected.items()
    }


def test_sizes_go_to_exactly_the_path_given_and_keep_a_state_valid(tmp_path):
    options = PLANS["budget"]
    ab.save_sizes(options["sizes"], tmp_path / "my sizes")
    assert [path.name for path in tmp_path.iterdir()] == ["my sizes"]
    again = ab.BatchSampler(**options | {"sizes": ab.load_sizes(tmp_path / "my sizes")})
    assert again.state_dict() == sampler("budget").state_dict()


def test_damage_anywhere_in_a_file_is_reported_or_harmless(tmp_path):
    whole, path = (STORED / "sizes_v1_table.npz").read_bytes(), tmp_path / "sizes.npz"
    cut = [whole[:end] for end in range(0, len(whole), 25)]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in range(len(whole))]
    messages = []
    for content in cut + flipped:
        path.write_bytes(content)
        try:
            assert np.array_equal(ab.load_sizes(path), SHAPES)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > len(whole) / 2
    assert all("ab.save_sizes(" in message for message in messages)


def test_other_files_are_refused_with_the_way_to_read_them(tmp_path):
    np.save(tmp_path / "plain.npy", SHAPES)
    np.savez(tmp_path / "other.npz", SHAPES)
    np.savez(tmp_path / "newer.npz", anybatch_sizes=json.dumps({"version": 2}))
    (tmp_path / "table.csv").write_text("height,width\n480,640\n")
    for name in ("plain.npy", "other.npz", "table.csv"):
        with pytest.raises(ValueError, match=r"(?s)not written by save_sizes.*pass the array as sizes"):
            ab.load_sizes(tmp_path / name)
    with pytest.raises(ValueError, match=r"(?s)version 2.*git pull && pip install"):
        ab.load_sizes(tmp_path / "newer.npz")


def test_static_shapes_that_the_first_release_pickled_still_pad():
    layout = pickle.loads((STORED / "pad-0.1.0.pickle").read_bytes())
    assert (layout.shapes, layout.shapes.rows) == (((10,), (20,)), (4, 2))
    assert ab.Collate({"": layout})([np.ones(3)] * 4).shape == (4, 10)


def test_static_shapes_are_pickled_under_their_public_name():
    assert b"anybatch._" not in pickle.dumps(ab.Shapes([(10,)]))
