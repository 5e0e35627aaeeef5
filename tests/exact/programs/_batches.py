"""Ragged batches, described by a few numbers so that they can be printed and shrunk."""

import math
from dataclasses import dataclass

import torch

# One sample's shape, without the batch axis. A letter is a length that differs from sample to sample.
_LAYOUTS = ["CT", "CT", "TC", "TC", "CHW", "CHW", "CHW", "HWC", "T", "TT", "CTHW", "C", "CTC"]
_VOCABULARY = 5


@dataclass(frozen=True)
class Field:
    """One argument of the model. Each axis is a fixed length, or the name of a length that varies."""

    axes: tuple[int | str, ...]
    integer: bool = False


@dataclass(frozen=True)
class Sample:
    seed: int
    lengths: dict[str, int]

    def draw(self, fields):
        """A tensor for each field, without a batch axis."""
        generator = torch.Generator().manual_seed(self.seed)
        tensors = []
        for field in fields:
            shape = [self.lengths.get(axis, axis) for axis in field.axes]
            if field.integer:
                tensors.append(torch.randint(_VOCABULARY, shape, generator=generator))
            else:
                tensors.append(torch.randn(shape, generator=generator, dtype=torch.float64) + 0.2)
        return tensors


@dataclass(frozen=True)
class Batch:
    samples: tuple[Sample, ...]
    extra: int = 0
    """Padding beyond the longest sample, on every axis that may vary."""
    grad: bool = False
    joined: bool = False
    """Ask for padded outputs and their sizes, rather than for each sample's own."""
    only_weights: bool = False
    """The inputs need no gradient, as in most training."""


def pad(tensors, field, extra):
    """One field of a batch, and its sizes. Integers are padded with an index that no table has."""
    sizes = torch.tensor([tensor.shape for tensor in tensors])
    shape = sizes.amax(0).tolist()
    for position, axis in enumerate(field.axes):
        if isinstance(axis, str):
            shape[position] += extra
    fill = -77 if field.integer else math.nan
    padded = torch.full([len(tensors), *shape], fill, dtype=tensors[0].dtype)
    for row, tensor in zip(padded, tensors):
        row[corner(tensor.shape)] = tensor.detach()
    return padded, sizes


def corner(shape):
    """The index of a sample's real elements in its row."""
    return tuple(map(slice, shape))


def random_fields(rng):
    layout = rng.choice(_LAYOUTS)
    channels = rng.choice([1, 2, 2, 3, 4, 4])
    axes = tuple(channels if letter == "C" else letter for letter in layout)
    fields = [Field(axes)]
    second = rng.random()
    if second < 0.12:
        fields.append(Field(axes))
    elif second < 0.27:
        fields.append(Field(tuple({"T": "S", "H": "S"}.get(axis, axis) for axis in axes)))
    elif second < 0.4:
        fields.append(Field((rng.choice("TS"),), integer=True))
    return tuple(fields)


def length_names(fields):
    names = set()
    for field in fields:
        names.update(axis for axis in field.axes if isinstance(axis, str))
    return sorted(names)


def random_batches(rng, fields, *, grad):
    """Two or three batches. One is ragged; the others are often corner cases."""
    kinds = ["ragged", rng.choice(["ragged", "ones", "ones", "single", "equal", "empty"])]
    if rng.random() < 0.25:
        kinds.append(rng.choice(["ragged", "ones", "single", "equal"]))
    rng.shuffle(kinds)
    batches = []
    for kind in kinds:
        samples = _random_samples(rng, length_names(fields), kind)
        extra = rng.choice([0, 0, 1, 2])
        differentiated, joined = grad and rng.random() < 0.7, rng.random() < 0.3
        batches.append(Batch(samples, extra, differentiated, joined, only_weights=samples[0].seed % 3 == 0))
    return tuple(batches)


def _random_samples(rng, names, kind):
    longest = 8 if len(names) < 3 else 4
    count = 1 if kind == "single" else rng.choice([2, 2, 3, 3, 4])
    rows = []
    for _ in range(count):
        rows.append({name: rng.randint(2, longest) for name in names})
    if kind == "equal":
        rows = [rows[0]] * count
    if kind in ("ones", "empty") and names:
        for _ in range(rng.randint(1, 3)):
            rng.choice(rows)[rng.choice(names)] = int(kind == "ones")
    return tuple(Sample(rng.randrange(10_000), lengths) for lengths in rows)
