"""Running one window of samples: which share a batch, how many run at once, and why some run alone."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anybatch._errors import BatchWarning, some
from anybatch._loader import BatchSampler
from anybatch._paths import Path, spell
from anybatch.torch._exact import close_objects, map_nested, open_objects, rates_of
from anybatch.torch._predict._axes import Axes
from anybatch.torch._predict._fixes import name_sample
from anybatch.torch._predict._forecast import Forecast
from anybatch.torch._predict._items import Item, Kind, count_bytes, count_elements
from anybatch.torch._predict._plain import Plain
from anybatch.torch._predict._report import PredictReport, count_run
from anybatch.torch._predict._subclasses import move
from anybatch.torch._training._memory import is_out_of_memory

_USER_FRAME = 5
"""How far up the stack a warning finds the caller of `predict`."""


class WindowRunner:
    """What is learned about speed and memory in one window serves the next."""

    def __init__(self, adapter: Plain, batch_size: int, budget: float | None, *, chooses: bool) -> None:
        self.adapter = adapter
        self.batch_size = batch_size
        self.report = PredictReport()
        self._budget = budget
        self._chooses = chooses
        self._forecast = Forecast(rates_of(adapter.device or torch.device("cpu")))
        self._refusal: str | None = None
        """Why a batch has failed whose samples each ran alone."""
        self._fits = float("inf")
        """Fewer elements than any batch that ran out of memory."""
        self._model_has_run = False
        self._warned: set[Hashable] = set()

    def run(self, window: list[Item], advance: Callable[[int], Any]) -> list[Any]:
        """The results, in order."""
        try:
            results = self._run(window, advance)
        except Exception as error:
            if self._model_has_run or is_out_of_memory(error) or not self.adapter.reader.ignore_signature():
                raise
            window = [self.adapter.prepare(item.position, item.sample) for item in window]
            try:
                results = self._run(window, advance)
            except Exception:
                if self._model_has_run:
                    raise
                raise error from error.__cause__
        self.report.left_out = tuple(self.adapter.reader.left_out)
        self._warn_of_subclasses(window)
        self._warn_of_fields(window)
        return results

    def _run(self, window: list[Item], advance: Callable[[int], Any]) -> list[Any]:
        results: dict[int, Any] = {}
        groups = _by_kind(window)
        differing = _differing_fields(list(groups))
        for kind, items in groups.items():
            why_alone = self._why_all_alone(items, differing[kind], len(window))
            for batch in self._plan(items):
                for part, found in self._run_batch(batch, why_alone):
                    results.update(zip((item.position for item in part), found))
                    advance(len(part))
        return [results[item.position] for item in window]

    def _why_all_alone(self, items: list[Item], fields: Sequence[Path], in_window: int) -> str | None:
        """Why no two samples of a kind will share a batch, if that is so."""
        subclass = items[0].kind.subclass
        if self.batch_size == 1:
            return "batch_size is 1"
        if subclass is not None:
            return f"a batch cannot keep what each {subclass.__name__} carries"
        if len(items) == 1 and fields:
            return f"no other sample has the same {_names(fields)}"
        if len(items) == 1 and in_window > 1:
            return "no other sample has the same fields, ranks and dtypes"
        return None

    def _plan(self, items: list[Item]) -> Iterator[list[Item]]:
        """Batches of similar sizes, each with its largest sample first."""
        if len(items) == 1:
            yield items
            return
        sizes = {}
        for index, column in enumerate(zip(*(item.shapes for item in items))):
            sizes[str(index)] = [shape or (1,) for shape in column]
        sampler = BatchSampler(
            sizes,
            batch_size=self.batch_size,
            budget=self._budget,
            oversize="alone",
            shuffle=False,
            world_size=1,
        )
        for rows in sampler:
            yield sorted((items[row] for row in rows), key=lambda item: -count_elements([item]))

    def _run_batch(self, batch: list[Item], why_alone: str | None) -> Iterator[tuple[list[Item], list[Any]]]:
        """Run a planned batch, whole or in parts. Gives each part with its results."""
        while batch:
            width, reason = self._width(batch, why_alone)
            part = batch[:width]
            results = self._results(part)
            if results is None:
                continue
            if (estimate := self.adapter.take_estimate()) is not None:
                self._forecast.learn(
                    part, estimate, count_bytes(results), fell_back=bool(self.adapter.fallbacks())
                )
            if len(part) == 1:
                count_run(self.report, 1, [reason])
            else:
                count_run(self.report, len(part), self.adapter.fallbacks())
            batch = batch[len(part) :]
            yield part, results

    def _width(self, batch: list[Item], why_alone: str | None) -> tuple[int, str]:
        """How many samples to run next, and the reason to give if that is one."""
        why_alone = why_alone or self._refusal
        if why_alone is not None:
            return 1, why_alone
        width = len(batch)
        if self._chooses and width > 1:
            width = self._forecast.width(batch)
            if width == 1:
                return 1, "a batch would be no faster"
        room = self._fits / max(count_elements(batch[:1]), 1)
        if room < 2:
            return 1, "a batch ran out of memory"
        reason = "left over when the batches were made"
        if self._budget is not None:
            reason = "left over when the batches were made, or too large to share the budget"
        return int(min(width, room)), reason

    def _results(self, items: list[Item]) -> list[Any] | None:
        """The results, each in memory of its own beside its sample. None if fewer must run at once."""
        outputs = [self._alone(items[0])] if len(items) == 1 else self._together(items)
        if outputs is None:
            return None
        self._model_has_run = True
        results = []
        for item, (output, axes) in zip(items, outputs):
            result = self.adapter.unbatch(item, output, axes)
            results.append(_beside(result, item, copy=len(items) > 1))
        return results

    def _alone(self, item: Item) -> tuple[Any, Axes | None]:
        return self.adapter.track(item) or (self._call(item), None)

    def _call(self, item: Item) -> Any:
        try:
            return self.adapter.call(item)
        except Exception as error:
            _, kwargs = self.adapter.reader.arguments(item.value)
            name_sample(error, item, as_keywords=bool(kwargs))
            raise

    def _together(self, items: list[Item]) -> Sequence[tuple[Any, Axes | None]] | None:
        try:
            if not self._chooses:
                return self.adapter.together(items)
            # What runs per sample inside a batch counts in the forecast.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", BatchWarning)
                return self.adapter.together(items)
        except Exception as error:
            if is_out_of_memory(error):
                self._fits = len(items) // 2 * max(count_elements(items[:1]), 1)
                return None
            failure = error
        # The sample at fault raises as it would alone. If none does, the fault is the batch's.
        for item in items:
            self._call(item)
            self._model_has_run = True
        if not self._chooses or self.adapter.is_strict:
            raise failure
        self._refusal = f"a batch failed: {failure!r:.200}"
        return None

    def _warn_of_subclasses(self, window: list[Item]) -> None:
        if self._chooses or self.batch_size == 1:
            return
        for kind, items in _by_kind(window).items():
            if kind.subclass is None or len(items) == 1 or kind.subclass in self._warned:
                continue
            self._warned.add(kind.subclass)
            message = (
                "Samples run one at a time, which is slower: a batch cannot keep what each "
                f"{kind.subclass.__name__} carries. If only the values matter, use plain tensors:\n"
                "  tensor.as_subclass(torch.Tensor)"
            )
            warnings.warn(message, BatchWarning, stacklevel=_USER_FRAME)

    def _warn_of_fields(self, window: list[Item]) -> None:
        """Warn, once, if values other than tensors keep most samples out of any batch."""
        if self.batch_size == 1 or "fields" in self._warned:
            return
        groups = _by_kind(window)
        differing = _differing_fields(list(groups))
        fields: dict[Path, None] = {}
        positions = []
        for kind, items in groups.items():
            if len(items) == 1 and kind.subclass is None and differing[kind]:
                positions.append(items[0].position)
                fields.update(dict.fromkeys(differing[kind]))
        if 2 * len(positions) <= len(window):
            return
        self._warned.add("fields")
        message = (
            f"Samples {some(positions)} run one at a time, which is slower: they differ in {_names(list(fields))}, "
            "and only tensors can differ within a batch. Give a number that is a sample's own as a tensor. "
            f"If the model does not need them, leave them out:\n  inputs={_leaving_out(window[0].value, list(fields))}"
        )
        warnings.warn(message, BatchWarning, stacklevel=_USER_FRAME)


def _by_kind(window: list[Item]) -> dict[Kind, list[Item]]:
    groups: dict[Kind, list[Item]] = {}
    for item in window:
        groups.setdefault(item.kind, []).append(item)
    return groups


def _differing_fields(kinds: list[Kind]) -> dict[Kind, tuple[Path, ...]]:
    """For each kind, the top-level fields that set it apart from others with the same tensors."""
    families: dict[Hashable, list[Kind]] = {}
    for kind in kinds:
        families.setdefault(kind._replace(constants=()), []).append(kind)
    differing: dict[Kind, tuple[Path, ...]] = {}
    for family in families.values():
        common = set(family[0].constants)
        for kind in family:
            common.intersection_update(kind.constants)
        fields: dict[Path, None] = {}
        for kind in family:
            fields.update((path[:1], None) for path, value in kind.constants if (path, value) not in common)
        differing.update(dict.fromkeys(family, tuple(fields)))
    return differing


def _names(fields: Sequence[Path]) -> str:
    return some([repr(spell(field)) for field in fields])


def _leaving_out(value: Any, fields: Sequence[Path]) -> str:
    """The source of a function that gives a sample without these fields."""
    if not isinstance(value, dict):
        return "FUNCTION_THAT_PICKS_THE_REST"
    keys = [field[0] for field in fields]
    return f"lambda sample: {{key: sample[key] for key in sample if key not in {keys!r}}}"


def _beside(result: Any, item: Item, *, copy: bool) -> Any:
    """The result on its sample's device. A copy keeps it from holding on to the whole batch."""
    device = item.tensors[0].device

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return move(leaf, device, copy=copy)
        return leaf

    return close_objects(map_nested(moved, open_objects(result)))
