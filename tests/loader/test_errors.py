"""Every error reaches the caller, and none hangs the loader."""

import threading
from functools import partial

import pytest
import torch
from torch.utils import data

import anybatch as ab
from anybatch.torch import DataLoader
from tests.loader.datasets import Images, as_tuples, check

pytestmark = pytest.mark.timeout(60)

LOADERS = pytest.mark.parametrize("loader", [DataLoader, partial(data.DataLoader, collate_fn=ab.collate)])


@LOADERS
def test_errors_name_dataset_indices(loader):
    messages = set()
    for workers in (0, 2):
        dataset = Images(changes={7: {"image": torch.ones(1, 50, 50)}})
        with pytest.raises(
            ab.BatchError, match=r"dataset index 7 \(batch item 3\): float32 \(1, 50"
        ) as caught:
            list(loader(dataset, batch_size=4, num_workers=workers))
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_the_loop_can_go_on_after_an_error():
    batches = iter(DataLoader(Images(4, {0: {"id": "a"}}), 2, num_workers=1, probe=0))
    with pytest.raises(ab.BatchError):
        next(batches)
    assert check(next(batches)) == [2, 3]


def test_a_shuffled_loader_raises_at_once_for_a_fault_that_any_batch_may_have():
    with pytest.raises(ab.BatchError, match="0 may be a real class"):
        DataLoader([[1], [2, 3]], batch_size=2, shuffle=True)


@LOADERS
@pytest.mark.parametrize("value", [threading.Lock(), lambda: 1, [torch.ones(1, requires_grad=True) * 2, "a"]])
def test_a_value_that_cannot_be_pickled_is_named(loader, value):
    with pytest.raises(ab.BatchError, match=r"(?s)'name'.*cannot be pickled.*dataset index 2"):
        list(loader(Images(4, {2: {"name": value}}), batch_size=2, num_workers=1))


def test_an_unpicklable_result_of_the_users_collate_fn_is_an_error():
    with pytest.raises(ab.BatchError, match="dataset indices 2, 3 cannot be pickled"):
        list(DataLoader(Images(4, {2: {"name": threading.Lock()}}), 2, num_workers=1, collate_fn=as_tuples))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_collate_fn_does_not_end_the_epoch_silently(workers):
    with pytest.raises(ab.BatchError, match="StopIteration"):
        list(DataLoader(Images(), 2, num_workers=workers, collate_fn=lambda samples: next(iter(()))))


def test_a_gradient_is_not_lost_in_a_worker_unnoticed():
    with pytest.raises(ab.BatchError, match="gradient cannot leave"):
        list(DataLoader([torch.ones(2, requires_grad=True)], num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "pair",
    [
        (torch.tensor([1], dtype=torch.uint8), torch.tensor([300])),
        (torch.tensor([1.0], dtype=torch.float16), torch.tensor([1e6])),
    ],
)
def test_dtypes_that_the_stock_collator_narrows_in_a_worker_are_refused(pair, workers):
    with pytest.raises(ab.BatchError, match="dtype differs"):
        list(data.DataLoader(pair, 2, num_workers=workers, collate_fn=ab.collate))


def test_a_file_that_the_dataset_opens_on_first_use_is_not_opened_by_the_probe():
    class Lazy:
        file = None

        def __len__(self):
            return 2

        def __getitem__(self, index):
            self.file = self.file or object()
            return index

    dataset = Lazy()
    DataLoader(dataset, 2)
    assert dataset.file is None
