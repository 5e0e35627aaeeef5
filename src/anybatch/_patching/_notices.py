"""The lines on standard error that say what has been changed."""

import multiprocessing
import sys


def notify(message: str) -> None:
    print(f"anybatch: {message}", file=sys.stderr, flush=True)


class OnceNotice:
    """A line that is printed once, by whichever of a loader's workers has the first reason to."""

    def __init__(self) -> None:
        self._printed = multiprocessing.RawValue("b", 0)

    def print(self, message: str) -> None:
        if not self._printed.value:
            self._printed.value = 1
            notify(message)
