"""`anybatch run` and `anybatch.patch`: mending the batches of a program that has no line about anybatch.

This package is imported before the user's script, and must not import NumPy or a framework.
"""

from anybatch._run._environment import environment_for, patch_from_environment
from anybatch._run._patch import Patch, patch

__all__ = ["Patch", "environment_for", "patch", "patch_from_environment"]
