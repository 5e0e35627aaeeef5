"""The arrays inside a JAX function, each with the layer or the expression that made it.

The function is traced, and its jaxpr is run one equation at a time.
Consecutive equations from one line and layer are a step:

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
from collections.abc import Callable
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import jax
from jax.extend import core

from anybatch._check_padding import ArrayLocation, ArrayVisitor
from anybatch.jax._layers import LayerInfo, LayerWatcher

_LIBRARIES = {"jax", "jaxlib", "flax", "equinox", "keras", "jaxtyping", "optree"}
_CALLS = ("jit", "remat2")
_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_fresh_traces = jax.make_user_context()
"""Part of the key of `jit`'s cache. A trace from that cache would run no Python, and so name no layer."""


class _EquationSource(NamedTuple):
    layer: LayerInfo | None
    source: tuple[str, int, int] | None
    """The file, line and bytecode offset of the user's expression."""


def show_intermediates(function: Callable[[], object], visit: ArrayVisitor) -> None:
    """Show `visit` the arrays that a function computes, in order. It sees none if the function cannot be traced."""
    watcher = LayerWatcher()

    def output_arrays() -> list[jax.Array]:
        return [leaf for leaf in jax.tree.leaves(function()) if isinstance(leaf, jax.Array)]

    try:
        with _fresh_traces(watcher), watcher.watching():
            closed = jax.make_jaxpr(output_arrays)()
    except Exception:
        # It reads values in Python, or changes its own state. Its plain calls have shown that it runs.
        return
    _Interpreter(watcher, visit).run(closed.jaxpr, closed.consts, [], _EquationSource(None, None))


class _Interpreter:
    def __init__(self, watcher: LayerWatcher, visit: ArrayVisitor) -> None:
        self._watcher = watcher
        self._visit = visit
        self._steps: Counter[_EquationSource] = Counter()

    def run(
        self,
        jaxpr: core.Jaxpr,
        consts: list[jax.Array],
        operands: list[jax.Array],
        callers_origin: _EquationSource,
    ) -> list[jax.Array]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands)))

        def read(atom: core.Var | core.Literal) -> jax.Array:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        steps = []
        for origin, consecutive in groupby(
            jaxpr.eqns, key=lambda equation: self._origin_of(equation, callers_origin)
        ):
            steps.append((origin, list(consecutive)))
        last_step = _last_uses([equations for _, equations in steps], jaxpr)

        for index, (origin, equations) in enumerate(steps):
            made = []
            for equation in equations:
                results = self._apply(equation, list(map(read, equation.invars)), origin)
                values.update(zip(equation.outvars, results))
                made += equation.outvars
            handed_on = [values[variable] for variable in made if last_step.get(variable, -1) > index]
            self._show(origin, equations[-1], handed_on)
            for variable in [variable for variable in values if last_step.get(variable, -1) <= index]:
                del values[variable]
        return list(map(read, jaxpr.outvars))

    def _origin_of(self, equation: core.JaxprEqn, callers_origin: _EquationSource) -> _EquationSource:
        layer = self._watcher.layer_of(str(equation.source_info.name_stack)) or callers_origin.layer
        traceback = equation.source_info.traceback
        if traceback is not None:
            for code, instruction in zip(*traceback.raw_frames()):
                if _is_users_file(code.co_filename):
                    line = traceback.code_addr2line(code, instruction)
                    return _EquationSource(layer, (code.co_filename, line, instruction))
        return _EquationSource(layer, callers_origin.source)

    def _apply(
        self, equation: core.JaxprEqn, operands: list[jax.Array], origin: _EquationSource
    ) -> list[jax.Array]:
        if equation.primitive.name in _CALLS:
            inner = equation.params["jaxpr"]
            jaxpr = getattr(inner, "jaxpr", inner)
            if _package(jaxpr.debug_info.func_filename or "") != "jax":
                return self.run(jaxpr, getattr(inner, "consts", []), operands, origin)
        with equation.ctx.manager:
            results = equation.primitive.bind(
                *operands, **equation.primitive.get_bind_params(equation.params)
            )
        return list(results) if equation.primitive.multiple_results else [results]

    def _show(self, origin: _EquationSource, last: core.JaxprEqn, arrays: list[jax.Array]) -> None:
        self._steps[origin] += 1
        name = origin.layer.name if origin.layer else ""
        label = _label(origin, last)
        for index, array in enumerate(arrays):
            if isinstance(array, jax.Array) and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
                self._visit(ArrayLocation(name, label, (origin, self._steps[origin], index)), array)


def _last_uses(steps: list[list[core.JaxprEqn]], jaxpr: core.Jaxpr) -> dict[core.Var, int]:
    """The last step that reads each variable. The jaxpr's outputs are read after all steps."""
    last_step = {}
    for index, equations in enumerate(steps):
        for equation in equations:
            for atom in equation.invars:
                if not isinstance(atom, core.Literal):
                    last_step[atom] = index
    for atom in jaxpr.outvars:
        if not isinstance(atom, core.Literal):
            last_step[atom] = len(steps)
    return last_step


def _frames(equation: core.JaxprEqn) -> list[Any]:
    """The stack at the time when an operation was traced, innermost first."""
    traceback = equation.source_info.traceback
    return [] if traceback is None else list(traceback.frames)


def _label(origin: _EquationSource, last: core.JaxprEqn) -> str:
    layer = origin.layer
    if layer is not None and layer.is_from_library and layer.name:
        return layer.title
    label = _operation(last)
    if origin.source is not None:
        file, line, _ = origin.source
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
        if _is_users_file(frame.file_name):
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
        init_file = getattr(sys.modules.get(name), "__file__", None)
        if init_file and file.startswith(os.path.dirname(init_file) + os.sep):
            return name
    return None


@cache
def _is_users_file(file: str) -> bool:
    is_standard = os.path.dirname(file) == sysconfig.get_path("stdlib")
    return not (is_standard or file.startswith(_OWN_PACKAGE) or _package(file))
