"""Deciding what a path holds: images, a COCO file, a PaddleSeg list, TFRecords or videos."""

from __future__ import annotations

import glob
import mmap
import os
from collections.abc import Sequence

from anybatch._collate import to_source
from anybatch._core import BatchError, first_few
from anybatch._doctor._results import Skipped, pluralize
from anybatch._doctor._sources._base import FileDataset
from anybatch._doctor._sources._coco import CocoDataset
from anybatch._doctor._sources._detection_records import DetectionRecords
from anybatch._doctor._sources._folder import ImageFolder
from anybatch._doctor._sources._listing import (
    FilePath,
    FolderListing,
    is_video_path,
    list_folder,
    skipped_files,
)
from anybatch._doctor._sources._paddleseg import PaddleSegList
from anybatch._doctor._sources._tfrecord import begins_as_records, is_named_as_records
from anybatch._doctor._sources._videos import VideoFiles

_LISTS = (".txt", ".list", ".lst", ".csv", ".tsv")
_MOST_SEARCHED = 64
_MOST_NAMED = 6
_MOST_NEARBY = 16


def is_path_or_shards(dataset: object) -> bool:
    """Whether this is a path, or the paths of some shards."""
    if isinstance(dataset, (list, tuple)):
        return bool(dataset) and all(_is_shard(entry) for entry in dataset)
    return isinstance(dataset, (str, os.PathLike))


def _is_shard(entry: object) -> bool:
    if not isinstance(entry, (str, os.PathLike)) or not os.path.isfile(entry):
        return False
    return is_named_as_records(os.fspath(entry)) or begins_as_records(os.fspath(entry))


def open_file_dataset(
    location: FilePath | Sequence[FilePath],
    labels: FilePath | None,
    images: FilePath | None,
    decode: bool,
    limit: int | None,
) -> FileDataset:
    if isinstance(location, (str, os.PathLike)):
        opened = _open_path(os.fspath(location), labels, images, decode, limit)
    else:
        shards = [os.fspath(shard) for shard in location]
        opened = DetectionRecords(first_few(shards, 2), shards, decode, limit)
    if labels is not None and not os.path.isdir(opened.title):
        raise BatchError(f"labels goes with a folder of images. {opened.title} is none.")
    if images is not None and not isinstance(opened, (CocoDataset, PaddleSegList)):
        raise BatchError("images goes with a COCO file or a list file.")
    return opened


def _open_path(
    path: str, labels: FilePath | None, images: FilePath | None, decode: bool, limit: int | None
) -> FileDataset:
    if os.path.isdir(path):
        if images is not None:
            raise BatchError("images goes with a COCO file. For a folder of images, give that folder first.")
        listing = list_folder(path)
        dataset = None if labels is not None else _videos_or_records(path, listing, decode, limit)
        return _open_images(path, listing, labels, decode) if dataset is None else dataset
    if not os.path.exists(path):
        matches = sorted(filter(os.path.isfile, glob.glob(path)))
        if not matches:
            raise BatchError(f"There is no file or folder {path}.")
        if all(map(is_video_path, matches)):
            return VideoFiles(path, matches, decode)
        if shards := list(filter(_is_shard, matches)):
            return DetectionRecords(path, shards, decode, limit)
        raise BatchError(f"{path} matches {first_few(matches, 3)}. A pattern goes with TFRecords or videos.")
    if is_video_path(path):
        return VideoFiles(path, [path], decode)
    if path.lower().endswith(".json"):
        return CocoDataset(path, images, decode)
    if _is_shard(path):
        return DetectionRecords(path, [path], decode, limit)
    if path.lower().endswith(_LISTS):
        return PaddleSegList(path, images, decode)
    raise BatchError(
        f"{path} is none of the files that the doctor reads: a COCO file (.json), a PaddleSeg list (.txt), a "
        "PaddleSeg or PaddleDetection config (.yml), TFRecords or a video."
    )


def _videos_or_records(
    root: str, listing: FolderListing, decode: bool, limit: int | None
) -> FileDataset | None:
    """The folder's TFRecords if it has no images, or its videos if the images may be their thumbnails."""
    videos = list(filter(is_video_path, listing.others))
    shards = list(filter(is_named_as_records, listing.others))
    chosen: FileDataset
    if shards and not listing.images:
        chosen, used = DetectionRecords(root, shards, decode, limit), set(shards)
    elif videos and len(videos) >= len(listing.images):
        chosen, used = VideoFiles(root, videos, decode), set(videos)
    else:
        return None
    rest = [file for file in listing.others if file not in used]
    chosen.skipped += tuple(skipped_files(root, rest + listing.images, listing.closed))
    return chosen


def _open_images(
    root: FilePath, listing: FolderListing, labels: FilePath | None, decode: bool
) -> FileDataset:
    candidates = _coco_candidates(listing)
    if candidates and not listing.images and labels is None:
        return _without_images(root, listing, candidates, decode)
    folder = ImageFolder(root, labels, decode, listing)
    chosen: FileDataset = folder
    skipped = []
    if len(candidates) == 1:
        nearby = list(dict.fromkeys(map(os.path.dirname, folder.images)))[:_MOST_NEARBY]
        try:
            coco = CocoDataset(candidates[0], None, decode, [folder.root, *nearby])
        except (BatchError, OSError) as error:
            skipped.append(Skipped("annotations", str(error), files=(candidates[0],)))
        else:
            if coco.join(folder):
                chosen = coco
            else:
                message = (
                    f"{candidates[0]}, which lists none of the images here. Read it with "
                    f"ab.doctor({to_source(candidates[0])}, images=...)."
                )
                skipped.append(Skipped("annotations", message, files=(candidates[0],)))
    elif candidates:
        skipped.append(Skipped("annotations", _list_coco_calls(candidates), files=tuple(candidates)))
    if unpaired := folder.like_labels():
        chosen.unpaired = frozenset(unpaired)
        message = (
            f"The classes in {pluralize(len(unpaired), 'file')} named like labels, such as {unpaired[0]}. They were "
            "read as images. Give the images' folder, and theirs as labels=."
        )
        skipped.append(Skipped("annotations", message, files=tuple(unpaired)))
    rest = [file for file in folder.rest.others if file not in candidates]
    chosen.skipped = (*skipped, *skipped_files(root, rest + folder.rest.images, folder.rest.closed))
    return chosen


def _without_images(
    root: FilePath, listing: FolderListing, candidates: list[str], decode: bool
) -> CocoDataset:
    if len(candidates) > 1:
        raise BatchError(
            f"There are no images under {os.fspath(root)}. It holds {_list_coco_calls(candidates)}"
        )
    coco = CocoDataset(candidates[0], None, decode)
    rest = [file for file in listing.others if file not in candidates]
    coco.skipped = tuple(skipped_files(root, rest, listing.closed))
    return coco


def _list_coco_calls(files: list[str]) -> str:
    calls = [f"ab.doctor({to_source(file)})" for file in files[:_MOST_NAMED]]
    return f"{pluralize(len(files), 'COCO file')}. Read each by itself: {', '.join(calls)}."


def _coco_candidates(listing: FolderListing) -> list[str]:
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
