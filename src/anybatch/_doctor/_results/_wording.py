"""Text for messages."""

from __future__ import annotations

import reprlib


def pluralize(count: int, noun: str) -> str:
    """As in "1 file" and "1,200 files"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def printable(text: object) -> str:
    """Text from a dataset with its control characters escaped, so that it cannot act on a terminal."""
    characters = []
    for character in str(text):
        if not character.isprintable():
            character = character.encode("unicode_escape").decode()
        characters.append(character)
    return "".join(characters)


def short_repr(value: object) -> str:
    return reprlib.repr(value)
