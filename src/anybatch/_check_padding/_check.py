"""Whether padding changes a model's results, in any framework, and what about the padding does it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from anybatch._backends import FRAMEWORKS, Backend, backend_of, get_backend
from anybatch._core import (
    Array,
    BatchError,
    InputSelector,
    Path,
    argument_binder,
    cast_exactly,
    children,
    decode_raw,
    dtype_kind,
    evaluating,
    format_path,
    is_number,
    is_raw_dtype,
    leaves,
    map_leaves,
    no_such_path,
    parse_path,
    read_inputs,
    storage_dtype,
)

CHECKED = 8
Fill = float | Mapping[Any, float]

_CAUSES = {
    "content": "the padding's content. The difference starts with the values there, not with their number.",
    "amount": "the padding's amount. The result moves with the padded size, so no fill mends it.",
    "batch": "the other samples in the batch, not the padding. Something takes statistics over the batch.",
    "random": "not the padding. Two runs of one sample differ, so turn off dropout and other noise.",
}


class Spot(NamedTuple):
    """An array seen during a run: an output of the model if `module` is None."""

    module: str | None
    label: str
    detail: Hashable


Visit = Callable[[Spot, Any], None]
Run = Callable[[Any, Visit | None], Any]
"""Calls the model on a batch and gives its output. With a `Visit`, shows it the arrays inside too, in order."""


@dataclass(frozen=True)
class Leak:
    """What `check_padding` found. Print it, or read its attributes.

    Attributes:
        ok: Whether every output of the padded batch equals that of its sample alone.
        error: The largest difference in an output, as a share of that output's largest magnitude.
        sample: The position of the sample with that difference.
        cause: `"content"` or `"amount"` of the padding; `"batch"`; `"random"`; or None if `ok`.
        module: The name of the first module that differs, `""` for the model's own code, or None if not known.
        module_error: The difference there, measured as `error` is.
    """

    ok: bool
    error: float
    sample: int
    cause: str | None = None
    module: str | None = None
    module_error: float | None = None
    _text: str = ""

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


def check_padding(
    model: Any,
    samples: Any,
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = CHECKED,
    tolerance: float | None = None,
    framework: str | None = None,
) -> Leak:
    """Compare a model's outputs for a padded batch with those for each sample alone.

    Args:
        model: A Paddle, Keras or PyTorch model, which runs in evaluation mode, or any function of a batch.
        samples: A dataset or an iterable. Each is an array, or a tuple or dict of the model's arguments,
            with no batch axis. Their sizes must differ.
        inputs: The path of the model's input within a sample, or a function that gives it.
        fill: What to pad with, at the end of each axis: a number, or numbers by path with 0 for the rest.
        limit: How many of the first samples to use.
        tolerance: The `error` that still counts as equal. By default 1e-4, and 2e-2 in half precision.
        framework: The arrays that the model takes. By default its own framework's, or else the samples'.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> samples = [np.arange(1.0, 4.0), np.arange(1.0, 7.0)]
        >>> ab.check_padding(lambda batch: batch.sum(1), samples).ok
        True
        >>> report = ab.check_padding(lambda batch: batch.mean(1), samples)
        >>> report.error, report.cause
        (0.5, 'amount')
    """
    arguments = argument_binder(model)
    packages = (base.__module__.partition(".")[0] for base in type(model).__mro__)
    # Keras converts arrays itself, and has a base class from whichever framework it runs on.
    framework = framework or next((name for name in packages if name in ("paddle", "torch")), None)

    returned: set[str] = set()

    def run(batch: Any, _: Visit | None) -> Any:
        args, kwargs = arguments(batch)
        output = model(*args, **kwargs)
        for _path, array in arrays_in(output):
            returned.add(getattr(backend_of(array), "name", "numpy"))
        return output

    def advice() -> str:
        # The arrays that a function returns tell which framework it is written in.
        return exact_advice(min(returned - {"numpy"}, default=None), inputs)

    with evaluating(model):
        check = PaddingCheck(run, read_inputs(samples, inputs), fill, limit, tolerance, framework)
        return check.report(advice)


def exact_advice(framework: str | None, inputs: InputSelector, *, has_exact: bool = True) -> str:
    """How to get the results of batch size 1. Without a framework, only batches of equal shapes give them."""
    if framework in (None, "numpy"):
        return (
            "Batch equal shapes only, given the sizes after any resize:\n"
            "  ab.BatchSampler(sizes, batch_size=16, mixing=0)"
        )
    lines = ["Run it exactly:"]
    if has_exact:
        lines.append(f"anybatch.{framework}.exact(model)(batch, sizes)")
    if inputs is None:
        lines.append(f"anybatch.{framework}.predict(model, samples)")
    else:
        given = "THE_SAME_FUNCTION" if callable(inputs) else repr(inputs)
        lines.append(f"anybatch.{framework}.predict(model, samples, inputs={given})")
    return "\n  ".join(lines)


class PaddingCheck:
    """The runs that find a leak and its cause."""

    def __init__(
        self,
        run: Run,
        samples: Iterator[Any],
        fill: Fill,
        limit: int,
        tolerance: float | None,
        framework: str | None,
    ) -> None:
        if limit < 2 or (tolerance is not None and not tolerance >= 0):
            raise ValueError(
                f"limit must be at least 2, and tolerance at least 0; got {limit} and {tolerance}."
            )
        if framework not in (None, *FRAMEWORKS):
            raise ValueError(f"framework must be one of {FRAMEWORKS}; got {framework!r}.")
        self.run, self.tolerance, self.framework = run, tolerance, framework
        self.samples = list(islice(samples, limit))
        self.arrays = [
            {path: a for path, v in leaves(s) if (a := _array(v)) is not None} for s in self.samples
        ]
        ranks = [{format_path(path): array.ndim for path, array in arrays.items()} for arrays in self.arrays]
        for at, found in enumerate(ranks):
            if found != ranks[0]:
                raise BatchError(
                    f"Samples 0 and {at} make no batch: their arrays' ranks are {ranks[0]} and {found}."
                )
        shapes = {
            path: np.array([a[path].shape for a in self.arrays], int) for path in next(iter(self.arrays), ())
        }
        self.largest = {path: table.max(0) for path, table in shapes.items()}
        self.ragged = {path: table.min(0) < table.max(0) for path, table in shapes.items()}
        if not any(axes.any() for axes in self.ragged.values()):
            raise BatchError(
                f"Nothing would be padded: the {len(self.samples)} samples read have no arrays of different shapes.\n"
                "Give samples of at least two sizes, or read more: limit=64"
            )
        given = {parse_path(path): value for path, value in fill.items()} if isinstance(fill, Mapping) else {}
        for path in given.keys() - shapes.keys():
            raise no_such_path(path, list(shapes))
        self.fills = {path: given.get(path, 0) if isinstance(fill, Mapping) else fill for path in shapes}

    def report(self, advice: str | Callable[[], str]) -> Leak:
        """`advice` ends the text about a leak. A function gives it once the model has run."""
        rows = range(len(self.samples))
        alone = [self._outputs(self._batch([row], None)) for row in rows]
        batch = self._outputs(self._batch(rows, 0))
        if not batch:
            raise BatchError("The model returned no array, so there is nothing to compare.")
        found = []
        for row in rows:
            own = {spot: _row(alone[row].get(spot), array, row, len(rows)) for spot, array in batch.items()}
            # An output with no plain batch axis is taken from a padded batch of one.
            whole = any(array is None for array in own.values())
            found.append(self._worst(alone[row], self._outputs(self._batch([row], 0)) if whole else own))
        row = max(rows, key=lambda at: (found[at][0], found[at][1]))
        differs, error, output = found[row]
        if not differs:
            text = f"Padding does not change the outputs of these {len(rows)} samples (largest error {error:.1e})."
            return Leak(True, error, row, _text=text)

        culprits = [at for at in rows if found[at][0]]
        if self._worst(alone[row], self._outputs(self._batch([row], None)))[0]:
            cause, first = "random", self._first([row], lambda at: self._batch([at], None))
        elif not self._worst(alone[row], self._outputs(self._batch([row], 0)))[0]:
            cause, first = "batch", self._first([row], lambda _: self._batch(rows, 0), len(rows))
        else:
            first = self._first(culprits, lambda at: self._batch([at], 0))
            cause = self._cause(*(first[:2] if first else (row, output)))
        shapes = " and ".join(
            f"{a.shape} padded to {tuple(self.largest[p].tolist())}"
            for p, a in self.arrays[row].items()
            if self.ragged[p].any()
        )
        if callable(advice):
            advice = advice()
        lines = [
            f"A padded batch changes the outputs of {len(culprits)} of {len(rows)} samples.",
            f"  Worst: sample {row}, {shapes}: {output.label} is off by {error:.2g} of its scale.",
            f"  First difference: {first[1].label}, by {first[2]:.2g} of its scale." if first else "",
            f"  Cause: {_CAUSES[cause]}",
            advice if cause in ("content", "amount") else "",
        ]
        module, module_error = (first[1].module, first[2]) if first else (None, None)
        return Leak(False, error, row, cause, module, module_error, "\n".join(filter(None, lines)))

    def _first(
        self, rows: list[int], batch: Callable[[int], Any], count: int = 1
    ) -> tuple[int, Spot, float] | None:
        """The earliest array inside the model that differs for any of these samples."""
        found: list[tuple[int, float, int, Spot]] = []
        for row in rows:
            seen: dict[Spot, tuple[int, Any]] = {}
            self.run(self._batch([row], None), lambda s, x: seen.update({s: (len(seen), _Seen.of(x))}))  # noqa: B023
            if not seen:
                return None

            def compare(spot: Spot, value: Any, row: int = row, seen: dict[Spot, Any] = seen) -> None:
                order, alone = seen.pop(spot, (0, None))
                padded = alone and (
                    _Seen.of(value) if count == 1 else _row(alone, _Seen.of(value), row, count)
                )
                if padded and (result := self._worst({spot: alone}, {spot: padded}))[0]:
                    found.append((order, -result[1], row, spot))
                    seen.clear()

            self.run(batch(row), compare)
        _, error, row, spot = min(
            found, key=lambda item: item[:2], default=(0, 0.0, -1, Spot(None, "", None))
        )
        return (row, spot, -error) if found else None

    def _cause(self, row: int, spot: Spot) -> str:
        def look(extra: int | None, *, odd: bool = False, noise: bool = False) -> dict[Spot, _Seen]:
            batch, seen = self._batch([row], extra, odd=odd, noise=noise), {}
            if spot.module is None:
                return {spot: self._outputs(batch)[spot]}
            self.run(batch, lambda s, x: seen.update({s: _Seen.of(x)}) if s == spot else None)
            return seen

        alone = look(None)

        def moves(one: dict[Spot, _Seen], other: dict[Spot, _Seen]) -> bool:
            real = [
                _Seen(_align(alone[spot].values, each[spot].values), each[spot].half) for each in (one, other)
            ]
            return self._worst({spot: real[0]}, {spot: real[1]})[0]

        # Two generous margins, since a kernel reaches over a thin one. A model may refuse odd or larger sizes.
        for extra, odd in ((1, True), (1, False), (0, True)):
            with suppress(Exception):
                if moves(look(extra), look(2 * extra, odd=odd)):
                    return "amount"
                break
        padded = look(0)
        poisoned = np.isfinite(alone[spot].values).all() and not np.isfinite(padded[spot].values).all()
        return "content" if poisoned or moves(padded, look(0, noise=True)) else "amount"

    def _batch(self, rows: Any, extra: int | None, *, odd: bool = False, noise: bool = False) -> Any:
        """These samples as a batch: unpadded if `extra` is None, else padded that many margins past the largest."""
        main = max(self.largest, key=lambda path: self.ragged[path].any() * self.largest[path].prod())

        def build(path: Path, like: Any) -> Any:
            if path not in self.largest:
                return like
            arrays = [self.arrays[row][path] for row in rows]
            largest, margin = self.largest[path], 32 * (1 + self.largest[path] // 256)
            shape = arrays[0].shape if extra is None else largest + self.ragged[path] * (extra * margin + odd)
            own = backend_of(like) or get_backend("numpy")
            dtype = own.dtype_name(like) if backend_of(like) else arrays[0].dtype.name
            batch = np.full(
                (len(arrays), *shape), cast_exactly(np.array(self.fills[path]), arrays[0].dtype.name)
            )
            # An input that is constant, beside a larger one, is a mask: noise in it would unmask the padding.
            if noise and arrays[0].size and (path == main or arrays[0].min() < arrays[0].max()):
                batch[...] = _noise(arrays[0], batch.shape)
            for line, array in zip(batch, arrays) if batch.ndim > 1 else ():
                line[tuple(map(slice, array.shape))] = array
            batch = batch if batch.ndim > 1 else np.stack(arrays)
            target: Backend = get_backend(self.framework) if self.framework else own
            made = target.from_numpy(cast_exactly(batch, dtype) if is_raw_dtype(dtype) else batch, dtype)
            return target.beside(made, like) if target is own and own.is_native([like]) else made

        return map_leaves(build, self.samples[rows[0]])

    def _outputs(self, batch: Any) -> dict[Spot, _Seen]:
        found = arrays_in(self.run(batch, None))
        return {
            Spot(None, f"output {format_path(p)!r}" if p else "the output", p): _Seen.of(x) for p, x in found
        }

    def _worst(self, alone: Mapping[Spot, Any], padded: Mapping[Spot, Any]) -> tuple[bool, float, Spot]:
        """Whether any array differs, and the largest error."""
        results = []
        for spot, seen in alone.items():
            error = (
                _error(seen.values, _align(seen.values, padded[spot].values)) if spot in padded else np.inf
            )
            limit = (2e-2 if seen.half else 1e-4) if self.tolerance is None else self.tolerance
            results.append((error > limit, error, spot))
        return max(results, key=lambda result: result[:2])


class _Seen(NamedTuple):
    values: Array
    half: bool

    @classmethod
    def of(cls, array: Any) -> _Seen:
        backend = backend_of(array)
        assert backend is not None
        dtype = backend.dtype_name(array)
        # A copy, since the next layer may work in place.
        values = np.array(decode_raw(backend.to_numpy(array), dtype))
        return cls(values, dtype_kind(dtype) == "f" and storage_dtype(dtype).itemsize < 4)


def arrays_in(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if backend_of(node):
        yield path, node
    else:
        for key, value in (children(node, lists=True) or {}).items():
            yield from arrays_in(value, (*path, key))


def _array(value: Any) -> Array | None:
    if backend_of(value):
        return _Seen.of(value).values
    if not (is_number(value) or isinstance(value, list)):
        return None
    array = np.array(value)
    return (
        array.astype("float32") if array.dtype.kind == "f" else array if array.dtype.kind in "biu" else None
    )


def _noise(array: Array, shape: tuple[int, ...]) -> Array:
    """Other content for the padding: the sample's own integers, or floats well beyond its range."""
    rng = np.random.default_rng(0)
    if array.dtype.kind in "fc":
        return rng.uniform(-2, 2, shape) * (np.abs(array[np.isfinite(array)]).max(initial=0) or 1)
    return np.asarray(rng.choice(array.reshape(-1), shape))


def _row(alone: _Seen | None, batch: _Seen, row: int, count: int) -> _Seen | None:
    """One sample's part of an array of the batch, if it has an axis of samples."""
    if alone is None or alone.values.ndim != batch.values.ndim:
        return None
    axes = [
        axis for axis, pair in enumerate(zip(alone.values.shape, batch.values.shape)) if pair == (1, count)
    ]
    return _Seen(batch.values.take([row], axes[0]), batch.half) if axes else None


def _align(alone: Array, padded: Array) -> Array:
    """The part of `padded` that stands for `alone`: its first corner, or that of two axes flattened into one."""
    if alone.ndim != padded.ndim:
        return padded
    corner = padded[tuple(map(slice, alone.shape))]
    longer = [axis for axis in range(alone.ndim) if alone.shape[axis] != padded.shape[axis]]
    if len(longer) != 1 or corner.shape != alone.shape or not alone.size or _error(alone, corner) < 1e-6:
        return corner
    (axis,) = longer
    real, full = alone.shape[axis], padded.shape[axis]
    profiles = [np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)[:, :64] for x in (alone, padded)]
    places = (
        (np.arange(real // width)[:, None] * stride + np.arange(width)).reshape(-1)
        for width in _divisors(real)
        for stride in _divisors(full)
        if width < stride and real // width <= full // stride
    )
    best = min(places, key=lambda place: _error(profiles[0], profiles[1][place]), default=None)
    # Another order is believed only if it fits far better, so that a real difference is not made to look smaller.
    if best is not None and _error(alone, other := padded.take(best, axis)) < _error(alone, corner) / 10:
        return np.asarray(other)
    return corner


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _error(alone: Array, other: Array) -> float:
    """The largest difference, as a share of the largest magnitude in `alone`."""
    if alone.shape != other.shape:
        return float("inf")
    alone, other = (x.astype(np.result_type(x, np.float32), copy=False) for x in (alone, other))
    finite = np.isfinite(alone)
    if not np.array_equal(alone[~finite], other[~finite], equal_nan=True):
        return float("inf")
    with np.errstate(invalid="ignore"):
        gap = float(np.abs(alone - other).max(initial=0, where=finite))
    return float("inf") if np.isnan(gap) else gap / (float(np.abs(alone).max(initial=0, where=finite)) or 1)
