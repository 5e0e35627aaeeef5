"""Deciding what a path holds: a COCO file, a folder of images, or a folder with a COCO file in it."""

from __future__ import annotations

import mmap
import os

from anybatch._collate._layouts import source
from anybatch._doctor._coco import Coco
from anybatch._doctor._listing import Listing, Location, list_folder, unopened
from anybatch._doctor._skipped import Skipped, counted
from anybatch._doctor._sources import Folder, Source
from anybatch._errors import BatchError

_MOST_SEARCHED = 64
_MOST_NAMED = 6
_MOST_NEARBY = 16


def open_source(location: Location, labels: Location | None, images: Location | None, decode: bool) -> Source:
    if os.path.isdir(location):
        if images is not None:
            raise BatchError("images goes with a COCO file. For a folder of images, give that folder first.")
        return _open_folder(location, labels, decode)
    if not os.path.exists(location):
        raise BatchError(f"There is no file or folder {os.fspath(location)}.")
    if not os.fspath(location).lower().endswith(".json"):
        raise BatchError(f"{os.fspath(location)} is neither a folder of images nor a COCO file (.json).")
    if labels is not None:
        raise BatchError("labels goes with a folder of images. A COCO file holds its own.")
    return Coco(location, images, decode)


def _open_folder(root: Location, labels: Location | None, decode: bool) -> Source:
    listing = list_folder(root)
    candidates = _coco_candidates(listing)
    if candidates and not listing.images and labels is None:
        return _without_images(root, listing, candidates, decode)
    folder = Folder(root, labels, decode, listing)
    chosen: Source = folder
    skipped = []
    if len(candidates) == 1:
        nearby = list(dict.fromkeys(map(os.path.dirname, folder.images)))[:_MOST_NEARBY]
        try:
            coco = Coco(candidates[0], None, decode, [folder.root, *nearby])
        except (BatchError, OSError) as error:
            skipped.append(Skipped("annotations", str(error), files=(candidates[0],)))
        else:
            if coco.join(folder):
                chosen = coco
            else:
                message = (
                    f"{candidates[0]}, which lists none of the images here. Read it with "
                    f"ab.doctor({source(candidates[0])}, images=...)."
                )
                skipped.append(Skipped("annotations", message, files=(candidates[0],)))
    elif candidates:
        skipped.append(Skipped("annotations", _choice(candidates), files=tuple(candidates)))
    if unpaired := folder.like_labels():
        chosen.unpaired = frozenset(unpaired)
        message = (
            f"The classes in {counted(len(unpaired), 'file')} named like labels, such as {unpaired[0]}. They were "
            "read as images. Give the images' folder, and theirs as labels=."
        )
        skipped.append(Skipped("annotations", message, files=tuple(unpaired)))
    rest = [file for file in folder.rest.others if file not in candidates]
    chosen.skipped = (*skipped, *unopened(root, rest + folder.rest.images, folder.rest.closed))
    return chosen


def _without_images(root: Location, listing: Listing, candidates: list[str], decode: bool) -> Coco:
    if len(candidates) > 1:
        raise BatchError(f"There are no images under {os.fspath(root)}. It holds {_choice(candidates)}")
    coco = Coco(candidates[0], None, decode)
    rest = [file for file in listing.others if file not in candidates]
    coco.skipped = tuple(unopened(root, rest, listing.closed))
    return coco


def _choice(files: list[str]) -> str:
    calls = [f"ab.doctor({source(file)})" for file in files[:_MOST_NAMED]]
    return f"{counted(len(files), 'COCO file')}. Read each by itself: {', '.join(calls)}."


def _coco_candidates(listing: Listing) -> list[str]:
    """The JSON files that look like COCO. They are not parsed, since one may take a minute."""
    # labelme and Supervisely write a file for each image, under its name.
    taken: set[str] = set()
    for image in listing.images:
        name = os.path.basename(image)
        taken.update((name, os.path.splitext(name)[0]))
    files = []
    for file in listing.others:
        stem, suffix = os.path.splitext(os.path.basename(file))
        if suffix.lower() == ".json" and stem not in taken:
            files.append(file)
    files.sort(key=lambda file: file.count(os.sep))
    return list(filter(_mentions_images, files[:_MOST_SEARCHED]))


def _mentions_images(file: str) -> bool:
    if not os.path.isfile(file):
        return False
    try:
        with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b'"images"') >= 0 and content.find(b'"id"') >= 0
    except (OSError, ValueError):
        return False
