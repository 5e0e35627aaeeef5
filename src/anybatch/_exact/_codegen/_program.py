"""Steps as one straight-line Python function, which a compiler can take whole:

def batched(inputs, constants, frame, rows, ints, reals, padded):
    v0 = f0(3, (2,), [ints[0]], [padded[0]], frame, (0,), constants[0])
    v1 = f1(inputs[0], v0, 0, False)
    del v0
    ...

For one of several groups, a program with pooled steps is a generator. At each it yields a function and its own
part, and is sent its part of the result.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from anybatch._exact._codegen._passes import StepList
from anybatch._exact._codegen._target import CodeTarget
from anybatch._exact._ir import (
    FRAME,
    ROWS,
    Expr,
    HostKey,
    PaddedLength,
    PerSample,
    Slot,
    Step,
    Tensor,
    slots_read,
)


class StepProgram:
    """Call `function(...)(*arguments(...))`, in the mode that the program was written for."""

    def __init__(self, steps: StepList, mode: Hashable, backend: CodeTarget, *, shares: bool = False) -> None:
        self._backend = backend
        self.pauses = shares and any(step.pooled for step in steps.steps)
        """Whether it waits for the other groups at pooled steps."""
        self.constants: list[Any] = []
        self._functions: dict[tuple[Any, bool], str] = {}
        self.tables: dict[str, dict[Expr, int]] = {"ints": {}, "reals": {}, "padded": {}, "keys": {}}
        """The formulas whose values the function takes, in their order."""
        self._names = {ROWS: "rows", FRAME: "frame"}
        self.source = self._write(steps, mode)
        self._names.clear()
        self._defined: dict[bool, Callable[..., list[Tensor]]] = {}

    def function(self, compiled: bool) -> Callable[..., list[Tensor]]:
        if compiled not in self._defined:
            self._defined[compiled] = _define(self.source, tuple(self._functions), self._backend, compiled)
        return self._defined[compiled]

    def own_function(self) -> Callable[..., list[Tensor]]:
        """The function, outside the cache that would keep alive whatever its steps hold."""
        function: Callable[..., list[Tensor]] = _define.__wrapped__(
            self.source, tuple(self._functions), self._backend, False
        )
        return function

    def _write(self, program: StepList, outer: Hashable) -> str:
        for index, slot in enumerate(program.inputs):
            self._names[slot] = f"inputs[{index}]"
        reads = [list(slots_read(step)) for step in program.steps]
        last_read = {slot: index for index, slots in enumerate(reads) for slot in slots}
        lasting = {*self._names, *program.outputs}
        lines = ["def batched(inputs, constants, frame, rows, ints, reals, padded):"]
        mode = outer
        for index, step in enumerate(program.steps):
            self._names[step.result] = f"v{index}"
            if step.pooled and self.pauses:
                lines += self._pause(step, outer)
                mode, indent = outer, "    "
            else:
                if step.mode not in (mode, outer):
                    lines.append(f"    with {self._backend.spell_mode(step.mode, outer)}:")
                mode = step.mode
                indent = "    " if mode == outer else "        "
                lines.append(f"{indent}v{index} = {self._call(step)}")
            dead = []
            for slot in dict.fromkeys([*reads[index], step.result]):
                if last_read.get(slot, index) == index and slot not in lasting:
                    dead.append(self._names[slot])
            if dead:
                lines.append(f"{indent}del {', '.join(dead)}")
        lines.append(f"    return {self._spell(program.outputs)}")
        return "\n".join(lines)

    def _pause(self, step: Step, outer: Hashable) -> list[str]:
        """The other groups run during a `yield`, so it stands outside of any block that sets a mode."""
        parts = Slot()
        self._names[parts] = "parts"
        body = f"return {self._call(replace(step, args=(parts, *step.args[1:])))}"
        if step.mode != outer:
            body = f"with {self._backend.spell_mode(step.mode, outer)}: {body}"
        result, own = self._names[step.result], self._spell(step.args[0])
        return ["    def pooled(parts):", f"        {body}", f"    {result} = yield pooled, {own}"]

    def _call(self, step: Step) -> str:
        args = [self._spell(arg) for arg in step.args]
        args += [f"{name}={self._spell(arg)}" for name, arg in step.kwargs.items()]
        function = self._backend.kernels[step.function] if isinstance(step.function, str) else step.function
        method = self._backend.method_name(function)
        if method and step.args and isinstance(step.args[0], Slot):
            return f"{args[0]}.{method}({', '.join(args[1:])})"
        name = self._functions.setdefault((function, step.host), f"f{len(self._functions)}")
        return f"{name}({', '.join(args)})"

    def _spell(self, arg: Any) -> str:
        """Source code for an argument. Text and objects of the model's go in as constants, never as code."""
        if isinstance(arg, Slot):
            return self._names[arg]
        if isinstance(arg, HostKey):
            return str(self._place("keys", arg.size))
        if isinstance(arg, (PerSample, PaddedLength)):
            table = "padded" if isinstance(arg, PaddedLength) else "reals" if arg.size.real else "ints"
            return f"{table}[{self._place(table, arg.size)}]"
        if type(arg) in (list, tuple):
            items = "".join(f"{self._spell(item)}, " for item in arg)
            return f"[{items}]" if isinstance(arg, list) else f"({items})"
        if type(arg) is dict:
            items = "".join(f"{self._spell(name)}: {self._spell(item)}, " for name, item in arg.items())
            return f"{{{items}}}"
        if type(arg) is slice:
            return f"slice{self._spell((arg.start, arg.stop, arg.step))}"
        if arg is None or arg is ... or isinstance(arg, bool):
            return repr(arg)
        if isinstance(arg, int):
            return repr(int(arg))
        if type(arg) is float:
            return repr(arg) if math.isfinite(arg) else f"float('{arg}')"
        self.constants.append(arg)
        return f"constants[{len(self.constants) - 1}]"

    def _place(self, table: str, size: Expr) -> int:
        entries = self.tables[table]
        return entries.setdefault(size, len(entries))


@lru_cache(maxsize=128)
def _define(source: str, functions: tuple[tuple[Any, bool], ...], backend: CodeTarget, compiled: bool) -> Any:
    """Equal programs share one function, so that it is compiled once."""
    scope = dict(backend.namespace)
    for index, (function, host) in enumerate(functions):
        scope[f"f{index}"] = backend.on_host(function) if host and compiled else function
    exec(compile(source, "<anybatch.exact>", "exec"), scope)
    return scope["batched"]
