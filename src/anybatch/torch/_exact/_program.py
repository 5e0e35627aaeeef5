"""A finished recording: one straight-line Python function, and the size arithmetic that feeds it."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybatch._dtypes import Array
from anybatch.torch._exact._nested import flatten
from anybatch.torch._exact._padding import region
from anybatch.torch._exact._symbols import Expr, Memo, evaluate, symbol
from anybatch.torch._exact._tape import FRAME, ROWS, Each, Key, Mode, Padded, Slot, Spare, Step, Tape


class Diverged(Exception):
    """Sizes that only became known during the run break a guard."""


class Stage:
    """The formulas that steps need between one discovery of new sizes and the next, each with its position."""

    def __init__(self, guards: dict[Expr, bool]) -> None:
        self.guards = guards
        self.tables: dict[str, dict[Expr, int]] = {"ints": {}, "reals": {}, "padded": {}}

    def refer(self, table: str, size: Expr) -> str:
        entries = self.tables[table]
        return f"{table}[{entries.setdefault(size, len(entries))}]"


def admitted(guards: dict[Expr, bool], memo: Memo, rows: int) -> Array:
    """Which samples meet the guards."""
    passed = np.ones(rows + 1, bool)
    with np.errstate(all="ignore"):
        for condition, expected in guards.items():
            passed &= evaluate(condition, memo) == expected
    return passed[:rows]


def memo_of(symbols: Array) -> Memo:
    """`symbols` has a column for each sample, and a last one for the padded input."""
    return {symbol(index): row for index, row in enumerate(symbols)}


class Frame:
    """The sizes of one run."""

    def __init__(self, program: "Program", memo: Memo, rows: int) -> None:
        self.program, self.memo, self.rows = program, memo, rows

    def values(self, size: Any) -> Array:
        with np.errstate(all="ignore"):
            values: Array = (
                evaluate(size, self.memo) if isinstance(size, Expr) else np.full(self.rows + 1, size)
            )
        return values

    def lengths(self, key: int) -> list[int]:
        lengths: list[int] = self.values(self.program.keys[key])[:-1].tolist()
        return lengths

    def shapes(self, shape: Sequence[Any]) -> Array:
        """A row for each sample, then the padded shape."""
        table = np.array([self.values(size) for size in shape], np.int64).reshape(len(shape), self.rows + 1).T
        table[-1] = table.max(axis=0)
        return table

    def stage(self, index: int) -> tuple[Tensor | None, Tensor | None, list[int]]:
        """The arguments of a stage. All its sizes cross to the device in one copy, which does not wait."""
        stage, device = self.program.stages[index], self.program.device
        if index and not admitted(stage.guards, self.memo, self.rows).all():
            raise Diverged

        def upload(table: str, dtype: Any) -> Tensor | None:
            rows = [self.values(size)[:-1] for size in stage.tables[table]]
            return torch.from_numpy(np.array(rows, dtype)).to(device, non_blocking=True) if rows else None

        reals = upload("reals", np.float32 if device.type == "mps" else np.float64)
        return (
            upload("ints", np.int64),
            reals,
            [int(self.values(size).max()) for size in stage.tables["padded"]],
        )


class Program:
    """Calls `function(compiled)(*arguments(...))` to replay a tape."""

    def __init__(
        self, tape: Tape, symbols: int, inputs: list[Slot], external: dict[Slot, Tensor], outputs: list[Slot]
    ) -> None:
        self.device = tape.device
        self.speculates = any(step.host for step in tape.steps)
        """Whether a step may find, halfway, that the recording does not fit the batch."""
        self.keys: list[Expr] = []
        self.constants: list[Any] = list(external.values())
        self.stages = [Stage({g: v for g, v in tape.guards.items() if g.newest < symbols})]
        self._functions: dict[tuple[Any, bool], str] = {}
        self._names = {ROWS: "rows", FRAME: "frame"}
        self._names |= {slot: f"inputs[{index}]" for index, slot in enumerate(inputs)}
        self._names |= {slot: f"constants[{index}]" for index, slot in enumerate(external)}
        reads = [[arg for arg in flatten((s.args, s.kwargs)) if isinstance(arg, Slot)] for s in tape.steps]
        self._readers = Counter([*outputs, *(slot for slots in reads for slot in slots)])
        self._look_only(tape.steps)
        self.source = self._write(tape, symbols, reads, outputs)
        del self._names, self._readers

    def function(self, compiled: bool) -> Any:
        return _define(self.source, tuple(self._functions), compiled)

    def arguments(self, inputs: list[Tensor], frame: Frame) -> tuple[Any, ...]:
        return inputs, self.constants, frame, frame.rows, *frame.stage(0)

    def _look_only(self, steps: list[Step]) -> None:
        """A step that builds a mask reads only the shape of its first argument."""
        self._readers.subtract(step.args[0] for step in steps if step.function is region)

    def _write(self, tape: Tape, symbols: int, reads: list[list[Slot]], outputs: list[Slot]) -> str:
        last = {slot: index for index, slots in enumerate(reads) for slot in slots}
        given = {*self._names, *outputs}
        lines = ["def replay(inputs, constants, frame, rows, ints, reals, padded):"]
        mode = tape.mode
        for index, step in enumerate(tape.steps):
            if step.mode != mode and (mode := step.mode) != tape.mode:
                lines.append(f"    with {self._contexts(mode, tape.mode)}:")
            indent = "    " if mode == tape.mode else "        "
            self._names[step.result] = f"v{index}"
            lines.append(f"{indent}v{index} = {self._call(step)}")
            dead = [s for s in dict.fromkeys([*reads[index], step.result]) if last.get(s, index) == index]
            if names := [self._names[slot] for slot in dead if slot not in given]:
                lines.append(f"{indent}del {', '.join(names)}")
            if step.symbols > symbols:
                guards = {g: v for g, v in tape.guards.items() if symbols <= g.newest < step.symbols}
                advance = self._function(Frame.stage, host=True)
                lines.append(f"{indent}ints, reals, padded = {advance}(frame, {len(self.stages)})")
                self.stages.append(Stage(guards))
                symbols = step.symbols
        return "\n".join([*lines, f"    return {self._spell(outputs)}"])

    def _contexts(self, mode: Mode, outer: Mode) -> str:
        contexts = [f"torch.set_grad_enabled({mode[0]})"] if mode[0] != outer[0] else []
        if mode[1:] != outer[1:]:
            contexts.append(f"torch.autocast({self.device.type!r}, dtype={mode[2]}, enabled={mode[1]})")
        return ", ".join(contexts)

    def _call(self, step: Step) -> str:
        args = [*map(self._spell, step.args), *(f"{k}={self._spell(v)}" for k, v in step.kwargs.items())]
        name = getattr(step.function, "__name__", "")
        if getattr(Tensor, name, None) is step.function and step.args and isinstance(step.args[0], Slot):
            return f"{args[0]}.{name}({', '.join(args[1:])})"
        return f"{self._function(step.function, step.host)}({', '.join(args)})"

    def _function(self, function: Any, host: bool) -> str:
        return self._functions.setdefault((function, host), f"f{len(self._functions)}")

    def _spell(self, arg: Any) -> str:
        """Source code for an argument. Text and objects of the model's go in as constants, never as code."""
        if isinstance(arg, Slot):
            return self._names[arg]
        if isinstance(arg, Spare):
            return str(self._is_spare(arg.slot))
        if isinstance(arg, Key):
            self.keys.append(arg.size)
            return str(len(self.keys) - 1)
        if isinstance(arg, Each):
            table = "padded" if isinstance(arg, Padded) else "reals" if arg.size.real else "ints"
            return self.stages[-1].refer(table, arg.size)
        if type(arg) in (list, tuple):
            items = "".join(f"{self._spell(item)}, " for item in arg)
            return f"[{items}]" if isinstance(arg, list) else f"({items})"
        if type(arg) is slice:
            return f"slice{self._spell((arg.start, arg.stop, arg.step))}"
        if arg is None or arg is ... or isinstance(arg, (int, torch.dtype)):
            return repr(arg if isinstance(arg, bool) or not isinstance(arg, int) else int(arg))
        if type(arg) is float:
            return repr(arg) if math.isfinite(arg) else f"float('{arg}')"
        self.constants.append(arg)
        return f"constants[{len(self.constants) - 1}]"

    def _is_spare(self, slot: Slot) -> bool:
        if self._readers[slot] != 1:
            return False
        return slot.fresh if slot.overwrites is None else self._is_spare(slot.overwrites)


@lru_cache(maxsize=128)
def _define(source: str, functions: tuple[tuple[Any, bool], ...], compiled: bool) -> Any:
    """Equal programs share one function, so that recording a model again does not compile it again."""
    scope: dict[str, Any] = {"torch": torch}
    for index, (function, host) in enumerate(functions):
        scope[f"f{index}"] = torch.compiler.disable(function) if host and compiled else function
    exec(compile(source, "<anybatch.exact>", "exec"), scope)
    return scope["replay"]
