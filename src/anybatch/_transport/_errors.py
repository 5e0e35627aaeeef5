"""An error that crosses a thread or a process as a value, to be raised again in the training loop."""

import pickle
import traceback
from typing import NoReturn

from anybatch._core import WorkerTraceback


class CapturedError:
    """An error on its way to the loop. When it is pickled, the text of its traceback goes along as its cause."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def reraise(self) -> NoReturn:
        raise self.error

    def __reduce__(self) -> tuple[object, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error))
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(f"{type(error).__name__}: {error}")
        return _from_worker, (error, trace)


def _from_worker(error: BaseException, trace: str) -> CapturedError:
    error.__cause__ = WorkerTraceback(f"\n{trace}")
    return CapturedError(error)


def add_note(error: BaseException, text: str) -> None:
    """Add a line to an error's traceback, on Python 3.11 and later."""
    if hasattr(error, "add_note"):
        error.add_note(text)
