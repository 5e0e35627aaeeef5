"""Finding out which field, which files and which transform break a batch."""

from anybatch._doctor._examine import doctor

__all__ = ["doctor"]
