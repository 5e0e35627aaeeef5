"""`check_padding` for PyTorch, which can also look between the modules."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anybatch._check_padding import CHECKED, Fill, Leak, PaddingCheck, Spot, Visit, arrays_in, exact_advice
from anybatch._core import (
    BatchError,
    InputSelector,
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
    samples: Any,
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = CHECKED,
    tolerance: float | None = None,
) -> Leak:
    """Compare a plain padded batch with each sample alone, and name the first module that differs.

    The arguments are those of `anybatch.check_padding`. The model runs in evaluation mode, on its own device,
    and is left as it was. Of a torchvision detector, which pads by itself, the backbone is checked.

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
    stream, device, prefix = read_inputs(samples, inputs), device_of(model), ""
    with evaluating(model), torch.no_grad():
        if is_detector(model):
            transform = model.transform
            stream = (transform([as_image(sample)])[0].tensors[0] for sample in stream)
            model, prefix = model.backbone, "backbone"
        reader = ArgumentReader(model)

        def run(batch: Any, visit: Visit | None) -> Any:
            args, kwargs = reader.arguments(
                map_leaves(lambda _, x: x.to(device) if isinstance(x, Tensor) else x, batch)
            )
            with ExitStack() if visit is None else _watching(model, prefix, visit):
                return model(*args, **kwargs)

        first = list(islice(stream, max(limit, 0)))

        def check() -> Leak:
            return PaddingCheck(run, _read(reader, first), fill, limit, tolerance, "torch").report(advice)

        try:
            return check()
        except Exception:
            if not reader.ignore_signature():
                raise
            with suppress(Exception):
                return check()
            raise


def _read(reader: ArgumentReader, samples: list[Any]) -> Iterator[Any]:
    """The model's part of each sample, as `predict` reads it."""
    for position, sample in enumerate(samples):
        value, as_given = reader.read(position, sample)
        if as_given:
            raise BatchError(
                f"Sample {position} makes no padded batch: its {as_given[0]!r} has no batch axis. "
                "anybatch.torch.predict(model, samples) runs such samples exactly."
            )
        yield value


@contextmanager
def _watching(model: Any, prefix: str, visit: Visit) -> Iterator[None]:
    """Show `visit` what each module takes and gives. A new input is the work of the module that calls it."""
    running: list[tuple[str, str]] = []
    calls: Counter[tuple[str, str]] = Counter()
    shown = WeakIdKeyDictionary()

    def show(values: Any, module: str, label: str) -> None:
        calls[module, label] += 1
        for path, x in arrays_in(values):
            if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested:
                version = version_of(x)
                if shown.get(x) != version or x.is_inference():
                    shown[x] = version
                    visit(Spot(module, label, (calls[module, label], path)), x)

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        title = f"{name!r} ({type(module).__name__})" if name else f"the model ({type(module).__name__})"
        if running:
            show(
                (args, kwargs), running[-1][0], f"in the forward of {running[-1][1]}, before it calls {title}"
            )
        running.append((name, title))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        name, title = running.pop()
        show(output, name, f"in the forward of {title}" if next(module.children(), None) else title)

    owner = owner_of(model)
    with ExitStack() as hooks:
        if owner is not model:
            running.append((prefix, f"the model ({type(owner).__name__})"))
        for name, module in owner.named_modules(prefix=prefix) if isinstance(owner, nn.Module) else ():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
