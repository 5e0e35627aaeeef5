"""The arrays inside a JAX function, each with the layer or the expression that made it.

The function is traced, and its jaxpr is run one equation at a time. Consecutive equations from one place are a step:

    y = conv(x)             conv_general_dilated, reshape, add    'conv' (Conv)
    return y.mean((1, 2))   reduce_sum, div                       mean at model.py:12

Only what a step hands to later ones is shown. Inside a step, padding may rightly matter for a while, as where a
recurrent layer flips its input and flips it back. And the equations differ with the shapes, while the steps do not.
"""

import linecache
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import jax
from jax.extend import core

from anybatch._check_padding import Spot, Visit
from anybatch.jax._layers import Layer, LayerWatcher

_LIBRARIES = {"jax", "jaxlib", "flax", "equinox", "keras", "jaxtyping", "optree"}
_CALLS = ("jit", "remat2")
_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_fresh_traces = jax.make_user_context()
"""Part of the key of `jit`'s cache. A trace from that cache would run no Python, and so name no layer."""


class _Place(NamedTuple):
    layer: Layer | None
    source: tuple[str, int, int] | None
    """The file, line and bytecode offset of the user's expression."""


def show_intermediates(function: Callable[[], Any], visit: Visit) -> None:
    """Show `visit` the arrays that a function computes, in order. It sees none if the function cannot be traced."""
    watcher = LayerWatcher()
    try:
        with _fresh_traces(watcher), watcher.watching():
            closed = jax.make_jaxpr(
                lambda: [x for x in jax.tree.leaves(function()) if isinstance(x, jax.Array)]
            )()
    except Exception:
        # It reads values in Python, or changes its own state. Its plain calls have shown that it runs.
        return
    _Interpreter(watcher, visit).run(closed.jaxpr, closed.consts, [], _Place(None, None))


class _Interpreter:
    def __init__(self, watcher: LayerWatcher, visit: Visit) -> None:
        self._watcher = watcher
        self._visit = visit
        self._steps: Counter[_Place] = Counter()

    def run(self, jaxpr: core.Jaxpr, consts: list[Any], operands: list[Any], around: _Place) -> list[Any]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands)))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        steps = []
        for place, consecutive in groupby(jaxpr.eqns, key=lambda equation: self._place(equation, around)):
            steps.append((place, list(consecutive)))
        last_step: dict[core.Var, int] = {}
        for index, atoms in enumerate([*(_operands(equations) for _, equations in steps), jaxpr.outvars]):
            last_step.update((atom, index) for atom in atoms if not isinstance(atom, core.Literal))

        for index, (place, equations) in enumerate(steps):
            made = []
            for equation in equations:
                results = self._apply(equation, list(map(read, equation.invars)), place)
                values.update(zip(equation.outvars, results))
                made += equation.outvars
            handed_on = [values[variable] for variable in made if last_step.get(variable, -1) > index]
            self._show(place, equations[-1], handed_on)
            for variable in [variable for variable in values if last_step.get(variable, -1) <= index]:
                del values[variable]
        return list(map(read, jaxpr.outvars))

    def _place(self, equation: core.JaxprEqn, around: _Place) -> _Place:
        layer = self._watcher.layer_of(str(equation.source_info.name_stack)) or around.layer
        traceback = equation.source_info.traceback
        if traceback is not None:
            for code, instruction in zip(*traceback.raw_frames()):
                if _is_users(code.co_filename):
                    line = traceback.code_addr2line(code, instruction)
                    return _Place(layer, (code.co_filename, line, instruction))
        return _Place(layer, around.source)

    def _apply(self, equation: core.JaxprEqn, operands: list[Any], place: _Place) -> list[Any]:
        if equation.primitive.name in _CALLS:
            inner = equation.params["jaxpr"]
            jaxpr = getattr(inner, "jaxpr", inner)
            if _package(jaxpr.debug_info.func_filename or "") != "jax":
                return self.run(jaxpr, getattr(inner, "consts", []), operands, place)
        with equation.ctx.manager:
            results = equation.primitive.bind(
                *operands, **equation.primitive.get_bind_params(equation.params)
            )
        return list(results) if equation.primitive.multiple_results else [results]

    def _show(self, place: _Place, last: core.JaxprEqn, arrays: list[Any]) -> None:
        self._steps[place] += 1
        name = place.layer.name if place.layer else ""
        label = _label(place, last)
        for index, array in enumerate(arrays):
            if isinstance(array, jax.Array) and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
                self._visit(Spot(name, label, (place, self._steps[place], index)), array)


def _operands(equations: list[core.JaxprEqn]) -> Iterator[Any]:
    for equation in equations:
        yield from equation.invars


def _frames(equation: core.JaxprEqn) -> list[Any]:
    """The stack at the time when an operation was traced, innermost first."""
    traceback = equation.source_info.traceback
    return [] if traceback is None else list(traceback.frames)


def _label(place: _Place, last: core.JaxprEqn) -> str:
    layer = place.layer
    if layer is not None and layer.is_from_library and layer.name:
        return layer.title
    label = _operation(last)
    if place.source is not None:
        file, line, _ = place.source
        label += f" at {os.path.basename(file)}:{line}"
        if text := linecache.getline(file, line).strip():
            label += f" (`{text}`)"
    if layer is not None:
        label += f", in {layer.title}"
    return label


def _operation(equation: core.JaxprEqn) -> str:
    """The function that the user's code called, such as `mean`, or else the primitive."""
    called = []
    for frame in _frames(equation):
        if _is_users(frame.file_name):
            break
        called.append(frame.function_name)
    for name in reversed(called):
        if name.startswith(("Primitive.", "_cpp_pjit.", "_getitem")):
            break
        if name.isidentifier() and not name.startswith("_"):
            return str(name)
    return str(equation.params.get("name") or equation.primitive.name).lstrip("_")


@cache
def _package(file: str) -> str | None:
    """The library that a file belongs to, among those whose code says nothing to the user."""
    for name in _LIBRARIES:
        home = getattr(sys.modules.get(name), "__file__", None)
        if home and file.startswith(os.path.dirname(home) + os.sep):
            return name
    return None


@cache
def _is_users(file: str) -> bool:
    is_standard = os.path.dirname(file) == sysconfig.get_path("stdlib")
    return not (is_standard or file.startswith(_OWN_PACKAGE) or _package(file))
