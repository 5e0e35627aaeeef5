"""Saved states of the PyTorch loader. `loaders_v1.json` is never rewritten: every later version must open it."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import need

torch = need("torch")
from anybatch.torch import DataLoader  # noqa: E402

STORED = Path(__file__).parent / "stored" / "loaders_v1.json"
CASES = {
    "count": {"batch_size": 4, "bucket": True},
    "budget": {"budget": 300},
    "own seed": {"budget": 300, "seed": 11},
    "generator": {"budget": 300, "generator": 5},
    "two ranks": {"budget": 300, "rank": 1, "world_size": 2},
    "worst first": {"budget": 300, "worst_first": True},
    "static": {"batch_size": 4, "max_shapes": 3, "real": "real"},
}


class Waves:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return {"id": index, "wave": np.ones(index * 37 % 101 + 1, np.float32)}


def build(name):
    options = dict(CASES[name])
    if "generator" in options:
        options["generator"] = torch.Generator().manual_seed(options["generator"])
    return DataLoader(Waves(), shuffle=True, **options)


def ids(batches):
    return [batch["id"][batch.get("real", ...)].tolist() for batch in batches]


@pytest.mark.parametrize("name", CASES)
def test_a_version_1_state_resumes_as_it_did_whatever_torchs_seed(name):
    saved = json.loads(STORED.read_text())[name]
    torch.manual_seed(123)
    loader = build(name)
    assert len(loader) == saved["length"]
    loader.load_state_dict(saved["state"])
    assert ids(loader) == saved["rest"]
    assert ids(loader) == saved["following"]
