"""Python imports this as it starts under `anybatch run`. See `anybatch._run._environment`.

A script may start a Python of another version or environment, which finds this file too. So its syntax
is that of any Python, and without anybatch it does nothing.
"""

import os
import sys


def _start():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this_module = sys.modules.pop("sitecustomize")
    try:
        # The environment's own, which this file has hidden.
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)
        _patch()


def _patch():
    # type: () -> None
    try:
        from anybatch._run import patch_from_environment
    except (ImportError, SyntaxError):
        return
    patch_from_environment()


_start()
