"""A PaddleDetection project: its data, its config, a small PP-YOLOE, and a script like the toolkit's own.

python -m tests.toolkits.detection train|eval CONFIG
"""

import copy
import json
import sys

import numpy as np
import paddle
import yaml
from paddle import nn
from PIL import Image
from ppdet.core import workspace
from ppdet.engine import Trainer
from ppdet.modeling.shape_spec import ShapeSpec

SIZES = [(48, 64), (64, 40), (96, 96), (48, 64), (40, 64), (32, 32)]
BOXES = ["image", "gt_bbox", "gt_class", "is_crowd"]
SQUARE = {"Resize": {"target_size": [48, 48], "keep_ratio": False}}
KEEP_RATIO = {"Resize": {"target_size": [48, 64], "keep_ratio": True}}


@workspace.register
class SmallBackbone(nn.Layer):
    def __init__(self):
        super().__init__()
        layers = []
        for inputs, outputs, stride in ((3, 8, 2), (8, 16, 2), (16, 16, 2), (16, 16, 1)):
            layers += [nn.Conv2D(inputs, outputs, 3, stride, 1), nn.BatchNorm2D(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers)
        self.out_shape = [ShapeSpec(channels=16, stride=8)]

    def forward(self, inputs):
        return [self.layers(inputs["image"])]


@workspace.register
class NoNeck(nn.Layer):
    def __init__(self):
        super().__init__()
        self.out_shape = [ShapeSpec(channels=16, stride=8)]

    @classmethod
    def from_config(cls, config, input_shape):
        return {}

    def forward(self, features, for_mot=False):
        return features


# Loading a config merges it into one global dict, so each load starts again from this.
_REGISTERED = {name: copy.copy(schema) for name, schema in workspace.global_config.items()}


def write_coco(folder, count=24, sizes=SIZES):
    """Red and green rectangles on noise, one to three in an image."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for at in range(count):
        height, width = sizes[at % len(sizes)]
        pixels = rng.integers(0, 90, (height, width, 3), dtype="uint8")
        for _ in range(1 + at * 5 // 4 % 3):
            w, h = (int(side) for side in rng.integers(min(height, width) // 4, min(height, width) // 2, 2))
            x, y, kind = int(rng.integers(width - w)), int(rng.integers(height - h)), int(rng.integers(2))
            pixels[y : y + h, x : x + w, kind] = 230
            box = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0, "category_id": kind + 1}
            outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
            annotations.append(
                box | {"id": len(annotations) + 1, "image_id": at + 1, "segmentation": outline}
            )
        Image.fromarray(pixels).save(folder / f"shelf_{at}.png")
        images.append({"id": at + 1, "file_name": f"shelf_{at}.png", "height": height, "width": width})
    categories = [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}]
    (folder / "coco.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def reader(resize, batch_size, *batch_transforms, **options):
    normalize = {"NormalizeImage": {"mean": [0.5] * 3, "std": [0.25] * 3, "is_scale": True}}
    steps = [{"Decode": {}}, resize, normalize, {"Permute": {}}]
    return {
        "sample_transforms": steps,
        "batch_transforms": list(batch_transforms),
        "batch_size": batch_size,
    } | options


def write_project(folder, *, fields=BOXES, **changes):
    """The config's path. Its TrainReader lacks the PadGT that PP-YOLOE needs."""
    if not (folder / "coco.json").exists():
        write_coco(folder)
    config = {
        "architecture": "YOLOv3",
        "YOLOv3": {
            "backbone": "SmallBackbone",
            "neck": "NoNeck",
            "yolo_head": "PPYOLOEHead",
            "post_process": None,
        },
        "PPYOLOEHead": {
            "fpn_strides": [8],
            "reg_max": 4,
            "static_assigner_epoch": 1000,
            "grid_cell_scale": 2.0,
            "static_assigner": {"name": "ATSSAssigner", "topk": 9},
            "nms": {"name": "MultiClassNMS", "keep_top_k": 20, "score_threshold": 0.01, "nms_threshold": 0.6},
        },
        "TrainReader": reader(SQUARE, 8, shuffle=True),
        "EvalReader": reader(KEEP_RATIO, 1, {"PadBatch": {"pad_to_stride": 8}}),
        "TestReader": reader(KEEP_RATIO, 1),
        "LearningRate": {"base_lr": 0.02, "schedulers": []},
        "OptimizerBuilder": {"optimizer": {"type": "Adam"}, "regularizer": None},
        "metric": "COCO",
        "num_classes": 2,
        "epoch": 1,
        "snapshot_epoch": 1000,
        "log_iter": 1000,
        "worker_num": 0,
        "save_dir": str(folder),
        "output_eval": str(folder),
    } | dict.fromkeys(("use_gpu", "use_npu", "use_mlu", "use_xpu"), False)
    text = yaml.safe_dump(config | changes).replace(
        "schedulers: []", "schedulers: [!CosineDecay {max_epochs: 40, use_warmup: false}]"
    )
    source = {"dataset_dir": str(folder), "image_dir": "", "anno_path": "coco.json"}
    text += f"TrainDataset: !COCODataSet {json.dumps(source | {'data_fields': fields})}\n"
    text += f"EvalDataset: !COCODataSet {json.dumps(source)}\n"
    (folder / "config.yml").write_text(text)
    return folder / "config.yml"


def load(path):
    workspace.global_config.clear()
    workspace.global_config.update({name: copy.copy(schema) for name, schema in _REGISTERED.items()})
    return workspace.load_config(str(path))


def train(path, *, validate=False):
    trainer = Trainer(load(path), mode="train")
    trainer.train(validate)
    return trainer.model.state_dict()


def evaluate(path, weights):
    """The twelve numbers of COCO's evaluation, the AP first."""
    trainer = Trainer(load(path), mode="eval")
    trainer.model.set_dict(weights)
    metric, scores = trainer._metrics[0], []
    metric.log = lambda: scores.extend(metric.get_results()["bbox"])
    trainer.evaluate()
    return scores


def main(action, path):
    paddle.seed(0)
    np.random.seed(0)
    if action == "train":
        train(path, validate=True)
    else:
        config = load(path)
        evaluate(path, paddle.load(f"{config.save_dir}/{config.filename}/model_final.pdparams"))


if __name__ == "__main__":
    main(*sys.argv[1:])
