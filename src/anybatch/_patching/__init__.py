"""What `anybatch run` needs to change a library inside a running program, and to take that back.

This package is imported before the user's script. It must not import NumPy, which reads settings such as
`OMP_NUM_THREADS` as it loads: the script may be about to set them.
"""

from anybatch._patching._faults import name_files
from anybatch._patching._notices import Notice, tell
from anybatch._patching._options import PatchOptions
from anybatch._patching._patches import Batching, Patches

__all__ = ["Batching", "Notice", "PatchOptions", "Patches", "name_files", "tell"]
