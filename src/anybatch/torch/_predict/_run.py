"""`predict`: reading a window of samples, planning it, running it, and giving the results in order."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from math import prod
from typing import Any, Literal, overload

import torch
from torch import Tensor
from tqdm.auto import tqdm

from anybatch._errors import BatchWarning
from anybatch._loader import BatchSampler
from anybatch._models import Select, evaluating, read_inputs
from anybatch._plan._options import whole
from anybatch._sizes import PROGRESS_DELAY
from anybatch.torch._exact._nested import flatten, map_nested, walk
from anybatch.torch._predict._detection import Detector, is_detector
from anybatch.torch._predict._fixes import choose_inputs
from anybatch.torch._predict._plain import Item, Plain, device_of
from anybatch.torch._predict._race import Race
from anybatch.torch._predict._subclasses import find_subclass, move
from anybatch.torch._training._memory import is_out_of_memory

_WINDOW_SAMPLES, _WINDOW_BYTES = 1024, 1 << 30
_WORTH_RECORDING = 32
"""Recording a model costs as much as 5 to 15 samples, which batches of fewer than these would not earn back."""
_ROUTES = ("fastest", "batched")


@overload
def predict(model: Any, samples: Any, *, lazy: Literal[False] = False, **options: Any) -> list[Any]: ...
@overload
def predict(model: Any, samples: Any, *, lazy: Literal[True], **options: Any) -> Iterator[Any]: ...
def predict(  # type: ignore[misc]
    model: Any,
    samples: Any,
    *,
    batch_size: int = 16,
    budget: float | None = None,
    inputs: Select = None,
    lazy: bool = False,
    route: str = "fastest",
    device: torch.device | str | None = None,
    buffer_size: int | None = None,
    progress: bool = True,
) -> list[Any] | Iterator[Any]:
    """Each sample's output, in order: `model(sample[None])` less the batch axis, but computed in batches.

    The model runs in evaluation mode without gradients, and is left as it was. Results are on their sample's
    device. For a torchvision detector, each result is `model([image])[0]`. Tensors that carry more than
    their values, such as MONAI's `MetaTensor`, run one at a time and keep it.

    Args:
        model: A module, or a function of a batch. Given `exact(model)`, calls share its recordings.
        samples: A dataset or any iterable. Each is a tensor or array with no batch axis, or a tuple or dict
            of the model's arguments.
        batch_size: The most samples in a batch. One that runs out of memory is halved.
        budget: The most elements in a batch's padded inputs. A larger sample runs alone.
        inputs: The path of the model's input within a sample, such as `0` or `"image"`, or a function that gives it.
        lazy: Return an iterator, which holds only one buffer of samples and results, rather than a list.
        route: `"fastest"` times batches against single samples as it goes, and takes what is faster.
            `"batched"` always runs the planned batches, so that rounding is the same in every run.
        device: Where to send the inputs. By default to the model's parameters.
        buffer_size: How many samples to plan together. By default up to 1,024, within about 1 GB.
        progress: Show a bar during a long run.

    Examples:
        >>> import torch
        >>> from anybatch.torch import predict
        >>> model = torch.nn.Conv1d(2, 5, 3, stride=2)
        >>> [tuple(result.shape) for result in predict(model, [torch.ones(2, n) for n in (21, 7, 12)])]
        [(5, 10), (5, 3), (5, 5)]
    """
    if route not in _ROUTES:
        raise ValueError(f"route must be one of {_ROUTES}; got {route!r}.")
    batch_size = whole("batch_size", batch_size, 1)
    if budget is not None and not budget > 0:
        raise ValueError(f"budget must be a positive number of elements; got {budget!r}.")
    buffer_size = None if buffer_size is None else whole("buffer_size", buffer_size, 1)
    place = device_of(model) if device is None else torch.device(device)
    runner = _Runner((Detector if is_detector(model) else Plain)(model, place), batch_size, budget, route)
    total = None
    with suppress(TypeError):
        total = len(samples)
    results = _results(runner, read_inputs(samples, inputs), total, buffer_size, lazy, progress)
    return results if lazy else list(results)


def _results(
    runner: _Runner,
    stream: Iterator[Any],
    total: int | None,
    limit: int | None,
    lazy: bool,
    progress: bool,
) -> Iterator[Any]:
    items = (runner.adapter.prepare(position, sample) for position, sample in enumerate(stream))
    # Until some results are there, nothing says how large they are: a mask for each detection can be 100 MB.
    room = 2 * runner.batch_size if lazy else _WINDOW_SAMPLES
    with tqdm(total=total, desc="Predicting", disable=not progress, delay=PROGRESS_DELAY, leave=False) as bar:
        while window := _window(items, limit or room, None if limit else runner.batch_size):
            with evaluating(runner.adapter.model), torch.no_grad():
                results = runner.run(window, bar.update)
            if lazy:
                each = sum(x.nbytes for x in flatten(results) if isinstance(x, Tensor)) / len(results)
                room = max(runner.batch_size, min(_WINDOW_SAMPLES, int(_WINDOW_BYTES / (each or 1))))
            del window
            results.reverse()
            while results:
                yield results.pop()


def _window(items: Iterator[Item], most: int, least: int | None) -> list[Item]:
    """Up to `most` samples. With `least`, fewer if they are large, but at least that many."""
    window, held = [], 0
    for item in items:
        window.append(item)
        held += sum(tensor.nbytes for tensor in item.tensors)
        if len(window) == most or (least and len(window) >= least and held >= _WINDOW_BYTES):
            break
    return window


class _Runner:
    def __init__(self, adapter: Plain, batch_size: int, budget: float | None, route: str) -> None:
        self.adapter, self.batch_size, self.budget, self.racing = (
            adapter,
            batch_size,
            budget,
            route == "fastest",
        )
        self._races: dict[int, Race] = {}
        self._fits = float("inf")
        """Fewer elements than any batch that ran out of memory."""
        self._ran_alone = False
        self._returned_subclass: type | None = None
        self._reported: set[type] = set()

    def run(self, window: list[Item], advance: Callable[[int], Any]) -> list[Any]:
        outputs: dict[int, Any] = {}
        few = window[-1].position + 1 < _WORTH_RECORDING
        for batch in self._plan(window):
            size = _elements(batch) // len(batch)
            race = self._races.setdefault(size.bit_length() // 2, Race(self.batch_size))
            while batch:
                width = (1 if few else race.next_width()) if self.racing else len(batch)
                subclass = batch[0].subclass or self._returned_subclass
                if subclass is not None:
                    if len(batch) > 1:
                        self._report(subclass)
                    width = 1
                part = batch[: max(1, int(min(width, self._fits / max(_elements(batch[:1]), 1))))]
                known, started = self.adapter.recordings(), time.perf_counter()
                if (found := self._outputs(part)) is not None:
                    seconds = time.perf_counter() - started
                    recorded = not self.adapter.recordings().keys() <= known.keys()
                    race.record(len(part), _elements(part), seconds, recorded=recorded)
                    outputs.update(zip((item.position for item in part), found))
                    batch = batch[len(part) :]
                    advance(len(part))
        return self.adapter.unbatch([outputs[item.position] for item in window])

    def _report(self, subclass: type) -> None:
        if self.racing or subclass in self._reported:
            return
        self._reported.add(subclass)
        message = (
            f"Samples run one at a time, which is slower: a batch cannot keep what each {subclass.__name__} "
            "carries. If only the values matter, use plain tensors:\n  tensor.as_subclass(torch.Tensor)"
        )
        warnings.warn(message, BatchWarning, stacklevel=5)

    def _plan(self, window: list[Item]) -> Iterator[list[Item]]:
        """Batches of similar sizes, each with its largest sample first."""
        kinds: dict[Hashable, list[Item]] = {}
        for item in window:
            kinds.setdefault(item.kind, []).append(item)
        for items in kinds.values():
            columns = zip(*(item.shapes for item in items))
            sizes = {str(at): [shape or (1,) for shape in column] for at, column in enumerate(columns)}
            options: dict[str, Any] = {
                "batch_size": self.batch_size,
                "budget": self.budget,
                "oversize": "alone",
            }
            for rows in BatchSampler(sizes, shuffle=False, world_size=1, **options):
                yield sorted((items[row] for row in rows), key=lambda item: -_elements([item]))

    def _outputs(self, items: list[Item]) -> list[Any] | None:
        """The outputs, each in memory of its own beside its sample. None if fewer must run at once."""
        try:
            if len(items) == 1:
                outputs = [self.adapter.alone(items[0])]
            elif self.racing:
                # What runs per sample inside a batch shows in its time.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", BatchWarning)
                    outputs = self.adapter.together(items)
            else:
                outputs = self.adapter.together(items)
            outputs = [_beside(output, item, len(items) > 1) for output, item in zip(outputs, items)]
        except Exception as error:
            if len(items) == 1:
                raise _named(error, items[0]) from error.__cause__
            if is_out_of_memory(error):
                self._fits = len(items) // 2 * max(_elements(items[:1]), 1)
                return None
            # The sample at fault raises as it would alone. If none does, the fault is the batch's, and is raised.
            for item in items:
                self._outputs([item])
            raise
        if len(items) == 1 and items[0].subclass is None:
            self._ran_alone = True
            self._returned_subclass = self._returned_subclass or find_subclass(outputs)
        elif len(items) > 1 and self._may_hide_subclass(outputs):
            self._outputs(items[:1])
            if self._returned_subclass is not None:
                return None
        if self.racing and self.adapter.device is not None and self.adapter.device.type != "cpu":
            torch.accelerator.synchronize(self.adapter.device)
        return outputs

    def _may_hide_subclass(self, outputs: list[Any]) -> bool:
        """Whether to look at one sample's own output, since `exact` returns a model's subclass incompletely.

        A model cannot make one without a fallback. It can also inherit one from a buffer, and that shows.
        """
        if find_subclass(outputs) is not None:
            return True
        return self.adapter.fell_back() and not self._ran_alone


def _elements(items: list[Item]) -> int:
    return sum(prod(shape) for item in items for shape in item.shapes)


def _beside(output: Any, item: Item, copy: bool) -> Any:
    device = item.tensors[0].device
    return map_nested(lambda x: move(x, device, copy=copy) if isinstance(x, Tensor) else x, output)


def _named(error: Exception, item: Item) -> Exception:
    """The model's own error, with the sample's position at the start of its message."""
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in item.tensors)
    text = f"Sample {item.position}, of shape {shapes}, fails in the model, as it would alone:\n  {error}"
    if not isinstance(item.value, Tensor):
        paths = [path for path, leaf in walk(item.value) if isinstance(leaf, Tensor)]
        arrays = [path for path, tensor in zip(paths, item.tensors) if tensor.ndim]
        text += (
            "\nIf only a part of each sample is for the model, give its path, or a function that picks it:\n"
        )
        text += choose_inputs(arrays or paths)
    error.args = (text, *error.args[1:])
    return error
