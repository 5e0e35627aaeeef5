"""Taking back what a trace has written to the model's state.

A model with a side effect runs one sample at a time. But we learn of the side effect only after the trace has made it:

    def forward(self, x):
        self.seen.append(x)             the trace appends once, and then each of the B eager calls

So the trace's writes are undone, and the list gets the B items that a loop over the samples would give it.

If another thread runs the program's own code, a change may be that thread's, and undoing it would lose data. Then only
the places that hold a value of the trace's program are put back, since an eager call would fail on such a value.
"""

import operator
import sys
import sysconfig
import threading
from collections.abc import Callable
from functools import partial
from random import Random
from traceback import walk_stack
from typing import Any

import numpy as np
import paddle

from anybatch.paddle._exact._holders import (
    ABSENT,
    MustRestore,
    MutableContainer,
    cell_value,
    holds_program_value,
    items_of,
)
from anybatch.paddle._exact._search import Reachable

_LIBRARY_FILES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen ")


class StateSnapshot:
    """The model's state just before a call. Only an eager call can write to buffers, and needs `with_buffers`."""

    def __init__(self, reachable: Reachable, *, with_buffers: bool = False) -> None:
        self._reachable = reachable
        self._containers = [container.copy() for container in reachable.containers]
        self._variables = [namespace.get(name, ABSENT) for namespace, name in reachable.variables]
        self._cells = [cell_value(cell) for cell in reachable.cells]
        self._resets = [_save(item) for item in reachable.checksummed]
        if with_buffers:
            self._resets += [_save_buffer(x) for x in reachable.tensors if _is_buffer(x)]
        self._had_other_threads = _another_thread_runs_user_code()

    def restore(self) -> None:
        reachable = self._reachable
        undoes_everything = not (self._had_other_threads or _another_thread_runs_user_code())
        must_restore: MustRestore = operator.is_not if undoes_everything else self._holds_program_value

        for container, copy in zip(reachable.containers, self._containers):
            items = list(items_of(container))
            if undoes_everything:
                has_changed = list(map(id, items)) != list(map(id, items_of(copy)))
            else:
                has_changed = any(map(self._holds_program_value, items))
            if has_changed:
                _refill(container, copy)
        for holder in reachable.holders:
            holder.restore(must_restore)
        self._restore_variables(must_restore)
        if undoes_everything:
            for reset in self._resets:
                reset()

    def _restore_variables(self, must_restore: MustRestore) -> None:
        for (namespace, name), before in zip(self._reachable.variables, self._variables):
            if isinstance(namespace, dict) and must_restore(namespace.get(name, ABSENT), before):
                if before is ABSENT:
                    del namespace[name]
                else:
                    namespace[name] = before
        for cell, before in zip(self._reachable.cells, self._cells):
            if must_restore(cell_value(cell), before):
                if before is ABSENT:
                    del cell.cell_contents
                else:
                    cell.cell_contents = before

    def _holds_program_value(self, item: object, before: object = None) -> bool:
        # Objects that were there before the trace are restored in their own turn.
        return holds_program_value(item, skipped=self._reachable.objects)


def _refill(container: MutableContainer, items: Any) -> None:
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(items)
    else:
        container.extend(items)


def _save(item: object) -> Callable[[], object]:
    """A function that brings an array or a random generator back to its present state."""
    if isinstance(item, np.ndarray) and item.flags.writeable and item.flags.owndata:
        return partial(np.copyto, item, item.copy())
    if isinstance(item, np.random.Generator):
        return partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return partial(item.set_state, item.get_state(legacy=False))
    if isinstance(item, Random):
        return partial(item.setstate, item.getstate())
    return lambda: None


def _is_buffer(x: paddle.Tensor) -> bool:
    return bool(x.stop_gradient and x._is_initialized() and x.is_dense()) and not hasattr(x, "trainable")


def _save_buffer(x: paddle.Tensor) -> Callable[[], object]:
    values = x.numpy()

    def reset() -> None:
        if x.numpy().tobytes() != values.tobytes():
            x.set_value(values)

    return reset


def _another_thread_runs_user_code() -> bool:
    """Threads that stay in installed libraries, such as a notebook's or a progress bar's, do not count."""
    for thread, innermost in sys._current_frames().items():
        if thread == threading.get_ident():
            continue
        for frame, _ in walk_stack(innermost):
            if not frame.f_code.co_filename.startswith(_LIBRARY_FILES):
                return True
    return False
