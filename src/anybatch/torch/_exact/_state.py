"""The Python state that a recording depends on, so that a changed model is recorded again."""

import contextvars
import dis
import operator
import os
import pickle
import random
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anybatch._errors import BatchError
from anybatch.torch._exact._nested import PLAIN

_LARGEST = 10_000
_LIBRARIES = sys.stdlib_module_names - {"__main__", "argparse", "types", "test"} | {
    "torch",
    "numpy",
    "anybatch",
}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TABLES = ("_parameters", "_buffers", "_modules", *_HOOKS)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_ENTRIES = ("forward", "__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__enter__")
# Weight normalisation, spectral normalisation and pruning; and how Transformers collects hidden states.
_RECORDABLE_HOOKS = ("torch.nn.utils.", "transformers.utils.")
_TRAITS = operator.attrgetter("shape", "dtype", "device", "requires_grad")
_MISSING = object()


class Watch:
    """All that the model's code can reach: attributes, what they hold, and the globals and closures it reads.

    An attribute of an object other than a module is followed only if some reachable code mentions its name.
    Values are compared by identity, almost all in C. Tensors may change in place: the program reads them afresh.
    """

    def __init__(self, model: nn.Module, arguments: Iterable[Any] = ()) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.functions: list[FunctionType] = []
        self._modules: list[nn.Module] = []
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._views: list[Iterable[Any]] = []
        self._names: list[tuple[Any, str, Any]] = []
        self._cells: list[tuple[Any, Any]] = []
        self._readers: list[Callable[[], Any]] = []
        self._generators: list[Any] = []
        self._mentioned = set(_ENTRIES)
        self._unmentioned: dict[str, list[Callable[[], Any]]] = defaultdict(list)
        pending = [model, *arguments]
        while pending:
            item = pending.pop()
            if not isinstance(item, PLAIN) and id(item) not in self._seen:
                self._seen[id(item)] = item
                pending += self._open(item)
        self._unmentioned.clear()
        names = {id(module): name for name, module in model.named_modules()}
        self.modules = [(names.get(id(module), type(module).__name__), module) for module in self._modules]
        self._before = self._now()

    def unchanged(self) -> bool:
        (objects, values), (old_objects, old_values) = self._now(), self._before
        return (
            len(objects) == len(old_objects)
            and all(map(operator.is_, objects, old_objects))
            and values == old_values
        )

    def restore(self) -> None:
        """Undo what a recording did to the state."""
        for container, saved in self._containers:
            if isinstance(container, dict):
                for key in container.keys() - saved.keys():
                    del container[key]
                container.update(saved)
            elif isinstance(container, np.ndarray):
                container[...] = saved
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(saved)
        for scope, name, saved in self._names:
            if scope.get(name, _MISSING) is not saved and isinstance(scope, dict):
                scope.pop(name) if saved is _MISSING else scope.update({name: saved})
        for cell, saved in self._cells:
            cell.cell_contents = saved

    def buffers(self) -> list[Tensor]:
        return [x for x in self.tensors.values() if type(x) is Tensor and not x.requires_grad]

    def draws(self) -> list[bytes]:
        """The states of the model's own random number generators."""
        # SystemRandom has no state, so every call counts as a draw from it.
        return [
            os.urandom(8) if isinstance(g, random.SystemRandom) else pickle.dumps(g) for g in self._generators
        ]

    def obstacle(self) -> str | None:
        """Why no recording can stand in for the model, if that is plain from its state."""
        if any(getattr(nn.modules.module, f"_global{table}", None) for table in _HOOKS):
            return "has hooks on every module, which a replay would skip"
        for name, module in self.modules:
            if isinstance(module, nn.SyncBatchNorm) and module.training and _ranks() > 1:
                raise BatchError(
                    "exact cannot train SyncBatchNorm: the ranks would wait for each other at different steps.\n"
                    "Leave out convert_sync_batchnorm; plain BatchNorm then sees each rank's own batch."
                )
            if not all(map(_is_recordable, chain.from_iterable(getattr(module, t).values() for t in _HOOKS))):
                place = f" on {name!r}" if name else ""
                return f"has a hook{place}, which a replay would skip"
        if any(nn.parameter.is_lazy(x) for x in self.tensors.values()):
            return "has parameters that its first call creates"
        return None

    def _now(self) -> tuple[list[Any], list[Any]]:
        objects = [
            *chain.from_iterable(self._views),
            *[scope.get(name, _MISSING) for scope, name, _ in self._names],
            *[cell.cell_contents for cell, _ in self._cells],
        ]
        tensors = [x for x in self.tensors.values() if not nn.parameter.is_lazy(x)]
        return objects, [*map(_TRAITS, tensors), *[read() for read in self._readers]]

    def _open(self, item: Any) -> Iterable[Any]:
        """Start watching one object, and return those that it leads to."""
        if isinstance(item, Tensor):
            if not item.is_nested:
                self.tensors[id(item)] = item
        elif isinstance(item, nn.Module):
            return self._open_module(item)
        elif isinstance(item, (dict, list, set, deque)):
            return [*self._contents(item), type(item)]
        elif isinstance(item, tuple):
            return item[:_LARGEST]
        elif isinstance(item, np.ndarray):
            if item.size <= _LARGEST and item.flags.writeable:
                self._containers.append((item, item.copy()))
                self._readers.append(item.tobytes)
        elif isinstance(item, (random.Random, np.random.Generator, np.random.RandomState)):
            self._generators.append(item)
        elif isinstance(item, contextvars.ContextVar):
            self._readers.append(lambda: id(item.get(None)))
        elif isinstance(item, partial):
            return [item.func, *item.args, *item.keywords.values()]
        elif isinstance(item, MethodType):
            return [item.__func__, item.__self__]
        elif isinstance(item, BuiltinMethodType):
            return [item.__self__]
        elif isinstance(item, (property, staticmethod, classmethod)):
            return [item.fget if isinstance(item, property) else item.__func__]
        elif isinstance(item, FunctionType):
            return self._open_function(item)
        elif isinstance(item, (type, ModuleType)):
            own = not _is_library(item.__module__ if isinstance(item, type) else item.__name__)
            return [*self._attributes(vars(item)), *getattr(item, "__mro__", ())] if own else ()
        elif isinstance(item, threading.local) or not _is_library(type(item).__module__):
            return self._open_object(item)
        else:
            return [getattr(item, "__wrapped__", None)] if callable(item) else ()
        return ()

    def _contents(self, container: Any) -> list[Any]:
        if len(container) > _LARGEST:
            self._readers.append(container.__len__)
            return []
        mapping = isinstance(container, dict)
        self._containers.append((container, dict(container) if mapping else list(container)))
        self._views.append(container.values() if mapping else container)
        return list(self._views[-1])

    def _name(self, scope: Any, name: str) -> Any:
        self._names.append((scope, name, scope.get(name, _MISSING)))
        return scope.get(name)

    def _when_mentioned(self, name: str, follow: Callable[[], Any]) -> list[Any]:
        if name in self._mentioned:
            return [follow()]
        self._unmentioned[name].append(follow)
        return []

    def _attributes(self, scope: Any) -> list[Any]:
        return [
            x for name in list(scope) for x in self._when_mentioned(name, partial(self._name, scope, name))
        ]

    def _open_object(self, item: Any) -> list[Any]:
        attributes = getattr(item, "__dict__", {})
        self._readers.append(attributes.__len__)
        found = [type(item), *self._attributes(attributes)]
        for name, member in chain.from_iterable(vars(kind).items() for kind in type(item).__mro__):
            if isinstance(member, MemberDescriptorType):
                self._readers.append(partial(_identity, item, name))
                found.append(getattr(item, name, None))
        return found

    def _open_module(self, module: nn.Module) -> list[Any]:
        self._modules.append(module)
        attributes = vars(module)
        names = list(attributes)
        if any(map(_is_recordable, module._forward_pre_hooks.values())):
            # Such a hook sets a tensor attribute on every call, before anything reads it.
            names = [name for name in names if not isinstance(attributes[name], Tensor)]
            for name in names:
                self._name(attributes, name)
        else:
            self._contents(attributes)
        found = [attributes[name] for name in names if name not in _BOOKKEEPING]
        for table in _TABLES:
            contents = self._contents(attributes[table]) if isinstance(attributes[table], dict) else []
            found += contents if table not in _HOOKS else []
        return [*found, type(module)]

    def _open_function(self, function: FunctionType) -> list[Any]:
        scope, found = function.__globals__, [getattr(function, "__wrapped__", None)]
        if _is_library(scope.get("__name__", "")):
            return found
        self.functions.append(function)
        globals_read, mentioned = _names_in(function.__code__)
        if mentioned & {"environ", "getenv"} - self._mentioned:
            self._readers.append(os.environ.copy)
        self._mentioned |= mentioned
        found += [follow() for name in mentioned for follow in self._unmentioned.pop(name, ())]
        found += [self._name(scope, name) for name in globals_read if name in scope]
        cells = [(cell, cell.cell_contents) for cell in function.__closure__ or () if _is_set(cell)]
        self._cells += cells
        return [
            *found,
            *(contents for _, contents in cells),
            function.__defaults__,
            *self._attributes(vars(function)),
        ]


class SavedTensors:
    """The values of some of a model's tensors, to undo a run that does not count."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._saved = [
            (x, x.detach().clone()) for x in tensors if x.layout == torch.strided and not x.is_meta
        ]

    def restore(self) -> bool:
        """Returns whether any had changed."""
        changed = [
            (x, saved) for x, saved in self._saved if x.shape == saved.shape and not torch.equal(x, saved)
        ]
        for tensor, saved in changed:
            # Through `data`, so that graphs which have saved the tensor stay valid.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(saved)
        return bool(changed)


def _identity(item: Any, name: str) -> Any:
    value = getattr(item, name, None)
    return repr(value) if isinstance(value, PLAIN) else id(value)


def _ranks() -> int:
    started = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if started else 1


def _is_recordable(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_RECORDABLE_HOOKS)


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_set(cell: Any) -> bool:
    try:
        return cell.cell_contents is not _MISSING
    except ValueError:
        return False


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that code reads or writes, and every word that it may use as an attribute's name."""
    steps = dis.get_instructions(code)
    used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    words = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(used.union(*(pair[0] for pair in inner))), frozenset(
        words.union(*(pair[1] for pair in inner))
    )
