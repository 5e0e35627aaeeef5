"""Datasets that a spawned worker can import."""

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def size_of(index):
    return 150 + index * 7 % 40, 150 + index * 13 % 50


class Images(Dataset):
    """Each value tells which sample it belongs to. Two samples are enough to need shared memory."""

    def __init__(self, count=12, changes=None):
        self.count, self.changes = count, changes or {}

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index >= self.count:
            raise IndexError(index)
        sample = {
            "image": torch.full((3, *size_of(index)), index + 1.0),
            "boxes": torch.full((2, 4), index + 1.0),
            "id": index,
            "name": f"{index}.jpg",
        }
        return sample | self.changes.get(index, {})


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(Images().__getitem__, range(start, 12, step))


def check(batch):
    """Assert that a batch of `Images` holds its own samples and zeros, and return their indices."""
    indices = batch["id"].tolist()
    assert batch["name"] == [f"{index}.jpg" for index in indices]
    for image, boxes, index in zip(batch["image"], batch["boxes"], indices):
        height, width = size_of(index)
        assert (image[:, :height, :width] == index + 1).all()
        assert image.count_nonzero() == 3 * height * width
        assert boxes.sum() == 8 * (index + 1)
    return indices


def as_tuples(samples):
    return tuple(zip(*(sample.values() for sample in samples)))
