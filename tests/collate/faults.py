"""Catching an error and running the fix that it prints."""

import pytest

import anybatch as ab


def fault(samples, collate=ab.collate, *, match):
    with pytest.raises(ab.BatchError, match=f"(?s){match}") as caught:
        collate(samples)
    return str(caught.value)


def fixes(message, **blanks):
    """Every collator that an error offers for pasting, with the blanks that are given filled in.

    One with any other blank is left out, once the message is seen to say what goes there.
    """
    names = {name: getattr(ab, name) for name in ("Collate", *LAYOUTS)} | blanks
    pasted, unfilled = [], []
    for line in message.splitlines():
        if line.startswith("  Collate("):
            try:
                pasted.append(eval(line.strip(), names))
            except NameError as error:
                unfilled.append(error.name)
    assert all(f"For {name}, put " in message for name in unfilled)
    assert pasted, message
    return pasted


def mended(samples, collate=ab.collate, *, match, **blanks):
    """The batch that the first fix gives. The others must run too."""
    batches = [fix(samples) for fix in fixes(fault(samples, collate, match=match), **blanks)]
    return batches[0]


LAYOUTS = ("Drop", "Fields", "Flatten", "Keep", "Nested", "Pack", "Pad", "Stack")
