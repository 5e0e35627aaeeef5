"""Following the modules that a model calls, through PyTorch's global module hooks. The model itself is not touched.

The hooks are set only while some thread is inside `exact`, and do nothing in any other thread. For as long,
`torch.compile` is told to run eagerly, and PyTorch has that setting only for the whole process.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from anybatch._core import Tree
from anybatch.torch._exact._internals import forget_global_hook
from anybatch.torch._exact._submodules._listener import ModuleListener


class _Listeners(threading.local):
    current: ModuleListener | None = None


_listeners = _Listeners()
_lock = threading.Lock()
_hooks = ExitStack()
_active_calls = 0


@contextmanager
def listening(listener: ModuleListener) -> Iterator[None]:
    """Tell the listener of every module that this thread calls in the block."""
    global _active_calls
    with _lock:
        if not _active_calls:
            _install()
        _active_calls += 1
    outer = _listeners.current
    _listeners.current = listener
    try:
        yield
    finally:
        _listeners.current = outer
        with _lock:
            _active_calls -= 1
            if not _active_calls:
                _hooks.close()


def _install() -> None:
    # The compiler cannot take stand-ins, so compiled parts of the model run as they are written.
    _hooks.enter_context(torch.compiler.set_stance("force_eager"))
    _hooks.enter_context(modules.register_module_forward_pre_hook(_enter))
    handle = _hooks.enter_context(modules.register_module_forward_hook(_leave, with_kwargs=True))
    _hooks.callback(forget_global_hook, handle.id)
    _hooks.enter_context(modules.register_module_buffer_registration_hook(_store_buffer))


def _enter(module: nn.Module, args: tuple[Tree, ...]) -> None:
    if _listeners.current is not None:
        _listeners.current.enter(module, args)


def _leave(module: nn.Module, *call: Tree) -> Tree:
    # Another thread may get here just as the hook is removed, and PyTorch then passes no keywords.
    if _listeners.current is None:
        return None
    return _listeners.current.leave(module, *call)


def _store_buffer(module: nn.Module, name: str, value: Tensor | None) -> Any:
    """The tensor to store in place of `value`, or None. PyTorch uses this result, although its annotation has none."""
    if _listeners.current is None:
        return None
    return _listeners.current.keep_buffer(value)


def _after_fork() -> None:
    """The threads that were inside `exact` do not exist in the child."""
    global _lock, _active_calls
    _lock = threading.Lock()
    if _listeners.current is None:
        _active_calls = 0
        _hooks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
