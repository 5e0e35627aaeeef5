"""_sources."""

from anybatch._doctor._sources._base import FileDataset, LazyImage, is_8_bit_png, refuse_huge_images
from anybatch._doctor._sources._coco import CocoAnnotations, CocoDataset
from anybatch._doctor._sources._coco_annotations import (
    BoxNumbers,
    ImageSize,
    annotation_name,
    as_box,
    flaws_beside_the_box,
)
from anybatch._doctor._sources._coco_file import read_coco_sizes
from anybatch._doctor._sources._folder import ImageFolder
from anybatch._doctor._sources._listing import FilePath
from anybatch._doctor._sources._locate import is_foreign_spelling
from anybatch._doctor._sources._open import is_path_or_shards, open_file_dataset
from anybatch._doctor._sources._paddleseg import ImageLabelPairs, PaddleSegList
from anybatch._doctor._sources._user_datasets import (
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
    "flaws_beside_the_box",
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
