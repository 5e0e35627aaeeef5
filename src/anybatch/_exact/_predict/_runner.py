"""Running one window of samples: which share a batch, how many run at once, and why some run alone.

A batch can fail for three reasons, and each has its answer:

    it runs out of memory           half as many samples run at once, from then on
    the model rejects a sample      each sample runs alone, and that one raises the model's own error
    every sample runs alone         all later samples run alone, or `strict` raises

If the very first call fails, the model's signature may have been misread. The window then runs once more, with every
field given to the model.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from anybatch._core import BatchWarning, Path, Tree
from anybatch._exact._predict._axes import Axes
from anybatch._exact._predict._items import PreparedSample, count_elements, size_table
from anybatch._exact._predict._kinds import differing_fields, field_names, group_by_kind, warning_of_fields
from anybatch._exact._predict._report import PredictReport, count_run
from anybatch._exact._predict._signature import SignatureReader
from anybatch._loader import BatchSampler
from anybatch._plan import check_integer

SampleOutput = tuple[Tree, Axes | None]
"""What the model gives for a sample as a batch of one, and where its batch axes are, if that is known."""

_USER_FRAME = 5
"""How far up the stack a warning finds the caller of `predict`."""


class WindowRunner(ABC):
    """Runs the windows of one call of `predict`. A framework's subclass says how samples run."""

    def __init__(
        self, reader: SignatureReader, batch_size: int, budget: float | None, *, strict: bool
    ) -> None:
        self.batch_size = check_integer("batch_size", batch_size, 1)
        if budget is not None and not budget > 0:
            raise ValueError(f"budget must be a positive number of elements; got {budget!r}.")
        self.report = PredictReport()
        self._reader = reader
        self._budget = budget
        self._strict = strict
        self._batch_failure: str | None = None
        """Why a batch has failed whose samples each ran alone."""
        self._fits = float("inf")
        """Fewer elements than any batch that ran out of memory."""
        self._model_has_run = False
        self._warned_of_fields = False

    @abstractmethod
    def prepare(self, position: int, sample: Tree) -> PreparedSample:
        """A sample as the model will get it, with its kind and its shapes."""

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[object]:
        """The context in which a window runs."""

    @abstractmethod
    def count_bytes(self, values: Tree) -> int:
        """Of the tensors among them."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    @abstractmethod
    def _call(self, item: PreparedSample) -> Tree:
        """A plain call of the model on a batch of one. Its error names the sample."""

    @abstractmethod
    def _alone(self, item: PreparedSample) -> SampleOutput:
        """Run one sample as a batch of one."""

    @abstractmethod
    def _batched(self, items: list[PreparedSample]) -> Sequence[SampleOutput]:
        """Run two or more samples as one batch, and give the output of each."""

    @abstractmethod
    def _result(self, item: PreparedSample, output: SampleOutput, *, was_batched: bool) -> Tree:
        """What `predict` gives for a sample. It holds on to no batch."""

    @abstractmethod
    def _fallbacks(self) -> Sequence[str]:
        """What `exact` ran one sample at a time in the last batch."""

    def _faster_width(self, batch: list[PreparedSample]) -> int:
        """How many samples of a planned batch are worth running together."""
        return len(batch)

    def _has_run(self, items: list[PreparedSample], results: list[Tree]) -> None:  # noqa: B027
        """Called after each run of the model."""

    def run(self, window: list[PreparedSample], advance: Callable[[int], object]) -> list[Tree]:
        """The results, in order. `advance(count)` is called whenever so many more samples have run."""
        try:
            results = self._run(window, advance)
        except Exception as error:
            if self._model_has_run or self.is_out_of_memory(error) or not self._reader.ignore_signature():
                raise
            window = [self.prepare(item.position, item.sample) for item in window]
            try:
                results = self._run(window, advance)
            except Exception:
                if self._model_has_run:
                    raise
                raise error from error.__cause__
        self.report.left_out = tuple(self._reader.left_out)
        for message in self._warnings(window):
            warnings.warn(message, BatchWarning, stacklevel=_USER_FRAME)
        return results

    def _run(self, window: list[PreparedSample], advance: Callable[[int], object]) -> list[Tree]:
        results: dict[int, Tree] = {}
        groups = group_by_kind(window)
        differing = differing_fields(list(groups))
        for kind, items in groups.items():
            why_alone = self._why_all_alone(items, differing[kind], len(window))
            for batch in self._plan(items):
                for part, found in self._run_batch(batch, why_alone):
                    for item, result in zip(part, found):
                        results[item.position] = result
                    advance(len(part))
        return [results[item.position] for item in window]

    def _why_all_alone(
        self, items: list[PreparedSample], fields: Sequence[Path], in_window: int
    ) -> str | None:
        """Why no two samples of a kind will share a batch, if that is so."""
        subclass = items[0].kind.subclass
        if self.batch_size == 1:
            return "batch_size is 1"
        if subclass is not None:
            return f"a batch cannot keep what each {subclass.__name__} carries"
        if len(items) == 1 and fields:
            return f"no other sample has the same {field_names(fields)}"
        if len(items) == 1 and in_window > 1:
            return "no other sample has the same fields, ranks and dtypes"
        return None

    def _plan(self, items: list[PreparedSample]) -> Iterator[list[PreparedSample]]:
        """Batches of similar sizes, each with its largest sample first."""
        if len(items) == 1:
            yield items
            return
        sampler = BatchSampler(
            size_table(items),
            batch_size=self.batch_size,
            budget=self._budget,
            oversize="alone",
            shuffle=False,
            world_size=1,
        )
        for rows in sampler:
            yield sorted((items[row] for row in rows), key=lambda item: -count_elements([item]))

    def _run_batch(
        self, batch: list[PreparedSample], why_alone: str | None
    ) -> Iterator[tuple[list[PreparedSample], list[Tree]]]:
        """Run a planned batch, whole or in parts. Gives each part with its results."""
        while batch:
            width, reason = self._width(batch, why_alone)
            part = batch[:width]
            results = self._results(part)
            if results is None:
                continue
            self._has_run(part, results)
            if len(part) == 1:
                count_run(self.report, 1, [reason])
            else:
                count_run(self.report, len(part), self._fallbacks())
            batch = batch[len(part) :]
            yield part, results

    def _width(self, batch: list[PreparedSample], why_alone: str | None) -> tuple[int, str]:
        """How many samples to run next, and the reason to give if that is one."""
        why_alone = why_alone or self._batch_failure
        if why_alone is not None:
            return 1, why_alone
        width = len(batch)
        if width > 1:
            width = self._faster_width(batch)
            if width == 1:
                return 1, "a batch would be no faster"
        room = self._fits / max(count_elements(batch[:1]), 1)
        if room < 2:
            return 1, "a batch ran out of memory"
        reason = "left over when the batches were made"
        if self._budget is not None:
            reason = "left over when the batches were made, or too large to share the budget"
        return int(min(width, room)), reason

    def _results(self, items: list[PreparedSample]) -> list[Tree] | None:
        """The results, or None if fewer samples must run at once."""
        outputs: Sequence[SampleOutput] | None
        if len(items) == 1:
            outputs = [self._alone(items[0])]
        else:
            outputs = self._try_batch(items)
        if outputs is None:
            return None
        self._model_has_run = True
        was_batched = len(items) > 1
        return [self._result(item, output, was_batched=was_batched) for item, output in zip(items, outputs)]

    def _try_batch(self, items: list[PreparedSample]) -> Sequence[SampleOutput] | None:
        try:
            return self._batched(items)
        except Exception as error:
            if self.is_out_of_memory(error):
                self._fits = len(items) // 2 * max(count_elements(items[:1]), 1)
                return None
            failure = error
        # A sample that the model rejects raises as it would alone. If none does, batching is the cause.
        self._try_each(items)
        if self._strict:
            raise failure
        self._batch_failure = f"a batch failed: {failure!r:.200}"
        return None

    def _try_each(self, items: list[PreparedSample]) -> None:
        for item in items:
            self._call(item)
            self._model_has_run = True

    def _warnings(self, window: list[PreparedSample]) -> Iterator[str]:
        if self.batch_size == 1 or self._warned_of_fields:
            return
        message = warning_of_fields(window)
        if message is not None:
            self._warned_of_fields = True
            yield message
