"""Running one buffer of samples in PyTorch, where a cost model says whether a batch is faster than plain calls."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from anybatch._core import BatchWarning, Tree, evaluating
from anybatch._exact import prediction
from anybatch.torch._exact import close_objects, map_nested, open_objects, rates_of
from anybatch.torch._out_of_memory import is_out_of_memory
from anybatch.torch._predict._adapter import ModelAdapter
from anybatch.torch._predict._fixes import name_sample
from anybatch.torch._predict._forecast import BatchForecast
from anybatch.torch._predict._items import Item, count_bytes
from anybatch.torch._predict._subclasses import move_tensor


class TorchRunner(prediction.WindowRunner):
    """With `chooses`, a forecast decides for each planned batch. It carries over from one buffer to the next."""

    def __init__(
        self, adapter: ModelAdapter, batch_size: int, budget: float | None, *, chooses: bool
    ) -> None:
        super().__init__(adapter.reader, batch_size, budget, strict=not chooses or adapter.is_strict)
        self._adapter = adapter
        self._chooses = chooses
        self._forecast = BatchForecast(rates_of(adapter.device or torch.device("cpu")))
        self._warned_of: set[type] = set()

    def prepare(self, position: int, sample: Tree) -> Item:
        return self._adapter.prepare(position, sample)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with evaluating(self._adapter.model), torch.no_grad():
            yield

    def count_bytes(self, values: Tree) -> int:
        return count_bytes(values)

    def is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def _faster_width(self, batch: list[Item]) -> int:
        if self._chooses:
            return self._forecast.width(batch)
        return len(batch)

    def _has_run(self, items: list[Item], results: list[Tree]) -> None:
        estimate = self._adapter.take_estimate()
        if estimate is not None:
            self._forecast.update(items, estimate, count_bytes(results), fell_back=bool(self._fallbacks()))

    def _fallbacks(self) -> Sequence[str]:
        return self._adapter.fallbacks()

    def _alone(self, item: Item) -> prediction.SampleOutput:
        return self._adapter.track(item) or (self._call(item), None)

    def _call(self, item: Item) -> Tree:
        try:
            return self._adapter.call(item)
        except Exception as error:
            _, kwargs = self._adapter.reader.arguments(item.value)
            name_sample(error, item, as_keywords=bool(kwargs))
            raise

    def _batched(self, items: list[Item]) -> Sequence[prediction.SampleOutput]:
        if not self._chooses:
            return self._adapter.run_batch(items)
        # What runs per sample inside a batch counts in the forecast.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BatchWarning)
            return self._adapter.run_batch(items)

    def _result(self, item: Item, output: prediction.SampleOutput, *, was_batched: bool) -> Tree:
        return _on_sample_device(self._adapter.unbatch(item, *output), item, copy=was_batched)

    def _warnings(self, window: list[Item]) -> Iterator[str]:
        yield from self._warnings_of_subclasses(window)
        yield from super()._warnings(window)

    def _warnings_of_subclasses(self, window: list[Item]) -> Iterator[str]:
        if self._chooses or self.batch_size == 1:
            return
        for kind, items in prediction.group_by_kind(window).items():
            if kind.subclass is None or len(items) == 1 or kind.subclass in self._warned_of:
                continue
            self._warned_of.add(kind.subclass)
            yield (
                "Samples run one at a time, which is slower: a batch cannot keep what each "
                f"{kind.subclass.__name__} carries. If only the values matter, use plain tensors:\n"
                "  tensor.as_subclass(torch.Tensor)"
            )


def _on_sample_device(result: Tree, item: Item, *, copy: bool) -> Tree:
    """The result on its sample's device. A copy keeps it from holding on to the whole batch."""
    device = item.tensors[0].device

    def moved(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return move_tensor(leaf, device, copy=copy)
        return leaf

    return close_objects(map_nested(moved, open_objects(result)))
