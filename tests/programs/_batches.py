"""Ragged batches, described by a few numbers so that they can be printed and shrunk."""

import math
from dataclasses import dataclass

import numpy as np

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

    def draw(self, fields, dtype=np.float64):
        """An array for each field, without a batch axis."""
        generator = np.random.default_rng(self.seed)
        arrays = []
        for field in fields:
            shape = [self.lengths.get(axis, axis) for axis in field.axes]
            if field.integer:
                arrays.append(generator.integers(_VOCABULARY, size=shape))
            else:
                arrays.append(generator.normal(0.2, 1, shape).astype(dtype))
        return arrays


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
    fillers: tuple[int, ...] = ()
    """The rows that hold no sample, and have only zeros for sizes."""


def pad(arrays, field, extra):
    """One field of a batch, and its sizes. Integers are padded with an index that no table has."""
    sizes = np.array([array.shape for array in arrays])
    shape = sizes.max(0).tolist()
    for position, axis in enumerate(field.axes):
        if isinstance(axis, str):
            shape[position] += extra
    padded = np.full([len(arrays), *shape], fill_of(field), arrays[0].dtype)
    for row, array in zip(padded, arrays):
        row[corner(array.shape)] = array
    return padded, sizes


def fill_of(field):
    return -77 if field.integer else math.nan


def corner(shape):
    """The index of a sample's real elements in its row."""
    return tuple(map(slice, shape))


def random_fields(rng, layouts):
    """In a layout such as "CHW", C is a fixed length, and any other letter differs from sample to sample."""
    layout = rng.choice(layouts)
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


def random_samples(rng, names, kind):
    """The kinds are "ragged", "single", "equal", and "ones" and "empty" for some lengths of 1 or 0."""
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
