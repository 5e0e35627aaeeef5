"""The options of `anybatch run` and `anybatch.patch`.

On the command line, layouts are written as our errors print them. That text is parsed and never run. It may hold
literals, the layouts, and `float("inf")`:

    >>> PatchOptions(layouts='{"label": Pad(fill=255)}').read_layouts()
    {'label': Pad(fill=255)}
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anybatch._collate import Layout

_LAYOUT_NAMES = ("Drop", "Fields", "Flatten", "Keep", "Pack", "Pad", "Stack")
_EXAMPLE = '{"label": Pad(fill=255), "boxes": Keep()}'


@dataclass(frozen=True)
class PatchOptions:
    """See `anybatch.patch`. From the command line, `layouts` is the source of a dict."""

    layouts: Mapping[Any, Layout] | str | None = None
    fill: float | Sequence[float] | str | None = None
    bucket: bool = False
    multiple_of: int | None = None
    eval_batch_size: int | None = None
    calibration_size: Sequence[int] | None = None

    def read_layouts(self) -> dict[Any, Layout]:
        """Raises ValueError for text that is not a dict of layouts. This imports NumPy, so call it late."""
        if isinstance(self.layouts, str):
            return _parse_layouts(self.layouts)
        return dict(self.layouts or {})


def _parse_layouts(text: str) -> dict[Any, Layout]:
    from anybatch import _collate

    try:
        node = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"{error.msg}. Write a dict such as {_EXAMPLE}") from error
    # Errors print the dict inside `Collate(...)`, and people paste the whole line.
    if (
        isinstance(node, ast.Call)
        and _called_name(node) == "Collate"
        and len(node.args) == 1
        and not node.keywords
    ):
        node = node.args[0]

    callables = {name: getattr(_collate, name) for name in _LAYOUT_NAMES}
    layouts = _evaluate(node, callables | {"float": float})
    if isinstance(layouts, dict) and all(isinstance(layout, _collate.Layout) for layout in layouts.values()):
        return layouts
    raise ValueError(f"expected a dict of fields and layouts, such as {_EXAMPLE}")


def _evaluate(node: ast.expr, callables: Mapping[str, Callable[..., object]]) -> object:
    """`ast.literal_eval`, which also takes calls of these functions."""
    if isinstance(node, ast.Dict):
        items = {}
        for key, value in zip(node.keys, node.values):
            if key is not None:
                items[_evaluate(key, callables)] = _evaluate(value, callables)
        return items
    if isinstance(node, ast.Call) and _called_name(node) in callables:
        arguments = [_evaluate(argument, callables) for argument in node.args]
        keywords = {str(keyword.arg): _evaluate(keyword.value, callables) for keyword in node.keywords}
        try:
            return callables[_called_name(node)](*arguments, **keywords)
        except TypeError as error:
            raise ValueError(str(error)) from error
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(
            f"{ast.unparse(node)} is neither a layout nor a value. Write out its value."
        ) from None


def _called_name(call: ast.Call) -> str:
    """`Pad` for both `Pad()` and `ab.Pad()`."""
    return ast.unparse(call.func).rpartition(".")[2]
