"""Finding the dataset that `module:name` or `file.py:name` stands for."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType

from anybatch._core import BatchError


def load_target(target: str) -> object:
    """The named object or, if it is a class or a function, what it returns when called with no arguments."""
    location, _, name = target.rpartition(":")
    name = name.removesuffix("()")
    if not location or not all(part.isidentifier() for part in name.split(".")):
        raise BatchError(
            f"{target} is no file or folder, nor of the form package.module:name or file.py:name."
        )
    sys.path.insert(0, os.getcwd())
    found: object = _from_file(Path(location)) if location.endswith(".py") else _from_module(location)
    for part in name.split("."):
        if not hasattr(found, part):
            message = f"{location} has no {name!r}."
            for guess in get_close_matches(part, dir(found), 1):
                message += f" Did you mean {guess!r}?"
            raise BatchError(message)
        found = getattr(found, part)
    is_dataset = hasattr(type(found), "__getitem__") or hasattr(type(found), "__iter__")
    if not callable(found) or (is_dataset and not inspect.isclass(found)):
        return found
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError) as error:
        raise BatchError(f"Cannot call {name}: {error}. Name a function that takes no arguments.") from error
    with _users_code(f"Calling {name}()"):
        return found()


def _from_module(name: str) -> ModuleType:
    with _users_code(f"Importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise BatchError(f"There is no module {name!r} in this folder or among the installed packages.")


def _from_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise BatchError(f"There is no file {file}.")
    # As for a script, its neighbours can be imported. Under its own name, spawned workers find it too.
    sys.path.insert(0, str(file.resolve().parent))
    name = file.stem if file.stem not in sys.modules else f"_anybatch_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _users_code(f"Importing {file}"):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(action: str) -> Iterator[None]:
    """Hide our own arguments from a script that parses them, and say where it fails."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if "importlib" not in frame.filename and frame.filename != __file__
        ]
        lines = [*traceback.format_list(frames[-3:]), *traceback.format_exception_only(error)]
        raise BatchError(f"{action} failed:\n{''.join(lines).rstrip()}") from error
    finally:
        sys.argv = arguments
