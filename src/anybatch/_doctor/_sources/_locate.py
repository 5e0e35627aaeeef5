r"""Finding a file by a name that was written on another machine.

Annotation tools store the name that they saw: `C:\work\Images\A.JPG`, `/data/upload/3/a%20b.jpg`. Such a
name stands for the file whose path under the images' folder is the longest tail of it, in any letter case.
The fix that `_fixes.local_name` prints follows the same rule, so change the two together.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from unicodedata import normalize
from urllib.parse import unquote

_FOREIGN = re.compile(r"\\|^[A-Za-z]:|^/|://")
_PROBED = 50


def is_foreign(name: str) -> bool:
    """Whether a name cannot be a portable path under some folder, whatever that folder holds."""
    return bool(_FOREIGN.search(name))


def _key(name: str) -> str:
    return normalize("NFKC", unquote(name)).strip().casefold()


class FileLocator:
    """Lists each folder once, however many names lead through it."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[str, list[str]]] = {}

    def find(self, root: str, name: str) -> str | None:
        """The path under `root` that `name` stands for, which is `name` itself if that opens."""
        if os.path.isfile(os.path.join(root, name)):
            return name
        # Label Studio puts the path of a local file after "?d=".
        parts = re.split(r"[\\/]+|\?d=", _key(name))
        for start in range(len(parts)):
            found = self._follow(root, parts[start:])
            if len(found) == 1:
                return found[0]
            if found:
                return None  # They differ in letter case alone.
        return None

    def _follow(self, folder: str, parts: list[str]) -> list[str]:
        found = []
        for entry in self._entries(folder).get(parts[0], ()):
            inner = os.path.join(folder, entry)
            if len(parts) > 1:
                found += [f"{entry}/{rest}" for rest in self._follow(inner, parts[1:])]
            elif os.path.isfile(inner):
                found.append(entry)
        return found

    def _entries(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._folders:
            entries: dict[str, list[str]] = {}
            try:
                for entry in os.listdir(folder or "."):
                    entries.setdefault(_key(entry), []).append(entry)
            except (OSError, ValueError):
                pass
            self._folders[folder] = entries
        return self._folders[folder]


def likeliest_folder(folders: Sequence[str], names: Sequence[str]) -> str:
    """The first folder that holds the most of a spread of the names, or nothing if none holds any."""
    locator = FileLocator()
    names = names[:: len(names) // _PROBED + 1]
    best, best_score = "", (0, 0)
    for folder in folders:
        found = as_written = 0
        for name in names:
            local = locator.find(folder, name)
            found += local is not None
            as_written += local == name
        if (found, as_written) > best_score:
            best, best_score = folder, (found, as_written)
    return best


def is_foreign_spelling(file: str) -> bool:
    """Whether a file that does not open is named as on another system, by its slashes or its letter case."""
    if os.sep != "\\" and ("\\" in file or re.match(r"[A-Za-z]:/", file)):
        return True
    folder, name = os.path.split(file)
    try:
        return _key(name) in map(_key, os.listdir(folder or ".")) and not os.path.lexists(file)
    except (OSError, ValueError):
        return False
