"""The experiments that find whether a padded batch changes a model's results, where, and why.

First the batch is compared with each sample alone. If they differ, the worst sample runs again in several ways, and
the first experiment that shows a difference names the cause:

    the sample alone, twice                                      "random"
    the sample padded in a batch of one, which is right          "batch"
    the sample with some more padding, and with still more       "amount"
    the sample with the fill, and with noise in its padding      "content"

The last two are judged at the first array inside the model that differs, since later layers mix both causes.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from anybatch._backends import FRAMEWORKS
from anybatch._check_padding._batches import Fill, PaddedSamples
from anybatch._check_padding._comparison import ArraySnapshot, arrays_in, real_part, relative_error, row_of
from anybatch._check_padding._report import CAUSES, Leak
from anybatch._core import BatchError, Tree, format_path

DEFAULT_LIMIT = 8
"""How many samples are checked by default."""
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 2e-2


class ArrayLocation(NamedTuple):
    """Names an array that a run computes, in the same way in every run."""

    module: str | None
    """The name of the module that it belongs to. None for an output of the model."""
    label: str
    """What the report calls it."""
    detail: Hashable
    """What tells it from other arrays with that label."""


ArrayVisitor = Callable[[ArrayLocation, Any], None]
"""Is shown each array that a run computes."""
ModelRun = Callable[[Tree, ArrayVisitor | None], Tree]
"""Calls the model on a batch and gives its output. A visitor is shown the arrays between the layers, in order."""


class _Difference(NamedTuple):
    """How far one array of one sample is from that of the sample alone."""

    is_leak: bool
    error: float
    row: int
    location: ArrayLocation


class PaddingCheck:
    """One check of one model. The options are those of `check_padding`."""

    def __init__(
        self,
        run: ModelRun,
        samples: Iterator[Tree],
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
        self._run = run
        self._tolerance = tolerance
        self._samples = PaddedSamples(list(islice(samples, limit)), fill, framework)

    def report(self, advice: str | Callable[[], str]) -> Leak:
        """`advice` ends the text about a leak. A function gives it once the model has run."""
        count = len(self._samples)
        alone = [self._outputs(self._samples.alone(row)) for row in range(count)]
        differences = self._compare_batch(alone)
        worst = max(differences, key=_severity)
        if not worst.is_leak:
            text = f"Padding does not change the outputs of these {count} samples (largest error {worst.error:.1e})."
            return Leak(True, worst.error, worst.row, _text=text)

        leaking_rows = [difference.row for difference in differences if difference.is_leak]
        cause, first = self._diagnose(worst, alone[worst.row], leaking_rows)
        lines = [
            f"A padded batch changes the outputs of {len(leaking_rows)} of {count} samples.",
            f"  Worst: sample {worst.row}, {self._samples.describe(worst.row)}: "
            f"{worst.location.label} is off by {worst.error:.2g} of its scale.",
        ]
        module = None
        module_error = None
        if first is not None:
            module = first.location.module
            module_error = first.error
            lines.append(f"  First difference: {first.location.label}, by {first.error:.2g} of its scale.")
        lines.append(f"  Cause: {CAUSES[cause]}")
        if cause in ("content", "amount"):
            lines.append(advice() if callable(advice) else advice)
        return Leak(False, worst.error, worst.row, cause, module, module_error, "\n".join(lines))

    def _compare_batch(self, alone: list[dict[ArrayLocation, ArraySnapshot]]) -> list[_Difference]:
        """For each sample, its worst output in the padded batch of all."""
        count = len(alone)
        batch = self._outputs(self._samples.padded(range(count)))
        if not batch:
            raise BatchError("The model returned no array, so there is nothing to compare.")
        differences = []
        for row, expected in enumerate(alone):
            found = {}
            for location, array in batch.items():
                own = row_of(array, expected.get(location), row, count)
                if own is None:
                    # An output has no plain batch axis, so all are taken from a padded batch of one.
                    found = self._outputs(self._samples.padded([row]))
                    break
                found[location] = own
            differences.append(self._worst(row, expected, found))
        return differences

    def _diagnose(
        self, worst: _Difference, expected: Mapping[ArrayLocation, ArraySnapshot], leaking_rows: list[int]
    ) -> tuple[str, _Difference | None]:
        """The cause, and the first array inside the model that differs, if the framework shows those."""
        samples = self._samples
        row = worst.row
        if self._worst(row, expected, self._outputs(samples.alone(row))).is_leak:
            return "random", self._first_difference([row], samples.alone)
        if not self._worst(row, expected, self._outputs(samples.padded([row]))).is_leak:
            everyone = range(len(samples))
            return "batch", self._first_difference([row], lambda _: samples.padded(everyone), len(samples))
        first = self._first_difference(leaking_rows, lambda own: samples.padded([own]))
        return self._amount_or_content(first or worst), first

    def _first_difference(
        self, rows: list[int], batch_for: Callable[[int], Tree], count: int = 1
    ) -> _Difference | None:
        """The earliest array inside the model that differs for any of these samples, in batches of `count`."""
        found: list[tuple[int, _Difference]] = []
        for row in rows:
            expected = self._intermediates(self._samples.alone(row))
            if not expected:
                return None
            order = {location: index for index, location in enumerate(expected)}
            difference = self._first_in_run(row, expected, batch_for(row), count)
            if difference is not None:
                found.append((order[difference.location], difference))
        if not found:
            return None
        _, first = min(found, key=lambda entry: (entry[0], -entry[1].error))
        return first

    def _first_in_run(
        self, row: int, expected: dict[ArrayLocation, ArraySnapshot], batch: Tree, count: int
    ) -> _Difference | None:
        """Compare each array as the model computes it, and drop it from `expected`, so that only one run is held."""
        first = None

        def compare(location: ArrayLocation, array: object) -> None:
            nonlocal first
            alone = expected.pop(location, None)
            if alone is None:
                return
            whole = ArraySnapshot.of(array)
            padded = whole if count == 1 else row_of(whole, alone, row, count)
            if padded is None:
                return
            difference = self._difference(row, location, alone, padded)
            if difference.is_leak:
                first = difference
                expected.clear()

        self._run(batch, compare)
        return first

    def _amount_or_content(self, leak: _Difference) -> str:
        row = leak.row
        location = leak.location
        alone = self._array_at(location, self._samples.alone(row))

        def padded(*, margins: int = 0, odd: bool = False, noise: bool = False) -> ArraySnapshot:
            return self._array_at(
                location, self._samples.padded([row], margins=margins, odd=odd, noise=noise)
            )

        def differ(one: ArraySnapshot, other: ArraySnapshot) -> bool:
            one = one._replace(values=real_part(alone.values, one.values))
            other = other._replace(values=real_part(alone.values, other.values))
            return self._difference(row, location, one, other).is_leak

        # Two generous margins, since a kernel reaches over a thin one. A model may refuse odd or larger sizes.
        for margins, odd in ((1, True), (1, False), (0, True)):
            with suppress(Exception):
                if differ(padded(margins=margins), padded(margins=2 * margins, odd=odd)):
                    return "amount"
                break
        with_fill = padded()
        has_turned_infinite = np.isfinite(alone.values).all() and not np.isfinite(with_fill.values).all()
        if has_turned_infinite or differ(with_fill, padded(noise=True)):
            return "content"
        return "amount"

    def _outputs(self, batch: Tree) -> dict[ArrayLocation, ArraySnapshot]:
        outputs = {}
        for path, array in arrays_in(self._run(batch, None)):
            label = f"output {format_path(path)!r}" if path else "the output"
            outputs[ArrayLocation(None, label, path)] = ArraySnapshot.of(array)
        return outputs

    def _intermediates(
        self, batch: Tree, only: ArrayLocation | None = None
    ) -> dict[ArrayLocation, ArraySnapshot]:
        """The arrays between the model's layers, in the order in which it computes them."""
        arrays = {}

        def keep(location: ArrayLocation, array: object) -> None:
            if only is None or location == only:
                arrays[location] = ArraySnapshot.of(array)

        self._run(batch, keep)
        return arrays

    def _array_at(self, location: ArrayLocation, batch: Tree) -> ArraySnapshot:
        if location.module is None:
            return self._outputs(batch)[location]
        return self._intermediates(batch, only=location)[location]

    def _worst(
        self,
        row: int,
        expected: Mapping[ArrayLocation, ArraySnapshot],
        found: Mapping[ArrayLocation, ArraySnapshot],
    ) -> _Difference:
        differences = []
        for location, alone in expected.items():
            differences.append(self._difference(row, location, alone, found.get(location)))
        return max(differences, key=_severity)

    def _difference(
        self, row: int, location: ArrayLocation, alone: ArraySnapshot, padded: ArraySnapshot | None
    ) -> _Difference:
        error = math.inf
        if padded is not None:
            error = relative_error(alone.values, real_part(alone.values, padded.values))
        tolerance = self._tolerance
        if tolerance is None:
            tolerance = _HALF_TOLERANCE if alone.is_half else _TOLERANCE
        return _Difference(error > tolerance, error, row, location)


def _severity(difference: _Difference) -> tuple[bool, float]:
    """Tolerances differ by dtype, so the largest error need not be a leak."""
    return difference.is_leak, difference.error
