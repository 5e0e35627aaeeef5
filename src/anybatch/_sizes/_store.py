"""Size tables on disk."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from anybatch._core import Array, newer_format
from anybatch._plan import Sizes, read_table

VERSION = 1


def save_sizes(sizes: Sizes, path: str | os.PathLike[str]) -> None:
    """Write sizes to a NumPy archive at exactly `path`. Ranks may all write it at once.

    Examples:
        >>> import tempfile, anybatch as ab
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ab.save_sizes({"image": [(480, 640), (640, 427)]}, f"{folder}/sizes.npz")
        ...     ab.load_sizes(f"{folder}/sizes.npz")["image"].tolist()
        [[480, 640], [640, 427]]
    """
    schema, columns = read_table(sizes)
    header = {"version": VERSION, "fields": [field.name for field in schema.fields] if schema.named else None}
    tables = [columns[field.axes][0] if field.flat else columns[field.axes].T for field in schema.fields]
    draft = Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            np.savez_compressed(file, *tables, anybatch_sizes=json.dumps(header))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load_sizes(path: str | os.PathLike[str]) -> Array | dict[Any, Array]:
    """Read what `save_sizes` wrote: int64 arrays, alone or by field. Nothing is unpickled."""
    with open(path, "rb") as file:
        try:
            archive: Mapping[str, Array] = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(archive["anybatch_sizes"].item())
            if header["version"] <= VERSION:
                if header["fields"] is None:
                    return archive["arr_0"].astype(np.int64)
                names = [tuple(name) if isinstance(name, list) else name for name in header["fields"]]
                return {name: archive[f"arr_{at}"].astype(np.int64) for at, name in enumerate(names)}
        except Exception as error:  # A damaged archive fails in many ways, from zlib's to the tokenizer's.
            raise ValueError(
                f"{os.fspath(path)} is damaged, or was not written by save_sizes ({error}). Read a table of "
                "another format with its own library, and pass the array as sizes. Or find the sizes again, and "
                "save them at a path that may be overwritten:\n"
                "  ab.save_sizes(ab.find_sizes(dataset), PATH)"
            ) from error
    raise newer_format(os.fspath(path), header["version"], VERSION)
