"""The batches that `check_padding` runs: some of its samples, with more, less or other padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anybatch._backends import backend_of, get_backend
from anybatch._check_padding._comparison import ArraySnapshot
from anybatch._core import (
    Array,
    BatchError,
    Path,
    Tree,
    cast_exactly,
    format_path,
    is_number,
    is_raw_dtype,
    leaves,
    map_leaves,
    no_such_path,
    parse_path,
)

Fill = float | Mapping[Any, float]
"""What to pad with: a number, or numbers by path."""

_MARGIN = 32
_LENGTH_FOR_A_MARGIN = 256
"""Further padding comes in margins of 32, and 32 more for each 256 of the length. Most strides divide that."""


class PaddedSamples:
    """Some samples of different shapes, from which to make batches."""

    def __init__(self, samples: list[Tree], fill: Fill, framework: str | None) -> None:
        self._samples = samples
        self._framework = framework
        self._arrays = [_arrays_of(sample) for sample in samples]
        _require_equal_ranks(self._arrays)
        self._largest: dict[Path, Array] = {}
        """The shape that each field is padded to."""
        self._ragged: dict[Path, Array] = {}
        """For each axis of each field, whether the samples differ along it."""
        paths = list(self._arrays[0]) if samples else []
        for path in paths:
            shapes = np.array([arrays[path].shape for arrays in self._arrays], int)
            self._largest[path] = shapes.max(0)
            self._ragged[path] = shapes.min(0) < shapes.max(0)
        ragged_paths = [path for path in paths if self._ragged[path].any()]
        if not ragged_paths:
            raise BatchError(
                f"Nothing would be padded: the {len(samples)} samples read have no arrays of different shapes.\n"
                "Give samples of at least two sizes, or read more: limit=64"
            )
        self._main = max(ragged_paths, key=lambda path: self._largest[path].prod())
        """The largest field that is padded."""
        self._fills = _fills_by_path(fill, paths)

    def __len__(self) -> int:
        return len(self._samples)

    def alone(self, row: int) -> Tree:
        """One sample as a batch of one, without padding."""
        shapes = {path: array.shape for path, array in self._arrays[row].items()}
        return self._batch([row], shapes, noise=False)

    def padded(
        self, rows: Sequence[int], *, margins: int = 0, odd: bool = False, noise: bool = False
    ) -> Tree:
        """These samples, padded to the largest of all.

        Ragged axes get so many further `margins`, and with `odd` one more element. With `noise`, the padding holds
        random values in place of the fill.
        """
        shapes = {}
        for path, largest in self._largest.items():
            extra = margins * _MARGIN * (1 + largest // _LENGTH_FOR_A_MARGIN)
            if odd:
                extra += 1
            shapes[path] = tuple(np.where(self._ragged[path], largest + extra, largest))
        return self._batch(rows, shapes, noise=noise)

    def describe(self, row: int) -> str:
        """How a sample is padded, for the report."""
        parts = []
        for path, array in self._arrays[row].items():
            if self._ragged[path].any():
                parts.append(f"{array.shape} padded to {tuple(self._largest[path].tolist())}")
        return " and ".join(parts)

    def _batch(self, rows: Sequence[int], shapes: Mapping[Path, tuple[int, ...]], *, noise: bool) -> Tree:
        def field(path: Path, value: object) -> object:
            if path not in shapes:
                return value
            arrays = [self._arrays[row][path] for row in rows]
            batch = self._pad(path, arrays, shapes[path], noise)
            return self._for_the_model(batch, arrays[0].dtype.name, value)

        return map_leaves(field, self._samples[rows[0]])

    def _pad(self, path: Path, arrays: list[Array], shape: tuple[int, ...], noise: bool) -> Array:
        first = arrays[0]
        fill = cast_exactly(np.array(self._fills[path]), first.dtype.name)
        if not shape:
            return np.stack(arrays)
        batch = np.full((len(arrays), *shape), fill)
        # An input that is constant, beside a larger one, is a mask: noise in it would unmask the padding.
        if noise and first.size and (path == self._main or first.min() < first.max()):
            batch[...] = _noise(first, batch.shape)
        for row, array in zip(batch, arrays):
            row[tuple(map(slice, array.shape))] = array
        return batch

    def _for_the_model(self, batch: Array, dtype: str, like: Any) -> object:
        """The batch in the model's framework. If `like`, a sample's field, is an array, it gives dtype and device."""
        own = backend_of(like)
        if own is None:
            own = get_backend("numpy")

        else:
            dtype = own.dtype_name(like)
        target = get_backend(self._framework) if self._framework else own
        if is_raw_dtype(dtype):
            batch = cast_exactly(batch, dtype)
        converted = target.from_numpy(batch, dtype)
        if target is own and own.is_native([like]):
            return target.to_device_of(converted, like)
        return converted


def _arrays_of(sample: Tree) -> dict[Path, Array]:
    """The fields that are arrays, numbers or lists of numbers."""
    arrays = {}
    for path, value in leaves(sample):
        if backend_of(value):
            arrays[path] = ArraySnapshot.of(value).values
        elif is_number(value) or isinstance(value, list):
            array = np.array(value)
            if array.dtype.kind == "f":
                arrays[path] = array.astype("float32")
            elif array.dtype.kind in "biu":
                arrays[path] = array
    return arrays


def _require_equal_ranks(samples: list[dict[Path, Array]]) -> None:
    def ranks(arrays: dict[Path, Array]) -> dict[object, int]:
        return {format_path(path): array.ndim for path, array in arrays.items()}

    for position, arrays in enumerate(samples):
        first = ranks(samples[0])
        if ranks(arrays) != first:
            raise BatchError(
                f"Samples 0 and {position} make no batch: their arrays' ranks are {first} and {ranks(arrays)}."
            )


def _fills_by_path(fill: Fill, paths: list[Path]) -> dict[Path, float]:
    if not isinstance(fill, Mapping):
        return dict.fromkeys(paths, fill)
    fills: dict[Path, float] = dict.fromkeys(paths, 0)
    for key, value in fill.items():
        path = parse_path(key)
        if path not in fills:
            raise no_such_path(path, paths)
        fills[path] = value
    return fills


def _noise(array: Array, shape: tuple[int, ...]) -> Array:
    """Other content for the padding: the sample's own integers, or floats well beyond its range."""
    rng = np.random.default_rng(0)
    if array.dtype.kind in "fc":
        scale = np.abs(array[np.isfinite(array)]).max(initial=0)
        return rng.uniform(-2, 2, shape) * (scale or 1)
    return np.asarray(rng.choice(array.reshape(-1), shape))
