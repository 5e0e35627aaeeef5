"""A folder of images, and their label files, as a dataset."""

from __future__ import annotations

import os
import re
from pathlib import Path

from anybatch._core import BatchError, first_few
from anybatch._doctor._sources._base import FileDataset, LazyImage
from anybatch._doctor._sources._listing import FilePath, FolderListing, list_folder, skipped_files
from anybatch._sizes import IMAGE_SUFFIXES

_LABEL_NAME = re.compile(
    r"(?<![a-z])(mask|label|segmentation|annotation|trimap|gt(?![a-z])|gtfine)", re.IGNORECASE
)


_LABEL_FOLDERS = ("labels", "masks", "annotations")


class ImageFolder(FileDataset):
    """Every image under a folder in sorted order, each with the label file of the same name.

    `rest` is all else that the folders hold. `listing` is the folder's, if it has been made already.
    """

    def __init__(
        self, root: FilePath, labels: FilePath | None, decode: bool, listing: FolderListing | None = None
    ) -> None:
        self.title = self.root = os.fspath(root)
        self.decode = decode
        listing = listing or list_folder(root)
        _need_images(root, listing)
        images = listing.images
        label_listing = FolderListing()
        if labels is not None:
            label_listing = list_folder(labels)
            _need_images(labels, label_listing)
        elif label_folder := _find_label_folder(root, images):
            root, labels = Path(root, "images"), label_folder
            label_listing.images = _under(label_folder, images)
            images = _under(root, images)

        label_files = set(label_listing.images)
        self.images = [file for file in images if file not in label_files]
        if not self.images:
            raise BatchError(f"The images and the labels are the same files, in {root}. Give two folders.")
        self.labels: dict[str, str] = {}
        if labels is not None:
            self.labels = _pair(self.images, root, label_listing.images, labels)
            if not self.labels:
                raise BatchError(
                    "No label file has the name of an image, so they cannot be paired.\n"
                    f"  images: {first_few(self.images, 3)}\n  labels: {first_few(label_listing.images, 3)}"
                )
            self.unused = tuple(sorted(label_files - set(self.labels.values())))
        used = label_files.union(self.images)
        self.rest = FolderListing(
            images=[file for file in listing.images if file not in used],
            others=list(dict.fromkeys(listing.others + label_listing.others)),
            closed=list(dict.fromkeys(listing.closed + label_listing.closed)),
        )

    def like_labels(self) -> list[str]:
        """The files that are read as images though their names say label, unless all of them do."""
        found = []
        for file in self.images:
            if _LABEL_NAME.search(file.removeprefix(os.fspath(Path(self.root)))):
                found.append(file)
        return found if len(found) < len(self.images) else []

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, LazyImage]:
        return {key: LazyImage(file, self.decode) for key, file in zip(("image", "label"), self.files(index))}

    def files(self, index: int) -> list[str]:
        image = self.images[index]
        if image in self.labels:
            return [image, self.labels[image]]
        return [image]


def _find_label_folder(root: FilePath, files: list[str]) -> Path | None:
    """The folder beside `images/` that has labels for it, if there is one."""
    image_folder = Path(root, "images")
    images = _under(image_folder, files)
    if not images:
        return None
    for name in _LABEL_FOLDERS:
        label_folder = Path(root, name)
        if _pair(images, image_folder, _under(label_folder, files), label_folder):
            return label_folder
    return None


def _under(folder: Path, files: list[str]) -> list[str]:
    start = os.path.join(folder, "")
    return [file for file in files if file.removeprefix(os.curdir + os.sep).startswith(start)]


def _need_images(root: FilePath, listing: FolderListing) -> None:
    if listing.images:
        return
    lines = [f"There are no images under {os.fspath(root)}. Looked for: {' '.join(IMAGE_SUFFIXES)}"]
    for entry in skipped_files(root, listing.others, listing.closed):
        lines.append(f"It holds {entry.message}")
    raise BatchError("\n".join(lines))


def _pair(images: list[str], root: FilePath, labels: list[str], label_root: FilePath) -> dict[str, str]:
    """Each image's label: the one of the same name, or of that name with an ending such as "_mask"."""

    def stem(file: str, under: FilePath) -> str:
        return os.path.splitext(os.path.relpath(file, under))[0].casefold()

    by_stem = {stem(file, label_root): file for file in labels}
    shortened = {re.sub(r"[_.-][a-z]+$", "", name): file for name, file in by_stem.items()}
    partners = {}
    for image in images:
        name = stem(image, root)
        if label := by_stem.get(name) or shortened.get(name):
            partners[image] = label
    return partners
