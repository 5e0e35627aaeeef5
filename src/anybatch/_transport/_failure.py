"""An error that crosses a thread or a process as a value."""

import pickle
import traceback
from typing import Any, NoReturn

from anybatch._core import _InWorker


class Failure:
    """An error on its way to the caller. Pickled, it takes the text of its traceback along."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def throw(self) -> NoReturn:
        raise self.error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error))
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(f"{type(error).__name__}: {error}")
        return _from_worker, (error, trace)


def _from_worker(error: BaseException, trace: str) -> Failure:
    error.__cause__ = _InWorker(f"\n{trace}")
    return Failure(error)
