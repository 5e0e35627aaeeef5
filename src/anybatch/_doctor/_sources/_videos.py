"""Video files as a dataset. Their packets are counted, and only the first frame is decoded unless `decode` asks.

FFmpeg reads a file that is cut short without complaint. So its length is compared with the one that its MP4, AVI
or Matroska container states. Damage inside a frame, and a size that changes within a clip, show only with `decode`.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from anybatch._core import Array, import_optional
from anybatch._doctor._results import Flaw, SampleWithFlaws
from anybatch._doctor._sources._base import FileDataset

_UNKNOWN_LENGTHS = (0, 0xFFFFFFFF)
_MATROSKA = b"\x1a\x45\xdf\xa3"
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"sidx", b"styp", b"uuid")


class DamagedVideo(OSError):
    """A file that gives no frames, or not all of them."""


class VideoFiles(FileDataset):
    """A sample's `video` has the shape (frames, height, width, 3). It repeats the first frame, for the page."""

    has_one_size = False

    def __init__(self, title: str, files: Sequence[str], decode: bool) -> None:
        import_optional("av")
        self.title = self.root = title
        self.decode, self._files = decode, files

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> SampleWithFlaws:
        av = import_optional("av")
        with open(self._files[index], "rb") as file:
            length = os.fstat(file.fileno()).st_size
            if not length:
                raise DamagedVideo("the file is empty")
            if (stated := _stated_length(file)) > length:
                raise DamagedVideo(f"the file ends after {length:,} of at least {stated:,} bytes")
            file.seek(0)
            try:
                # A playlist under a video's name must not lead FFmpeg to other files or to the network.
                options = {"protocol_whitelist": "none"}
                with av.open(file, container_options=options, metadata_errors="ignore") as container:
                    return self._read(container)
            except av.FFmpegError as error:
                raise DamagedVideo(error.strerror) from error

    def _read(self, container: Any) -> SampleWithFlaws:
        stream = container.streams.best("video")
        if stream is None:
            raise DamagedVideo("the file has no video stream")
        sample, first = SampleWithFlaws(), None
        packets = frames = 0
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise DamagedVideo(f"it is cut short or damaged at frame {packets:,}")
            packets += packet.size > 0 and not packet.is_discard
            if first is not None and not self.decode:
                continue
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise DamagedVideo(f"frame {frames:,} is damaged")
                if first is None:
                    first = _to_rgb(frame)
                    if turn := getattr(frame, "rotation", 0):
                        sample.add(("video",), Flaw("turned-video", f"to be turned by {turn} degrees"))
                elif (frame.height, frame.width) != first.shape[:2]:
                    sizes = "{} x {} to {} x {}".format(*first.shape[:2], frame.height, frame.width)
                    sample.add(("video",), Flaw("frame-size", f"from {sizes} at frame {frames:,}"))
                frames += 1
        if first is None:
            raise DamagedVideo("the file has no frames")
        sample["video"] = np.broadcast_to(first, (frames if self.decode else packets, *first.shape))
        return sample

    def files(self, index: int) -> list[str]:
        return [self._files[index]]

    def checked(self, count: int) -> list[str]:
        if self.decode:
            return ["every frame of the videos"]
        return ["the length, the packets and the first frame of each video"]

    def not_decoded(self) -> str:
        return (
            "The frames after the first, so damage inside a video may be missed. Frames were counted by their "
            "packets, and a decoder may give one or two fewer."
        )


def _to_rgb(frame: Any) -> Array:
    # PyAV 18 keeps the converter that a frame uses by itself, and a forked worker would wait for ever on its
    # threads. See test_workers_read_videos_after_this_process_has.
    converter = import_optional("av.video.reformatter").VideoReformatter()
    pixels: Array = converter.reformat(frame, format="rgb24").to_ndarray()
    return pixels


def _stated_length(file: BinaryIO) -> int:
    """How long the container says that the file is, at least. FFmpeg reads a shorter one without complaint."""
    head = file.read(8)
    if head[:4] == b"RIFF":
        length = int.from_bytes(head[4:], "little")
        return 0 if length in _UNKNOWN_LENGTHS else length + 8
    if head[:4] == _MATROSKA:
        # The header and then the segment: each is an id of four bytes, a length, and the content.
        end = 0
        for _ in range(2):
            file.seek(end + 4)
            field = file.read(8).ljust(8, b"\0")
            width = min(9 - field[0].bit_length(), 8)
            all_ones = (1 << 7 * width) - 1
            length = int.from_bytes(field[:width], "big") & all_ones
            if length == all_ones:
                return 0  # It was written as a live stream.
            end += 4 + width + length
        return end
    end = 0
    while head[4:] in _MP4_BOXES:
        length = int.from_bytes(head[:4], "big")
        if length == 1:
            length = int.from_bytes(file.read(8), "big")
        if length < 8:
            break  # The box runs to the end of the file.
        end += length
        if end > os.fstat(file.fileno()).st_size:
            break
        file.seek(end)
        is_fragment, head = head[4:] == b"moof", file.read(8)
        if is_fragment and len(head) < 8:
            return end + 8  # The box with its data must follow.
    return end
