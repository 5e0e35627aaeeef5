"""The doctor for PaddleSeg's and PaddleDetection's configs, and so the doctor's entry."""

from anybatch._toolkits.configs._entry import doctor

__all__ = ["doctor"]
