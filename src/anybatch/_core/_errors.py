"""The one error and the one warning that anybatch raises about data."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

# The optional dependencies that are installed under another name than they are imported by.
_DISTRIBUTIONS = {"PIL": "pillow", "paddle": "paddlepaddle", "skimage": "scikit-image", "yaml": "pyyaml"}


class BatchError(ValueError):
    """Samples cannot be batched as asked. The message names the field, the samples and a fix."""

    # All state is in the message: a worker process passes on only the class and one string.
    __module__ = "anybatch"

    def __init__(self, message: str = "") -> None:
        # PyTorch builds the error again around the worker's whole traceback. The message is taken back
        # out, so that it reads the same with and without workers.
        trace, found, original = message.rpartition("\nanybatch.BatchError: ")
        if found and message.startswith("Caught BatchError "):
            message = original.rstrip("\n")
            self.__cause__ = WorkerTraceback(trace)
        super().__init__(message)


class WorkerTraceback(Exception):
    """The traceback of an error that a worker process raised."""


class BatchWarning(UserWarning):
    """Batching goes on, but probably not as the caller intends."""

    __module__ = "anybatch"


def first_few(items: Sequence[object], limit: int = 5) -> str:
    """List the first few items and count the rest."""
    shown = ", ".join(str(item) for item in items[:limit])
    if len(items) <= limit:
        return shown
    return f"{shown} and {len(items) - limit:,} more"


def import_optional(module: str) -> ModuleType:
    """Import an optional dependency, or raise with the command that installs it."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        distribution = _DISTRIBUTIONS.get(package, package)
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed. Install it with:\n  pip install {distribution}",
            name=package,
        ) from error


def newer_format(what: str, version: object, newest: int) -> BatchError:
    """The error for stored data that a later release wrote."""
    return BatchError(
        f"{what} has format version {version}, and this anybatch reads up to {newest}. "
        "Upgrade anybatch. In your clone of it, run:\n  git pull && pip install ."
    )


def worker_died(index: int) -> BatchError:
    """The error for a process that ended while it was reading a dataset, from `index` on."""
    return BatchError(
        f"A worker process died at or soon after dataset index {index}: a decoder crashed, or "
        "memory ran out. To see where, read without workers under `python -X faulthandler`."
    )
