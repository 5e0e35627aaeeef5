"""Text for messages."""

from __future__ import annotations

import reprlib


def pluralize(count: int, noun: str) -> str:
    """As in "1 file" and "1,200 files"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def printable(text: object) -> str:
    """Text from a dataset with its control characters spelt out, so that it cannot act on a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def short_repr(value: object) -> str:
    return reprlib.repr(value)
