"""Our loader tells the collator the dataset indices and the fillers, through any function around it."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils import data

import anybatch as ab
from anybatch._collate import CollateContext, collate_samples
from anybatch._loader._foreign import _torch
from anybatch.torch import DataLoader
from anybatch.torch._loader._pinning import BatchToPin
from tests.loader.datasets import Images, check

WORKERS = pytest.mark.parametrize("num_workers", [0, 1])
COLLATE = ab.Collate(real="real")
WRAPPERS = {
    "bare": COLLATE,
    "called": lambda samples: COLLATE(samples),
    "sorted in place": lambda samples: samples.sort(key=lambda sample: -sample["id"]) or COLLATE(samples),
    "copied": lambda samples: COLLATE([copy.copy(sample) for sample in samples]),
}


def test_the_context_alone_decides_what_is_a_filler():
    samples = [{"wave": np.ones(length, np.float32)} for length in (2, 3)]
    assert collate_samples(COLLATE, samples, CollateContext())["real"].tolist() == [True, True]
    assert collate_samples(COLLATE, samples, CollateContext(fillers=frozenset({1})))["real"].tolist() == [
        True,
        False,
    ]


@WORKERS
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_fillers_are_marked_through_a_function(wrapper, num_workers):
    real, fillers = [], 0
    for rank in range(3):
        options = {"rank": rank, "world_size": 3, "num_workers": num_workers, "collate_fn": WRAPPERS[wrapper]}
        for batch in DataLoader(Images(4), 1, bucket=True, **options):
            real += batch["id"][batch["real"]].tolist()
            fillers += int((~batch["real"]).sum())
    assert (sorted(real), fillers) == ([0, 1, 2, 3], 2)


@WORKERS
@pytest.mark.parametrize("wrapper", ["bare", "called", "sorted in place"])
def test_an_error_names_the_dataset_index_through_a_function(wrapper, num_workers):
    dataset = Images(8, {6: {"image": torch.ones(150, 150)}})
    with pytest.raises(ab.BatchError, match=r"dataset index 6\b[^\n]*\(150, 150\)"):
        list(DataLoader(dataset, 4, collate_fn=WRAPPERS[wrapper], num_workers=num_workers))


def test_our_loader_does_not_look_at_the_call_stack(monkeypatch):
    monkeypatch.setattr(_torch, "sys", None)
    assert [check(batch) for batch in DataLoader(Images(4), 2)] == [[0, 1], [2, 3]]
    with pytest.raises(AttributeError):
        list(data.DataLoader(Images(4), 2, collate_fn=ab.collate))


def test_a_worker_sees_the_users_own_dataset():
    class Own(Images):
        def __getitem__(self, index):
            assert data.get_worker_info().dataset is self
            return super().__getitem__(index) | {"mark": self.mark}

    def start(worker):
        data.get_worker_info().dataset.mark = worker + 5

    dataset = Own(4)
    loader = DataLoader(dataset, 2, num_workers=1, worker_init_fn=start)
    assert [batch["mark"].tolist() for batch in loader] == [[5, 5]] * 2
    assert loader.dataset is dataset


@dataclass(frozen=True)
class Clip:
    wave: object
    name: object


class Pinnable:
    """What PyTorch's own pinning calls needs no GPU."""

    def pin_memory(self):
        return "pinned"


def test_the_tensors_of_a_dataclass_are_pinned():
    batch = {"clips": [Clip({"inner": Clip(Pinnable(), "a")}, ["b"])], "plain": Pinnable()}
    pinned = data._utils.pin_memory.pin_memory(BatchToPin(batch))
    assert pinned == {"clips": [Clip({"inner": Clip("pinned", "a")}, ["b"])], "plain": "pinned"}
