"""How the options of `anybatch run` reach the script, and every Python process that it starts.

The command does not run the script inside itself. It starts a plain `python script.py`, with the folder
`startup` on `PYTHONPATH`, whose `sitecustomize` applies the patches. So `__main__`, tracebacks, signals
and the exit status are Python's own, and spawned workers and the ranks of a launcher are patched too.
`torchrun -m anybatch run train.py` works as well.
"""

import json
import os
from dataclasses import asdict

from anybatch._patching import PatchOptions
from anybatch._run._patch import apply_patches

_VARIABLE = "ANYBATCH_RUN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def environment_for(options: PatchOptions) -> dict[str, str]:
    """The environment in which Python starts with the patches applied."""
    search_path = [_STARTUP]
    if os.environ.get("PYTHONPATH"):
        search_path.append(os.environ["PYTHONPATH"])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path), _VARIABLE: json.dumps(asdict(options))}


def patch_from_environment() -> None:
    if _VARIABLE in os.environ:
        apply_patches(PatchOptions(**json.loads(os.environ[_VARIABLE])))
