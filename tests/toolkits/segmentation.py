"""A PaddleSeg project: its data, its config, a small model, and a script like the toolkit's own.

python -m tests.toolkits.segmentation train|val CONFIG [WORKERS]
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import paddleseg.core
import paddleseg.cvlibs
import yaml
from paddle import nn
from paddleseg.utils import metrics
from PIL import Image

import anybatch as ab

SCALING = {
    "type": "ResizeStepScaling",
    "min_scale_factor": 0.75,
    "max_scale_factor": 1.5,
    "scale_step_size": 0.25,
}
NORMALIZE = {"type": "Normalize"}
VAL_SIZES = [(32, 32), (32, 56), (48, 40), (32, 32), (25, 39)]


@paddleseg.cvlibs.manager.MODELS.add_component
class Pooling(nn.Layer):
    """It compares each pixel with the image's mean, so padding changes its predictions."""

    def __init__(self, num_classes, in_channels=3):
        super().__init__()
        self.features = nn.Conv2D(in_channels, 8, 3, padding=1)
        self.classes = nn.Conv2D(8, num_classes, 3, padding=1)

    def forward(self, image):
        return [self.classes(F.relu(self.features(image - image.mean([2, 3], keepdim=True))))]


@paddleseg.cvlibs.manager.MODELS.add_component
class Halving(Pooling):
    """It joins its input with one at an eighth of the size, so the sides must be multiples of 8."""

    def forward(self, image):
        return super().forward(image + F.interpolate(F.avg_pool2d(image, 8), scale_factor=8))


def write_pairs(folder, name, sizes):
    """Discs a little brighter than a noisy background, whose own brightness varies from image to image."""
    rng, lines = np.random.default_rng(len(sizes)), []
    for at, (height, width) in enumerate(sizes):
        rows, columns = np.mgrid[:height, :width]
        y, x = rng.integers(height // 4, 3 * height // 4), rng.integers(width // 4, 3 * width // 4)
        label = ((rows - y) ** 2 + (columns - x) ** 2 < (min(height, width) // 3) ** 2).astype("uint8")
        image = rng.integers(0, 60, (height, width, 3)) + rng.integers(0, 150) + 40 * label[..., None]
        Image.fromarray(image.astype("uint8")).save(folder / f"{name}_{at}.png")
        Image.fromarray(label).save(folder / f"{name}_{at}_label.png")
        lines.append(f"{name}_{at}.png {name}_{at}_label.png\n")
    (folder / f"{name}.txt").write_text("".join(lines))


def write_project(folder, *, train=(SCALING, NORMALIZE), val=(NORMALIZE,), dataset=(), **changes):
    """The config's path. All training files are 32 x 32."""
    if not (folder / "train.txt").exists():
        write_pairs(folder, "train", [(32, 32)] * 16)
        write_pairs(folder, "val", (VAL_SIZES * 4)[:19])
    common = {"type": "Dataset", "dataset_root": str(folder), "num_classes": 2, **dict(dataset)}
    config = {
        "batch_size": 4,
        "iters": 4,
        "train_dataset": common
        | {"mode": "train", "train_path": str(folder / "train.txt"), "transforms": list(train)},
        "val_dataset": common | {"mode": "val", "val_path": str(folder / "val.txt"), "transforms": list(val)},
        "optimizer": {"type": "Adam" if hasattr(paddleseg.cvlibs, "SegBuilder") else "adam"},
        "lr_scheduler": {"type": "PolynomialDecay", "learning_rate": 0.03, "end_lr": 0, "power": 0.9},
        "loss": {"types": [{"type": "CrossEntropyLoss"}], "coef": [1]},
        "model": {"type": "Pooling", "num_classes": 2},
    }
    (folder / "config.yml").write_text(yaml.safe_dump(config | changes))
    return folder / "config.yml"


def build(path):
    """The config, and what builds its parts: from PaddleSeg 2.8 on, that is another object."""
    config = paddleseg.cvlibs.Config(str(path))
    return config, getattr(paddleseg.cvlibs, "SegBuilder", lambda same: same)(config)


def train(path, **options):
    config, parts = build(path)
    paddleseg.core.train(
        parts.model,
        parts.train_dataset,
        optimizer=parts.optimizer,
        losses=parts.loss,
        iters=config.iters,
        batch_size=config.batch_size,
        save_dir=str(Path(path).parent / "output"),
        **options,
    )
    return parts.model


def padded_miou(model, dataset):
    """The score that plain padding gives."""
    layouts = {"img": ab.Pad(fill=0), "label": ab.Pad(fill=255)}
    areas = 0
    for batch in ab.paddle.DataLoader(dataset, batch_size=8, layouts=layouts):
        predicted = model(batch["img"])[0].argmax(1, keepdim=True)
        found = metrics.calculate_area(predicted, batch["label"].astype("int64"), 2)
        areas = areas + np.array([area.numpy() for area in found])
    return np.mean(areas[0] / (areas[1] + areas[2] - areas[0]))


def main(action, path, workers="0"):
    paddle.seed(0)
    np.random.seed(0)
    _, parts = build(path)
    if action == "train":
        train(path, val_dataset=parts.val_dataset, num_workers=int(workers), log_iters=2)
    else:
        parts.model.set_dict(paddle.load(str(Path(path).parent / "output/best_model/model.pdparams")))
        paddleseg.core.evaluate(parts.model, parts.val_dataset, num_workers=int(workers))


if __name__ == "__main__":
    main(*sys.argv[1:])
