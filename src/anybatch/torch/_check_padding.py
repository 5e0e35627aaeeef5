"""`check_padding` for PyTorch, which can also look between the modules."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torch.utils.weak import WeakIdKeyDictionary

from anybatch._check_padding import (
    DEFAULT_LIMIT,
    ArrayLocation,
    ArrayVisitor,
    Fill,
    Leak,
    PaddingCheck,
    arrays_in,
    exact_advice,
)
from anybatch._core import (
    BatchError,
    InputSelector,
    Path,
    Tree,
    evaluating,
    map_leaves,
    owner_of,
    read_inputs,
    uncompiled,
)
from anybatch.torch._edits import version_of
from anybatch.torch._predict import ArgumentReader, as_image, device_of, is_detector


def check_padding(
    model: Any,
    samples: Iterable[Tree] | Dataset[Tree],
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = DEFAULT_LIMIT,
    tolerance: float | None = None,
) -> Leak:
    """Compare a plain padded batch with each sample alone, and name the first module that differs.

    The model runs in evaluation mode, on its own device, and is left as it was. Of a torchvision detector, which pads
    by itself, the backbone is checked.

    Args:
        model: A module, or any function of a batch.
        samples: A dataset or an iterable, as for `predict`. The samples have no batch axis, and must differ in size.
        inputs: The path of the model's input within a sample, or a function that gives it.
        fill: What to pad with, at the end of each axis: a number, or numbers by path with 0 for the rest.
        limit: How many of the first samples to use, 8 by default.
        tolerance: The `error` that still counts as equal. By default 1e-4, and 2e-2 in half precision.

    Returns:
        A `Leak`, whose `ok` is true if the padding changed no output.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from anybatch.torch import check_padding
        >>> model = nn.Sequential(nn.Conv1d(1, 4, 3), nn.AdaptiveAvgPool1d(1))
        >>> report = check_padding(model, [torch.randn(1, 9), torch.randn(1, 30)])
        >>> report.ok, report.module, report.cause
        (False, '1', 'amount')
    """
    model = uncompiled(model)
    advice = exact_advice("torch", inputs, has_exact=not is_detector(model))
    stream = read_inputs(samples, inputs)
    device = device_of(model)
    prefix = ""
    with evaluating(model), torch.no_grad():
        if is_detector(model):
            stream = map(partial(_backbone_input, model.transform), stream)
            model = model.backbone
            prefix = "backbone"
        reader = ArgumentReader(model)
        first_samples = list(islice(stream, max(limit, 0)))

        def to_device(_: Path, leaf: object) -> object:
            return leaf.to(device) if isinstance(leaf, Tensor) else leaf

        def run(batch: Tree, visit: ArrayVisitor | None) -> Tree:
            args, kwargs = reader.arguments(map_leaves(to_device, batch))
            if visit is None:
                return model(*args, **kwargs)
            with _ModuleWatcher(visit).watching(model, prefix):
                return model(*args, **kwargs)

        def check() -> Leak:
            return PaddingCheck(run, _read(reader, first_samples), fill, limit, tolerance, "torch").report(
                advice
            )

        try:
            return check()
        except Exception:
            # The signature may have misled us. If giving the model every field fails too, the first error stands.
            if not reader.ignore_signature():
                raise
            with suppress(Exception):
                return check()
            raise


def _backbone_input(transform: nn.Module, sample: Tree) -> Tensor:
    """An image as a detector resizes and pads it when it is alone."""
    image_list, _ = transform([as_image(sample)])
    image: Tensor = image_list.tensors[0]
    return image


class _ModuleWatcher:
    """Shows `visit` each tensor that a module takes or returns, once for each version of that tensor.

    An input that has not been seen before is the work of the calling module, and is reported under that one's name.
    """

    def __init__(self, visit: ArrayVisitor) -> None:
        self._visit = visit
        self._running: list[tuple[str, str]] = []
        """The name and the title of each module that is running, from the outermost."""
        self._calls: Counter[tuple[str, str]] = Counter()
        self._shown_versions = WeakIdKeyDictionary()

    @contextmanager
    def watching(self, model: Callable[..., Tree], prefix: str) -> Iterator[None]:
        owner = owner_of(model)
        if owner is not model:
            # No hook runs for a method or a partial, so its run is entered here.
            self._running.append((prefix, f"the model ({type(owner).__name__})"))
        modules = owner.named_modules(prefix=prefix) if isinstance(owner, nn.Module) else ()
        with ExitStack() as hooks:
            for name, module in modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, name: str, module: nn.Module, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> None:
        label = repr(name) if name else "the model"
        title = f"{label} ({type(module).__name__})"
        if self._running:
            caller_name, caller_title = self._running[-1]
            self._show(
                (args, kwargs), caller_name, f"in the forward of {caller_title}, before it calls {title}"
            )
        self._running.append((name, title))

    def _leave(self, module: nn.Module, args: tuple[Tree, ...], output: Tree) -> None:
        name, title = self._running.pop()
        if next(module.children(), None):
            title = f"in the forward of {title}"
        self._show(output, name, title)

    def _show(self, values: Tree, module_name: str, label: str) -> None:
        self._calls[module_name, label] += 1
        call_number = self._calls[module_name, label]
        for path, tensor in arrays_in(values):
            if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
                continue
            version = version_of(tensor)
            # An inference tensor has no version, so it may always have changed.
            if self._shown_versions.get(tensor) != version or tensor.is_inference():
                self._shown_versions[tensor] = version
                self._visit(ArrayLocation(module_name, label, (call_number, path)), tensor)


def _read(reader: ArgumentReader, samples: list[Tree]) -> Iterator[Tree]:
    """The model's part of each sample, as `predict` reads it."""
    for position, sample in enumerate(samples):
        value, as_given = reader.read(position, sample)
        if as_given:
            raise BatchError(
                f"Sample {position} makes no padded batch: its {as_given[0]!r} has no batch axis. "
                "anybatch.torch.predict(model, samples) runs such samples exactly."
            )
        yield value
