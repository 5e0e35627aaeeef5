"""Types for the subcommands' options."""

from argparse import ArgumentTypeError
from collections.abc import Callable


def at_least(least: int) -> Callable[[str], int]:
    """A whole number, which may be written as 8_000_000 or 8e6."""

    def integer(text: str) -> int:
        number = float(text)
        if not number.is_integer() or not least <= number <= 2**53:
            raise ArgumentTypeError(f"must be a whole number from {least} to 2**53; got {text}")
        return int(number)

    return integer
