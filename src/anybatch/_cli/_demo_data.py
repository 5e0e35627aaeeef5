"""The demo's two datasets. Each sample has an `image` of its own size and a `label`."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision.datasets import CocoDetection
from torchvision.transforms.functional import to_tensor

from anybatch._collate import Layout, Pack
from anybatch._core import BatchError
from anybatch.geometry import Resize, from_coco

DemoSample: TypeAlias = dict[str, Any]

# The colour photos that are inside scikit-image's wheel; it downloads its others.
_PHOTOS = "astronaut.png chelsea.png coffee.png hubble_deep_field.jpg ihc.png motorcycle_left.png retina.jpg rocket.jpg"


@dataclass(frozen=True)
class DemoTask:
    description: str
    train: Subset[DemoSample]
    test: Subset[DemoSample]
    classes: int
    layouts: dict[str, Layout]


class _Crops(Dataset[DemoSample]):
    def __init__(self, count: int) -> None:
        self.photos = []
        for name in _PHOTOS.split():
            with Image.open(str(files("skimage") / "data" / name)) as photo:
                self.photos.append(Resize(short=192, image="")(photo.convert("RGB")))
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> DemoSample:
        generator = np.random.default_rng(index)
        label = int(generator.integers(len(self.photos)))
        photo = self.photos[label]
        size = generator.permutation([56, int(generator.integers(56, 113))])
        corner = generator.integers(0, photo.size - size + 1)
        return {"image": to_tensor(photo.crop((*corner, *(corner + size)))), "label": label}


class _LargestObjects(Dataset[DemoSample]):
    def __init__(self, images: Path, annotations: Path) -> None:
        with redirect_stdout(io.StringIO()):
            self.coco = CocoDetection(str(images), str(annotations))
        self.labels = {category: label for label, category in enumerate(self.coco.coco.cats, 1)}
        self.resize = Resize(short=96, long=160, boxes="boxes")

    def __len__(self) -> int:
        return len(self.coco)

    def __getitem__(self, index: int) -> DemoSample:
        image, annotations = self.coco[index]
        objects = from_coco(annotations, categories=self.labels, framework="torch")
        sample = self.resize({"image": image, "boxes": objects["boxes"]})
        areas = (sample["boxes"][:, 2:] - sample["boxes"][:, :2]).prod(1)
        label = int(objects["labels"][torch.argmax(areas)]) if len(areas) else 0
        return {"image": to_tensor(sample["image"]), "boxes": sample["boxes"], "label": label}


def photo_crops(limit: int) -> DemoTask:
    crops = _Crops(limit)
    description = (
        f"{limit} crops of {len(crops.photos)} photos, portrait and landscape, 56 pixels by 56 to 112"
    )
    return DemoTask(description, *_split(crops, limit), len(crops.photos), {})


def largest_objects(folder: Path, limit: int) -> DemoTask:
    images, annotations = _find_coco(folder)
    try:
        dataset = _LargestObjects(images, annotations)
    except (AssertionError, KeyError, ValueError) as error:
        raise BatchError(f"{annotations} is not a COCO instances file: {error!r}") from error
    count = min(limit, len(dataset))
    if count < 8:
        raise BatchError(f"{annotations} lists {count} images, and the demo needs at least 8.")
    description = f"{count} COCO images with their boxes, resized to 96 pixels on the short side"
    return DemoTask(
        description, *_split(dataset, count), len(dataset.labels) + 1, {"boxes": Pack(offsets="offsets")}
    )


def _split(dataset: Dataset[DemoSample], count: int) -> tuple[Subset[DemoSample], Subset[DemoSample]]:
    return Subset(dataset, range(count // 4, count)), Subset(dataset, range(count // 4))


def _find_coco(folder: Path) -> tuple[Path, Path]:
    """The images and annotations of one split. Names sort "val" after "train", and it is quicker to read."""
    found = [*folder.glob("*.json"), *folder.glob("annotations/*.json")]
    found.sort(key=lambda path: ("instances" in path.name.lower(), path.name))
    for annotations in reversed(found):
        split = annotations.stem.rpartition("_")[2]
        for images in (folder / split, folder / "images" / split, folder / "images", folder):
            if any(path.suffix.lower() in (".jpg", ".jpeg", ".png") for path in images.glob("*")):
                return images, annotations
    raise BatchError(
        f"{folder} is not a COCO folder. It should hold instances.json beside images/, "
        "or annotations/instances_val2017.json beside val2017/."
    )
