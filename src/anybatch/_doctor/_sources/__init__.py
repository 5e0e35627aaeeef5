"""Where samples come from: files that the doctor opens as a dataset, and what it can learn of a user's dataset.

    _open               decides which format a path holds
    _base               `FileDataset`, the base of every format, and `LazyImage`, an image that is not decoded
    _listing, _locate   list a folder, and find a file whose name was written on another machine
    _folder             a folder of images, with their labels
    _coco               a COCO file; `_coco_file` parses it, and `_coco_annotations` checks one annotation
    _paddleseg          PaddleSeg's list files
    _detection_records  the Object Detection API's records; `_tfrecord` and `_tf_example` read their bytes
    _videos             video files
    _user_datasets      whether a user's dataset is a stream, and which files lie behind its samples

To add a format, subclass `FileDataset` with `__len__`, `__getitem__` and `files`, and recognise it in
`_open._open_path`. Return images as `LazyImage`s. If a record breaks a rule of the format, return a
`SampleWithFlaws`, and word the flaw's topic in `_checks/_flaw_topics.py`. Put what is not read in `skipped`.
"""

from anybatch._doctor._sources._base import FileDataset, LazyImage, is_8_bit_png, refuse_huge_images
from anybatch._doctor._sources._coco import CocoAnnotations, CocoDataset
from anybatch._doctor._sources._coco_annotations import (
    BoxNumbers,
    ImageSize,
    annotation_name,
    as_box,
    flaws_apart_from_box,
)
from anybatch._doctor._sources._coco_file import read_coco_sizes
from anybatch._doctor._sources._folder import ImageFolder
from anybatch._doctor._sources._listing import FilePath
from anybatch._doctor._sources._locate import is_foreign_spelling
from anybatch._doctor._sources._open import is_path_or_shards, open_file_dataset
from anybatch._doctor._sources._paddleseg import ImageLabelPairs, PaddleSegList
from anybatch._doctor._sources._user_datasets import (
    CocoIndex,
    annotations_of,
    dataset_attribute,
    files_in,
    find_on_disk,
    is_stream,
    length_of,
    listed_files,
    shallow_copy,
    size_on_record,
)
from anybatch._doctor._sources._videos import VideoFiles

__all__ = [
    "BoxNumbers",
    "CocoAnnotations",
    "CocoDataset",
    "CocoIndex",
    "FileDataset",
    "FilePath",
    "ImageFolder",
    "ImageLabelPairs",
    "ImageSize",
    "LazyImage",
    "PaddleSegList",
    "VideoFiles",
    "annotation_name",
    "annotations_of",
    "as_box",
    "dataset_attribute",
    "files_in",
    "find_on_disk",
    "flaws_apart_from_box",
    "is_8_bit_png",
    "is_foreign_spelling",
    "is_path_or_shards",
    "is_stream",
    "length_of",
    "listed_files",
    "open_file_dataset",
    "read_coco_sizes",
    "refuse_huge_images",
    "shallow_copy",
    "size_on_record",
]
