"""What lies under a folder, and an account of the part that the doctor does not open."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from anybatch._core import BatchError, first_few
from anybatch._doctor._results import Skipped, pluralize
from anybatch._sizes import is_image_path

FilePath: TypeAlias = str | os.PathLike[str]

_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
_ANNOTATIONS = (".json", ".jsonl", ".ndjson", ".geojson", ".xml", ".txt", ".csv", ".tsv", ".yaml", ".yml")
_VIDEOS = (
    ".mp4",
    ".avi",
    ".mov",
    ".mkv",
    ".webm",
    ".mpg",
    ".mpeg",
    ".m4v",
    ".wmv",
    ".flv",
    ".3gp",
    ".ogv",
    ".mts",
)


@dataclass
class FolderListing:
    """Files in sorted order. `closed` are the folders that are hidden or that could not be listed."""

    images: list[str] = dataclasses.field(default_factory=list)
    others: list[str] = dataclasses.field(default_factory=list)
    closed: list[str] = dataclasses.field(default_factory=list)


def list_folder(root: FilePath) -> FolderListing:
    if not os.path.isdir(root):
        raise BatchError(f"There is no folder {os.fspath(root)}.")
    listing, visited = FolderListing(), set()

    def refused(error: OSError) -> None:
        listing.closed.append(error.filename)

    for folder, folders, names in os.walk(Path(root), onerror=refused, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        for name in sorted(folders):
            if name.startswith("."):
                listing.closed.append(os.path.join(folder, name))
        folders[:] = sorted(filter(_is_visible, folders))
        for name in sorted(filter(_is_visible, names)):
            files = listing.images if is_image_path(name) else listing.others
            files.append(os.path.join(folder, name))
    return listing


def is_video_path(file: str) -> bool:
    return file.lower().endswith(_VIDEOS)


def _is_visible(name: str) -> bool:
    # Hidden files include the "._name.jpg" that macOS leaves in archives, which are not images.
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def skipped_files(root: FilePath, files: Iterable[str], closed: Sequence[str] = ()) -> list[Skipped]:
    """An entry for each sort of file among `files`, and one for the `closed` folders."""
    annotations, videos, images, others = [], [], [], []
    for file in files:
        if file.lower().endswith(_ANNOTATIONS):
            annotations.append(file)
        elif is_video_path(file):
            videos.append(file)
        elif is_image_path(file):
            images.append(file)
        else:
            others.append(file)

    def list_names(paths: Sequence[str]) -> str:
        shown = [os.path.relpath(path, root) for path in paths[:3]]
        return first_few([*shown, *paths[3:]], 3)

    skipped = []
    if annotations:
        message = (
            f"{pluralize(len(annotations), 'file')} that may hold annotations: {list_names(annotations)}. Of such "
            "files the doctor finds COCO alone. Name a PaddleSeg list, or pass the dataset that reads the format."
        )
        skipped.append(Skipped("annotations", message, files=tuple(annotations)))
    if videos:
        message = (
            f"{pluralize(len(videos), 'video')}: {list_names(videos)}. Examine them in a folder of their own."
        )
        skipped.append(Skipped("files", message, files=tuple(videos)))
    if images:
        folders = list(dict.fromkeys(map(os.path.dirname, images)))
        message = f"{pluralize(len(images), 'image')} in other folders: {list_names(folders)}. Examine each by itself."
        skipped.append(Skipped("files", message, files=tuple(images)))
    if others:
        suffixes = sorted({os.path.splitext(file)[1].lower() or "no suffix" for file in others})
        message = (
            f"{pluralize(len(others), 'file')} of another type ({first_few(suffixes)}): {list_names(others)}."
        )
        skipped.append(Skipped("files", message, files=tuple(others)))
    if closed:
        message = f"{pluralize(len(closed), 'folder')}, hidden or not readable: {list_names(closed)}."
        skipped.append(Skipped("files", message, files=tuple(closed)))
    return skipped
