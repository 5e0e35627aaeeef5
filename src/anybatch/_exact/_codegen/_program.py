"""Writing steps as one straight-line Python function.

Interpreting a list of steps would cost time for each, and would hide them from `torch.compile`. So they become source
code, with a `del` after each variable's last use to free its memory:

    def batched(inputs, constants, frame, rows, ints, reals, padded):
        v0 = f0(3, (2,), [ints[0]], [padded[0]], frame, (0,), constants[0])
        v1 = f1(inputs[0], v0, 0, False)
        del v0
        ...

`ints` and `reals` hold a tensor for each formula that a step needs for each sample, and `padded` an int for each
physical length. `StepProgram.tables` says which formulas those are.

If a batch runs in several groups, a step with statistics of the whole batch needs them all. The function is then a
generator. At such a step it yields a function and its own part, and is sent its part of the result.
"""

import math
from collections.abc import Callable, Hashable, Iterable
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
    KernelStep,
    PaddedLength,
    PerSampleSize,
    Slot,
    Tensor,
    slots_read,
)

ProgramFunction = Callable[..., list[Tensor]]
_Callee = tuple[Callable[..., object], bool]
"""A function that a step calls, and whether it reads sizes on the host."""
_INDENT = "    "


class StepProgram:
    """The source of a function that runs some steps. Call it in the mode that it was written for."""

    def __init__(
        self, steps: StepList, mode: Hashable, target: CodeTarget, *, in_groups: bool = False
    ) -> None:
        self.pauses = in_groups and any(step.pooled for step in steps.steps)
        """Whether it waits for the other groups at pooled steps."""
        self.constants: list[object] = []
        self.tables: dict[str, dict[Expr, int]] = {"ints": {}, "reals": {}, "padded": {}, "keys": {}}
        """The formulas whose values the function takes, in their order."""
        self._target = target
        self._functions: dict[_Callee, str] = {}
        self._names = {ROWS: "rows", FRAME: "frame"}
        self.source = self._write(steps, mode)
        self._names.clear()
        self._defined: dict[bool, ProgramFunction] = {}

    def function(self, compiled: bool) -> ProgramFunction:
        """With `compiled`, the steps that read sizes on the host are hidden from the framework's compiler."""
        if compiled not in self._defined:
            self._defined[compiled] = _define(self.source, tuple(self._functions), self._target, compiled)
        return self._defined[compiled]

    def uncached_function(self) -> ProgramFunction:
        """The function, outside the cache that would keep alive whatever its steps hold."""
        return _define.__wrapped__(self.source, tuple(self._functions), self._target, False)

    def _write(self, program: StepList, outer: Hashable) -> str:
        """The source. `outer` is the mode in which the function is called."""
        for index, slot in enumerate(program.inputs):
            self._names[slot] = f"inputs[{index}]"
        reads = [list(slots_read(step)) for step in program.steps]
        last_read = {}
        for index, slots in enumerate(reads):
            last_read.update(dict.fromkeys(slots, index))
        never_deleted = {*self._names, *program.outputs}

        lines = ["def batched(inputs, constants, frame, rows, ints, reals, padded):"]
        mode = outer
        for index, step in enumerate(program.steps):
            self._names[step.result] = f"v{index}"
            indent = _INDENT
            if step.pooled and self.pauses:
                lines += self._pause(step, outer)
                mode = outer
            else:
                if step.mode not in (mode, outer):
                    lines.append(f"{_INDENT}with {self._target.mode_source(step.mode, outer)}:")
                mode = step.mode
                if mode != outer:
                    indent += _INDENT
                lines.append(f"{indent}v{index} = {self._call(step)}")
            dead = []
            for slot in dict.fromkeys([*reads[index], step.result]):
                if last_read.get(slot, index) == index and slot not in never_deleted:
                    dead.append(self._names[slot])
            if dead:
                lines.append(f"{indent}del {', '.join(dead)}")
        lines.append(f"{_INDENT}return {self._literal(program.outputs)}")
        return "\n".join(lines)

    def _pause(self, step: KernelStep, outer: Hashable) -> list[str]:
        """The other groups run during a `yield`, so it stands outside of any block that sets a mode."""
        parts = Slot()
        self._names[parts] = "parts"
        body = f"return {self._call(replace(step, args=(parts, *step.args[1:])))}"
        if step.mode != outer:
            body = f"with {self._target.mode_source(step.mode, outer)}: {body}"
        result = self._names[step.result]
        own = self._literal(step.args[0])
        return ["    def pooled(parts):", f"        {body}", f"    {result} = yield pooled, {own}"]

    def _call(self, step: KernelStep) -> str:
        args = [self._literal(arg) for arg in step.args]
        args += [f"{name}={self._literal(arg)}" for name, arg in step.kwargs.items()]
        function = step.function
        if isinstance(function, str):
            function = self._target.kernels[function]
        method = self._target.method_name(function)
        if method and step.args and isinstance(step.args[0], Slot):
            return f"{args[0]}.{method}({', '.join(args[1:])})"
        name = self._functions.setdefault((function, step.host), f"f{len(self._functions)}")
        return f"{name}({', '.join(args)})"

    def _literal(self, arg: object) -> str:
        """Source code for an argument. Text and objects of the model's go in as constants, never as code."""
        if isinstance(arg, Slot):
            return self._names[arg]
        if isinstance(arg, HostKey):
            return str(self._table_index("keys", arg.size))
        if isinstance(arg, PaddedLength):
            return f"padded[{self._table_index('padded', arg.size)}]"
        if isinstance(arg, PerSampleSize):
            table = "reals" if arg.size.real else "ints"
            return f"{table}[{self._table_index(table, arg.size)}]"
        if type(arg) is list:
            return f"[{self._items(arg)}]"
        if type(arg) is tuple:
            return f"({self._items(arg)})"
        if type(arg) is dict:
            items = "".join(f"{self._literal(name)}: {self._literal(item)}, " for name, item in arg.items())
            return f"{{{items}}}"
        if type(arg) is slice:
            return f"slice({self._items((arg.start, arg.stop, arg.step))})"
        if arg is None or arg is ... or isinstance(arg, bool):
            return repr(arg)
        if isinstance(arg, int):
            return repr(int(arg))
        if type(arg) is float:
            return repr(arg) if math.isfinite(arg) else f"float('{arg}')"
        self.constants.append(arg)
        return f"constants[{len(self.constants) - 1}]"

    def _items(self, items: Iterable[object]) -> str:
        return "".join(f"{self._literal(item)}, " for item in items)

    def _table_index(self, table: str, size: Expr) -> int:
        entries = self.tables[table]
        return entries.setdefault(size, len(entries))


@lru_cache(maxsize=128)
def _define(source: str, callees: tuple[_Callee, ...], target: CodeTarget, compiled: bool) -> ProgramFunction:
    """Equal programs share one function, so that it is compiled once."""
    scope: dict[str, Any] = dict(target.namespace)
    for index, (callee, reads_host) in enumerate(callees):
        if reads_host and compiled:
            callee = target.on_host(callee)
        scope[f"f{index}"] = callee
    exec(compile(source, "<anybatch.exact>", "exec"), scope)
    function: ProgramFunction = scope["batched"]
    return function
