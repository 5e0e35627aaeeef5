"""Hearing of the modules that a model calls, through PyTorch's hooks for all modules.

They are set only while some thread is inside `exact`, and do nothing in any other thread. The model is not touched.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from anybatch.torch._exact._internals import forget_global_hook
from anybatch.torch._exact._submodules._listener import ModuleListener


class _Listeners(threading.local):
    current: ModuleListener | None = None


_listeners = _Listeners()
_lock = threading.Lock()
_hooks = ExitStack()
_calls = 0


@contextmanager
def listening(listener: ModuleListener) -> Iterator[None]:
    global _calls
    with _lock:
        if not _calls:
            _install()
        _calls += 1
    outer, _listeners.current = _listeners.current, listener
    try:
        yield
    finally:
        _listeners.current = outer
        with _lock:
            _calls -= 1
            if not _calls:
                _hooks.close()


def _install() -> None:
    # The compiler cannot take stand-ins, so compiled parts of the model run as they are written.
    _hooks.enter_context(torch.compiler.set_stance("force_eager"))
    _hooks.enter_context(modules.register_module_forward_pre_hook(_enter))
    handle = _hooks.enter_context(modules.register_module_forward_hook(_leave, with_kwargs=True))
    _hooks.callback(forget_global_hook, handle.id)
    _hooks.enter_context(modules.register_module_buffer_registration_hook(_store))


def _enter(module: nn.Module, args: Any) -> None:
    if _listeners.current is not None:
        _listeners.current.enter(module, args)


def _leave(module: nn.Module, *call: Any) -> Any:
    # Another thread may get here just as the hook is removed, and then without the keywords.
    return None if _listeners.current is None else _listeners.current.leave(module, *call)


def _store(module: nn.Module, name: str, value: Any) -> Any:
    return None if _listeners.current is None else _listeners.current.keep_buffer(value)


def _after_fork() -> None:
    """The threads that were inside `exact` do not exist in the child."""
    global _lock, _calls
    _lock = threading.Lock()
    if _listeners.current is None:
        _calls = 0
        _hooks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
