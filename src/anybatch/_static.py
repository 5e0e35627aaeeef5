"""Pickles of release 0.1.0 name `Shapes` in this module. Nothing else imports it."""

from anybatch._core import Shapes

__all__ = ["Shapes"]
