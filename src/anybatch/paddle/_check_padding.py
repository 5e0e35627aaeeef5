"""`check_padding` for Paddle, which can also look between the sublayers."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle
from paddle.nn import Layer

from anybatch._backends import PADDLE_HAS_PIR
from anybatch._check_padding import CHECKED, Fill, Leak, PaddingCheck, Spot, Visit, arrays_in, exact_advice
from anybatch._core import InputSelector, evaluating, owner_of, read_inputs
from anybatch._exact import prediction
from anybatch.paddle._exact_layer import unwrapped


def check_padding(
    model: Any,
    samples: Any,
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = CHECKED,
    tolerance: float | None = None,
) -> Leak:
    """Compare a plain padded batch with each sample alone, and name the first sublayer that differs.

    The arguments are those of `anybatch.check_padding`. The model runs in evaluation mode, and is left as it was.

    Examples:
        >>> import paddle
        >>> from paddle import nn
        >>> from anybatch.paddle import check_padding
        >>> model = nn.Sequential(nn.Conv1D(1, 4, 3), nn.AdaptiveAvgPool1D(1))
        >>> report = check_padding(model, [paddle.randn([1, 9]), paddle.randn([1, 30])])
        >>> report.ok, report.module, report.cause
        (False, '1', 'amount')
    """
    model = unwrapped(model)
    reader = prediction.SignatureReader(model)

    def run(batch: Any, visit: Visit | None) -> Any:
        args, kwargs = reader.arguments(batch)
        with ExitStack() if visit is None else _watching(model, visit):
            return model(*args, **kwargs)

    with evaluating(model), paddle.no_grad():
        taken = map(reader.taken, read_inputs(samples, inputs))
        check = PaddingCheck(run, taken, fill, limit, tolerance, "paddle")
        return check.report(exact_advice("paddle", inputs, has_exact=PADDLE_HAS_PIR))


@contextmanager
def _watching(model: Any, visit: Visit) -> Iterator[None]:
    """Show `visit` what each sublayer takes and gives. A new input is the work of the layer that calls it."""
    running: list[tuple[str, str]] = []
    calls: Counter[tuple[str, str]] = Counter()
    shown: dict[int, tuple[Any, int]] = {}

    def show(values: Any, name: str, label: str) -> None:
        calls[name, label] += 1
        for path, x in arrays_in(values):
            if not (isinstance(x, paddle.Tensor) and x.is_dense()):
                continue
            reference, version = shown.get(id(x), (None, None))
            if reference is None or reference() is not x or version != x.inplace_version:
                shown[id(x)] = weakref.ref(x), x.inplace_version
                visit(Spot(name, label, (calls[name, label], path)), x)

    def enter(name: str, layer: Layer, args: Any) -> None:
        title = f"{name!r} ({type(layer).__name__})" if name else f"the model ({type(layer).__name__})"
        if running:
            caller_name, caller_title = running[-1]
            show(args, caller_name, f"in the forward of {caller_title}, before it calls {title}")
        running.append((name, title))

    def leave(layer: Layer, args: Any, output: Any) -> None:
        name, title = running.pop()
        is_leaf = next(iter(layer.children()), None) is None
        show(output, name, title if is_leaf else f"in the forward of {title}")

    owner = owner_of(model)
    with ExitStack() as hooks:
        if owner is not model:
            running.append(("", f"the model ({type(owner).__name__})"))
        if isinstance(owner, Layer):
            for name, layer in owner.named_sublayers(include_self=True):
                hooks.callback(layer.register_forward_pre_hook(partial(enter, name)).remove)
                hooks.callback(layer.register_forward_post_hook(leave).remove)
        yield
