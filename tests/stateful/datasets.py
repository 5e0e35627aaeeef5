"""Datasets that a read changes. Each trait adds one number to the sample, which shows any extra read."""

import os
import random

import numpy as np
import torch
from torch.utils import data

COUNT = 24


def write_records(path):
    path.write_bytes(np.arange(40 * COUNT, dtype=np.int64).tobytes())
    return path


def lazy_file(dataset, index):
    """Opened on first use, so that each worker has a handle and a position of its own."""
    if dataset.lazy is None:
        dataset.lazy = os.open(dataset.path, os.O_RDONLY)
    return np.frombuffer(os.read(dataset.lazy, 8), np.int64)[0]


def open_file(dataset, index):
    """Opened by the constructor. Only without workers, which would share its position."""
    return np.frombuffer(os.read(dataset.opened, 8), np.int64)[0]


def in_place(dataset, index):
    dataset.stored[index] *= 2
    return dataset.stored[index]


def counter(dataset, index):
    dataset.reads += 1
    return dataset.reads


def shared_counter(dataset, index):
    dataset.shared[index] += 1
    return int(dataset.shared[index])


def own_generators(dataset, index):
    return int(dataset.numpy_generator.integers(1000)) + dataset.python_generator.randrange(1000)


def global_generators(dataset, index):
    return int(torch.randint(1000, ())) + np.random.randint(1000) + random.randrange(1000)


TRAITS = [lazy_file, open_file, in_place, counter, shared_counter, own_generators, global_generators]


class Stateful(data.Dataset):
    def __init__(self, path, traits):
        self.path, self.traits = path, traits
        self.lazy = None
        self.opened = os.open(path, os.O_RDONLY) if open_file in traits else None
        self.stored = np.arange(1, COUNT + 1)
        self.reads = 0
        self.shared = torch.zeros(COUNT, dtype=torch.int64).share_memory_()
        self.numpy_generator = np.random.default_rng(2)
        self.python_generator = random.Random(3)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return {
            "index": index,
            "marks": np.array([trait(self, index) for trait in self.traits], np.int64),
            "wave": np.ones(index * 7 % 11 + 20, np.float32),
        }

    def state(self):
        """All that a program could notice. Closes the files."""
        positions = []
        for descriptor in (self.lazy, self.opened):
            positions.append(None if descriptor is None else os.lseek(descriptor, 0, os.SEEK_CUR))
            if descriptor is not None:
                os.close(descriptor)
        draws = own_generators(self, 0)
        return positions, self.stored.tolist(), self.reads, self.shared.tolist(), draws


class StatefulStream(data.IterableDataset):
    """With `once`, a second pass over the same object finds nothing left."""

    def __init__(self, path, traits, once):
        self.samples, self.once = Stateful(path, traits), once
        self.left = list(range(COUNT))
        self.passes = 0

    def __iter__(self):
        worker = data.get_worker_info()
        self.passes += 1
        left = self.left if self.once else list(self.left)
        while left:
            index = left.pop(0)
            if worker is None or index % worker.num_workers == worker.id:
                yield self.samples[index]

    def state(self):
        return self.samples.state(), self.left, self.passes


def unpadded(samples):
    """The stock loader's batch, less the field that it cannot stack."""
    return data.default_collate([{"index": sample["index"], "marks": sample["marks"]} for sample in samples])


class Epochs(data.IterableDataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({"epoch": self.epoch, "wave": np.ones(length, np.float32)} for length in (5, 9, 6))
