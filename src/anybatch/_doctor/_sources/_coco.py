"""A COCO file and its image files as a dataset."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from anybatch._core import BatchError
from anybatch._doctor._results import Flaw, pluralize, short_repr
from anybatch._doctor._sources._base import FileDataset, LazyImage
from anybatch._doctor._sources._coco_annotations import ImageSize
from anybatch._doctor._sources._coco_file import ImageRecord, parse_coco
from anybatch._doctor._sources._folder import ImageFolder
from anybatch._doctor._sources._listing import FilePath
from anybatch._doctor._sources._locate import FileLocator, is_foreign, likeliest_folder
from anybatch._sizes import ImageHeader


class CocoAnnotations(list[dict[str, Any]]):
    """One image's annotations as the file has them. `canvas_size` is the size on record, if there is one."""

    def __init__(self, entries: Iterable[dict[str, Any]], canvas_size: ImageSize | None) -> None:
        super().__init__(entries)
        self.canvas_size = canvas_size


class CocoDataset(FileDataset):
    """Without the image files, the sizes on record stand in for them.

    `nearby` are further folders in which the images may be.
    """

    def __init__(
        self, file: FilePath, images: FilePath | None, decode: bool, nearby: Sequence[str] = ()
    ) -> None:
        if images is not None and not os.path.isdir(images):
            raise BatchError(f"There is no folder {os.fspath(images)}.")
        self.file = self.title = os.fspath(file)
        self.decode = decode
        self.content = parse_coco(file)
        self.records = self.content.records
        self.unlisted: list[str] = []
        """Image files that have no record, and that are read after those that have one."""
        self._labels: dict[str, str] = {}

        if images is None:
            names = [record.name for record in self.records if record.name]
            self.root = likeliest_folder([*_usual_folders(Path(file)), *nearby], names)
        else:
            self.root = os.fspath(images)
        if not self.root:
            self.title += " (sizes on record; the image files were not found)"
        self._files = self._locate(FileLocator())

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, object]:
        record = self.records[index]
        files = self.files(index)
        sample: dict[str, object] = {}
        if self.root and record.name:
            sample["image"] = LazyImage(files[0], self.decode)
        elif record.size:
            sample["image"] = ImageHeader(*record.size, "RGB", None)
        if len(files) > 1:
            sample["label"] = LazyImage(files[1], self.decode)
        sample["annotations"] = CocoAnnotations(record.annotations, record.size)
        return sample

    def files(self, index: int) -> list[str]:
        image = self._files[index]
        if self._labels and (label := self._labels.get(os.path.abspath(image))):
            return [image, label]
        return [image]

    def checked(self, count: int) -> list[str]:
        images = super().checked(count) if self.root else ["the image sizes on record"]
        annotations = sum(len(record.annotations) for record in self.records[:count])
        return [*images, f"{pluralize(annotations, 'annotation')} in {os.path.basename(self.file)}"]

    def join(self, folder: ImageFolder) -> bool:
        """Take in the folder's label files and its other images, unless this file lists none of its images."""
        listed = set(map(os.path.abspath, self._files))
        unlisted = [file for file in folder.images if os.path.abspath(file) not in listed]
        if len(unlisted) == len(folder.images):
            return False
        self.title = folder.title
        self.unused = folder.unused
        self.unlisted = unlisted
        self._labels = {os.path.abspath(image): label for image, label in folder.labels.items()}
        self.records = self.records + [ImageRecord(name=file) for file in unlisted]
        self._files += unlisted
        return True

    def _locate(self, locator: FileLocator) -> list[str]:
        """Each record's file. A name that does not open as it is written gets a flaw."""
        found: dict[str, str | None] = {}

        for record in self.records:
            if self.root and record.name and record.name not in found:
                found[record.name] = locator.find(self.root, record.name)
        claims = Counter(found.values())
        files = []
        for record in self.records:
            local = found.get(record.name)
            # train\1.jpg and val\1.jpg cannot both be the 1.jpg that is here.
            if local is None or (claims[local] > 1 and local != record.name):
                local = record.name
                if not self.root and is_foreign(local):
                    record.flaws.append(Flaw("foreign-path", f'its "file_name" is {short_repr(local)}'))
            elif local != record.name:
                record.flaws.append(Flaw("path", f"written as {record.name}"))
            files.append(os.path.join(self.root, local) if local else "")
        return files


def _usual_folders(file: Path) -> list[str]:
    """Where COCO itself, CVAT, Roboflow, Label Studio, labelme and FiftyOne put the images."""
    home, split = file.parent, file.stem.rpartition("_")[2]
    above = Path(os.path.normpath(home / os.pardir))
    folders = [home / "images", home, above / split, home / split, home / "images" / split]
    folders += [home / "data", home / "JPEGImages"]
    if home.resolve().name.lower().startswith("annotation"):
        folders += [above / "images" / split, above / "images", above]
    return [os.fspath(folder) for folder in folders if folder.is_dir()]
