"""`check_padding` for Paddle, which can also look between the sublayers."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import paddle
from paddle.nn import Layer

from anybatch._backends import PADDLE_HAS_PIR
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
from anybatch._core import InputSelector, Tree, evaluating, owner_of, read_inputs
from anybatch._exact import prediction
from anybatch.paddle._exact_layer import unwrapped


def check_padding(
    model: Callable[..., Tree],
    samples: object,
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = DEFAULT_LIMIT,
    tolerance: float | None = None,
) -> Leak:
    """Compare a plain padded batch with each sample alone, and name the first sublayer that differs.

    The model runs in evaluation mode, and is left as it was.

    Args:
        model: A layer or a function of a batch. For the result of `exact`, the model inside it is checked.
        samples: A dataset or an iterable. Each is an array, or a tuple or dict of the model's arguments,
            with no batch axis. Their sizes must differ.
        inputs: The path of the model's input within a sample, or a function that gives it.
        fill: What to pad with, at the end of each axis: a number, or numbers by path with 0 for the rest.
        limit: How many of the first samples to use, 8 by default.
        tolerance: The `error` that still counts as equal. By default 1e-4, and 2e-2 in half precision.

    Returns:
        A `Leak`, whose `module` is the name of the first sublayer that differs.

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

    def run(batch: Tree, visit: ArrayVisitor | None) -> Tree:
        args, kwargs = reader.arguments(batch)
        if visit is None:
            return model(*args, **kwargs)
        with _SublayerWatcher(visit).watching(model):
            return model(*args, **kwargs)

    with evaluating(model), paddle.no_grad():
        taken = map(reader.taken, read_inputs(samples, inputs))
        check = PaddingCheck(run, taken, fill, limit, tolerance, "paddle")
        return check.report(exact_advice("paddle", inputs, has_exact=PADDLE_HAS_PIR))


class _SublayerWatcher:
    """Passes `visit` the tensors that each sublayer takes and returns, each of them once."""

    def __init__(self, visit: ArrayVisitor) -> None:
        self._visit = visit
        self._running: list[tuple[str, str]] = []
        """The name and the title of each layer whose call has not returned."""
        self._calls: Counter[tuple[str, str]] = Counter()
        self._visited: dict[int, tuple[weakref.ref[paddle.Tensor], int]] = {}
        """By a tensor's identity, the tensor and its version at that time."""

    @contextmanager
    def watching(self, model: object) -> Iterator[None]:
        owner = owner_of(model)
        with ExitStack() as hooks:
            if owner is not model:
                # A method such as `model.encode` runs no hook of its own layer.
                self._running.append(("", f"the model ({type(owner).__name__})"))
            if isinstance(owner, Layer):
                for name, layer in owner.named_sublayers(include_self=True):
                    hooks.callback(layer.register_forward_pre_hook(partial(self._enter, name)).remove)
                    hooks.callback(layer.register_forward_post_hook(self._leave).remove)
            yield

    def _enter(self, name: str, layer: Layer, args: Tree) -> None:
        """An input that no layer has returned was computed by the calling layer's own code."""
        kind = type(layer).__name__
        title = f"{name!r} ({kind})" if name else f"the model ({kind})"
        if self._running:
            caller_name, caller_title = self._running[-1]
            self._visit_new(args, caller_name, f"in the forward of {caller_title}, before it calls {title}")
        self._running.append((name, title))

    def _leave(self, layer: Layer, args: Tree, output: Tree) -> None:
        name, title = self._running.pop()
        if list(layer.children()):
            title = f"in the forward of {title}"
        self._visit_new(output, name, title)

    def _visit_new(self, values: Tree, name: str, label: str) -> None:
        self._calls[name, label] += 1
        for path, x in arrays_in(values):
            if isinstance(x, paddle.Tensor) and x.is_dense() and not self._was_visited(x):
                self._visited[id(x)] = weakref.ref(x), x.inplace_version
                self._visit(ArrayLocation(name, label, (self._calls[name, label], path)), x)

    def _was_visited(self, x: paddle.Tensor) -> bool:
        if id(x) not in self._visited:
            return False
        reference, version = self._visited[id(x)]
        return bool(version == x.inplace_version) and reference() is x
