"""Catching an error and running the fix that it prints."""

import pytest

import anybatch as ab


def fault(samples, collate=ab.collate, *, match):
    with pytest.raises(ab.BatchError, match=f"(?s){match}") as caught:
        collate(samples)
    return str(caught.value)


def fixes(message):
    """Every collator that an error offers for pasting."""
    lines = [line.strip() for line in message.splitlines() if line.startswith("  Collate(")]
    assert lines, message
    return [eval(line, {name: getattr(ab, name) for name in ("Collate", *LAYOUTS)}) for line in lines]


def mended(samples, collate=ab.collate, *, match):
    """The batch that the first fix gives. The others must run too."""
    batches = [fix(samples) for fix in fixes(fault(samples, collate, match=match))]
    return batches[0]


LAYOUTS = ("Drop", "Fields", "Keep", "Nested", "Pack", "Pad", "Stack")
