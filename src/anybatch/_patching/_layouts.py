"""Layouts written on a command line, as our errors print them: `{"label": Pad(fill=255)}`.

The text is parsed and never run. It may hold literals, the layouts, and `float("inf")`.
"""

import ast
from collections.abc import Callable
from typing import Any

from anybatch._collate import Drop, Fields, Flatten, Keep, Layout, Pack, Pad, Stack

_CALLS: dict[str, Callable[..., Any]] = {
    call.__name__: call for call in (Drop, Fields, Flatten, Keep, Pack, Pad, Stack, float)
}
_EXAMPLE = '{"label": Pad(fill=255), "boxes": Keep()}'


def parse_layouts(text: str) -> dict[Any, Layout]:
    """Raises ValueError for anything else."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"{error.msg}. Write a dict such as {_EXAMPLE}") from error
    if isinstance(node, ast.Call) and _name(node) == "Collate" and len(node.args) == 1 and not node.keywords:
        node = node.args[0]
    layouts = _value(node)
    if not isinstance(layouts, dict) or not all(isinstance(layout, Layout) for layout in layouts.values()):
        raise ValueError(f"expected a dict of fields and layouts, such as {_EXAMPLE}")
    return layouts


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Dict):
        return {_value(key): _value(value) for key, value in zip(node.keys, node.values) if key is not None}
    if isinstance(node, ast.Call) and _name(node) in _CALLS:
        arguments = [_value(argument) for argument in node.args]
        keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
        try:
            return _CALLS[_name(node)](*arguments, **keywords)
        except TypeError as error:
            raise ValueError(str(error)) from error
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(
            f"{ast.unparse(node)} is neither a layout nor a value. Write out its value."
        ) from None


def _name(call: ast.Call) -> str:
    """`Pad` for both `Pad()` and `ab.Pad()`."""
    return ast.unparse(call.func).rpartition(".")[2]
