"""Pairs of image and label files as PaddleSeg reads them, and the list file that names them.

PaddleSeg strips each line and splits it at the separator, which must leave two names under `dataset_root`:

    images/0001.jpg labels/0001.png

The doctor finds the two names wherever the image's suffix shows them, so that it can read the files and also
say which lines PaddleSeg would refuse: an empty line, a title, a byte order mark, another separator than the rest,
or a name with the separator in it. A test list has no labels.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from anybatch._collate import to_source
from anybatch._core import BatchError, first_few
from anybatch._doctor._results import DatasetRemark, Skipped, pluralize
from anybatch._doctor._sources._base import FileDataset, LazyImage
from anybatch._doctor._sources._listing import FilePath
from anybatch._doctor._sources._locate import likeliest_folder
from anybatch._sizes import IMAGE_SUFFIXES, ImageHeader, is_image_path

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LINE = re.compile(
    rf"(?P<image>.+?(?:{_SUFFIX}))(?:(?P<separator>[\s,;|:#*&@]+)(?P<rest>.*))?", re.IGNORECASE
)
"""It splits a line whatever its separator is, since a wrong separator is one of the things to report."""
_BYTE_ORDER_MARK = "\ufeff"
_LONGEST_SHOWN = 120


@dataclass(slots=True)
class OpenCVImage(LazyImage):
    """An image that `cv2.imread` turns by its EXIF tag. With `converts`, its colour mode does not matter."""

    converts: bool = False

    def header(self) -> ImageHeader:
        header = LazyImage.header(self)
        height, width = header.upright
        mode = "RGB" if self.converts else header.mode
        return replace(header, height=height, width=width, orientation=1, mode=mode)


class ImageLabelPairs(FileDataset):
    """`transformed` says that a config's pipeline follows, which settles the images' colours and sizes."""

    framework = "paddle"
    is_read_by_toolkit = True

    def __init__(self, title: str, pairs: Sequence[Sequence[str]], decode: bool, transformed: bool) -> None:
        self.title = self.root = title
        self.decode = decode
        self.pairs = pairs
        self.transformed = transformed
        self.has_one_size = not transformed

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, LazyImage]:
        image, *labels = self.pairs[index]
        sample: dict[str, LazyImage] = {"image": OpenCVImage(image, self.decode, self.transformed)}
        if labels:
            sample["label"] = LazyImage(labels[0], self.decode)
        return sample

    def files(self, index: int) -> list[str]:
        return list(self.pairs[index])

    def leave_out(self, rows: Sequence[int]) -> str:
        return ""


class PaddleSegList(ImageLabelPairs):
    """A config gives the `separator` and the `root`. Without one, they are those that fit the list."""

    def __init__(
        self, file: FilePath, root: FilePath | None, decode: bool, separator: str | None = None
    ) -> None:
        self.file = os.fspath(file)
        self._is_configured = separator is not None
        self._lines = self._read_lines()
        self._refused: dict[tuple[str, str], list[int]] = {}
        self._entries = self._parse(separator)
        if not self._entries:
            first = _shown(self._lines[0]) if self._lines else "missing"
            raise BatchError(
                f"{self.file} is not a PaddleSeg list, which has an image's file and its label's on each line. "
                f"Its first line is {first}."
            )
        folder = self._find_root() if root is None else os.fspath(root)
        if not os.path.isdir(folder):
            raise BatchError(f"There is no folder {folder}.")
        pairs = []
        for names in self._entries.values():
            pairs.append([os.path.join(folder, name) for name in names])
        super().__init__(self.file, pairs, decode, self._is_configured)
        self._numbers = list(self._entries)
        for (problem, advice), numbers in self._refused.items():
            message = f"PaddleSeg cannot read {pluralize(len(numbers), 'line')} of {self.file}: {problem}."
            details = [f"{self.file}:{number}  {_shown(self._lines[number - 1])}" for number in numbers]
            self.remarks += (DatasetRemark("record", "error", message, advice, details),)
        if not self._is_configured:
            message = "The transforms and the ignore index of training. Give the doctor the config for those."
            self.skipped += (Skipped("check", message),)

    def _read_lines(self) -> list[str]:
        try:
            # In the locale's encoding, as PaddleSeg opens it.
            with open(self.file) as stream:
                return [line.removesuffix("\n") for line in stream]
        except UnicodeDecodeError as error:
            raise BatchError(
                f"{self.file} is not text in {error.encoding}, in which PaddleSeg would read it on this "
                f"machine: byte {error.start:,} is {error.object[error.start]:#04x}. Save it in that encoding."
            ) from error

    def _refuse(self, number: int, problem: str, advice: str) -> None:
        self._refused.setdefault((problem, advice), []).append(number)

    def _parse(self, separator: str | None) -> dict[int, list[str]]:
        """The one or two names on each line that has any, by the line's number."""
        lines = {number: line.strip() for number, line in enumerate(self._lines, 1)}
        if lines and lines[1].startswith(_BYTE_ORDER_MARK):
            lines[1] = lines[1].removeprefix(_BYTE_ORDER_MARK)
            problem = "a byte order mark becomes part of the first name"
            self._refuse(1, problem, "Save the list as UTF-8 without a byte order mark.")
        matches = {}
        for number, line in lines.items():
            if match := _LINE.fullmatch(line):
                matches[number] = match

        if separator is None:
            paired = [match for match in matches.values() if is_image_path(match["rest"])]
            if 2 * len(paired) < len(matches):
                # A test list, or one for classification.
                if any(match["rest"] for match in matches.values()):
                    message = "What follows each image's name, which is not the name of a label image."
                    self.skipped += (Skipped("annotations", message),)
                return {number: [match["image"]] for number, match in matches.items()}
            separator = self._usual_separator(paired)
        entries = {}
        for number, line in lines.items():
            if names := self._parse_pair(number, line, matches.get(number), separator):
                entries[number] = names
        return entries

    def _parse_pair(self, number: int, line: str, match: re.Match[str] | None, separator: str) -> list[str]:
        """The two names on a line, or none. A line that PaddleSeg would refuse is noted, and read if it can be."""
        names = line.split(separator)
        if len(names) == 2 and all(is_image_path(name) and name == name.strip() for name in names):
            return names
        label = _LINE.fullmatch(match["rest"] or "") if match else None
        if match and label and label["separator"] is None:
            if match["separator"] != separator:
                problem = f"the names are not parted by the separator {to_source(separator)} alone"
                advice = "Write every line with one separator, and give the dataset that as `separator`."
                self._refuse(number, problem, advice)
            elif len(names) != 2:
                problem = f"a name has the separator {to_source(separator)} in it"
                advice = (
                    'Rename the files. Or part the names with "|", and give the dataset `separator: "|"`.'
                )
                self._refuse(number, problem, advice)
            return [match["image"], match["rest"]]
        if len(names) == 2 and all("." in name for name in names) and (self._is_configured or match):
            return names  # They have suffixes that we do not know.
        if line:
            self._refuse(
                number, "a line must name one image and one label", "Complete these lines, or remove them."
            )
        else:
            self._refuse(number, "it takes no empty line, not even at the end", "Remove them.")
        return []

    def _usual_separator(self, paired: Sequence[re.Match[str]]) -> str:
        votes = Counter(match["separator"] for match in paired)
        separator = max(votes, key=lambda one: (votes[one], one == " "), default=" ")
        if separator != " ":
            message = f"The names in {self.file} are parted by {to_source(separator)}, not by one space."
            escaped = separator.encode("unicode_escape").decode()
            advice = f'Give the dataset `separator: "{escaped}"` in the config.'
            self.remarks += (DatasetRemark("record", "note", message, advice),)
        return separator

    def _find_root(self) -> str:
        """The list's folder, the working folder or one of the two above the list, whichever has the images."""
        beside = Path(self.file).parent
        above = os.path.normpath(beside / os.pardir), os.path.normpath(beside / os.pardir / os.pardir)
        names = [names[0] for names in self._entries.values()]
        folder = likeliest_folder([os.fspath(beside), os.curdir, *above], names)
        if not folder:
            raise BatchError(
                f"The images that {self.file} lists, such as {to_source(names[0])}, are neither beside it nor under "
                "the working folder. Name the dataset_root with --images FOLDER, or images= in Python."
            )
        return folder

    def checked(self, count: int) -> list[str]:
        return [f"the lines of {self.file}", *super().checked(count)]

    def leave_out(self, rows: Sequence[int]) -> str:
        lines = first_few([self._numbers[row] for row in rows], 20)
        return f"Until then, take {'lines' if len(rows) > 1 else 'line'} {lines} out of {self.file}."


def _shown(line: str) -> str:
    return repr(line[:_LONGEST_SHOWN])
