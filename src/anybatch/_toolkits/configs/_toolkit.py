"""Importing a toolkit as its scripts would, and the commands that run those scripts."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from anybatch._core import BatchError

# For each package, the toolkit's title and its name on PyPI.
_NAMES = {"paddleseg": ("PaddleSeg", "paddleseg"), "ppdet": ("PaddleDetection", "paddledet")}


def import_toolkit(package: str) -> ModuleType:
    """The one that is loaded, or else a checkout in the working folder, or else the installed one."""
    title, distribution = _NAMES[package]
    here = os.getcwd()
    is_checkout = os.path.isfile(os.path.join(here, package, "__init__.py"))
    if is_checkout:
        sys.path.insert(0, here)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return import_module(package)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise ModuleNotFoundError(
                f"This is a {title} config, and its datasets are read with {title}'s own classes. Run the doctor "
                f"where you train: in the folder of the checkout, or after\n  pip install {distribution}",
                name=package,
            ) from error
        raise BatchError(f"{title} is here, but importing it failed: {describe_error(error)}") from error
    finally:
        if is_checkout:
            sys.path.remove(here)


def describe_toolkit(toolkit: ModuleType) -> str:
    title, _ = _NAMES[toolkit.__name__]
    return f"{title} in {os.path.dirname(toolkit.__file__ or '')}"


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextmanager
def building(what: str) -> Iterator[None]:
    """Say what the toolkit was making when it raised."""
    try:
        yield
    except BatchError:
        raise
    except (Exception, SystemExit) as error:
        raise BatchError(f"{what} cannot be built: {describe_error(error)}") from error


def script_path(name: str) -> str:
    """PaddleSeg moved its scripts to tools/ in 2.7, where PaddleDetection's have always been."""
    return name if os.path.isfile(name) else f"tools/{name}"


def run_command(*arguments: str) -> str:
    words = ["anybatch", "run", *arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
