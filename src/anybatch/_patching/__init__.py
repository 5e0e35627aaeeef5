"""What `anybatch run` needs to change a library inside a running program, and to take that back.

    _options        the options of `anybatch run` and `anybatch.patch`
    _imports        waits until the program imports a library
    _patcher        replaces attributes and functions, and remembers how to undo that
    _notices        prints what has been changed
    _sample_files   adds the samples' file names to an error

This package is imported before the user's script. It must not import NumPy, which reads settings such as
`OMP_NUM_THREADS` as it loads: the script may be about to set them.
"""

from anybatch._patching._notices import OnceNotice, notify
from anybatch._patching._options import PatchOptions
from anybatch._patching._patcher import Batching, Patcher
from anybatch._patching._sample_files import add_sample_files

__all__ = ["Batching", "OnceNotice", "PatchOptions", "Patcher", "add_sample_files", "notify"]
