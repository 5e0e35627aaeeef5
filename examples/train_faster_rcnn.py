"""Train and evaluate torchvision's Faster R-CNN on COCO-format data, in batches and without distortion.

    python examples/train_faster_rcnn.py path/to/images path/to/instances.json

The backbone is small and untrained, so that this runs on a CPU. Any `FasterRCNN` can take its place.
"""

import argparse
from itertools import islice

import torch
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.datasets import CocoDetection
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.transforms.v2.functional import pil_to_tensor

import anybatch as ab
from anybatch.geometry import Resize, from_coco, restore
from anybatch.torch import DataLoader, accumulate

RESIZE = Resize(short=600, long=1024, boxes="target.boxes", record="geometry")
# The model takes lists and pads them itself. Grouping by size keeps that padding small.
LAYOUTS = {"image": ab.Keep(), "target": ab.Keep()}


class Detections(CocoDetection):
    def __getitem__(self, index):
        image, objects = super().__getitem__(index)
        usable = [item for item in objects if not item.get("iscrowd") and min(item["bbox"][2:]) > 0]
        target = from_coco(usable, framework="torch")
        return RESIZE({"image": pil_to_tensor(image), "target": target, "id": self.ids[index]})

    def sizes(self):
        """The sizes after resizing, from the annotation file alone."""
        return RESIZE.output_size(
            [(image["height"], image["width"]) for image in self.coco.loadImgs(self.ids)]
        )


def small_faster_rcnn(classes):
    backbone = nn.Sequential(
        *(nn.Conv2d(3, 16, 8, stride=8), nn.GroupNorm(4, 16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 4, stride=4), nn.GroupNorm(4, 16), nn.ReLU()),
    )
    backbone.out_channels = 16
    anchors = AnchorGenerator([(64, 128, 256, 512)], [(0.5, 1.0, 2.0)])
    few = {"rpn_post_nms_top_n_train": 64, "rpn_post_nms_top_n_test": 32, "box_score_thresh": 0.0}
    model = FasterRCNN(backbone, classes, rpn_anchor_generator=anchors, **few)
    model.transform.resize = lambda image, target=None: (image, target)  # `Resize` has done it.
    return model


def images_of(batch, device):
    return [image.to(device) / 255 for image in batch["image"]]


def train(model, loader, steps, device):
    def loss_fn(batch):
        targets = [{key: value.to(device) for key, value in target.items()} for target in batch["target"]]
        mean = sum(model(images_of(batch, device), targets).values())
        return mean * len(targets), len(targets)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    batches = (batch for _ in range(steps) for batch in loader)
    model.train()
    for step, batch in enumerate(islice(batches, steps)):
        optimizer.zero_grad()
        loss = accumulate(model, [batch], loss_fn, layouts=LAYOUTS)  # Splits the batch if memory runs out.
        optimizer.step()
        print(f"step {step}: loss {loss:.3f} on {[tuple(image.shape[1:]) for image in batch['image']]}")


@torch.no_grad()
def evaluate(model, batches, truth, device):
    model.eval()
    results = []
    for batch in batches:
        found = model(images_of(batch, device))
        boxes = restore(batch["geometry"], boxes=[each["boxes"] for each in found], to_format="xywh")["boxes"]
        for image_id, own, each in zip(batch["id"].tolist(), boxes, found):
            for box, label, score in zip(own.tolist(), each["labels"].tolist(), each["scores"].tolist()):
                results.append({"image_id": image_id, "bbox": box, "category_id": label, "score": score})
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.params.imgIds = sorted({result["image_id"] for result in results})
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images")
    parser.add_argument("annotations")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--eval-batches", type=int, help="by default, all")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = Detections(options.images, options.annotations)
    model = small_faster_rcnn(max(dataset.coco.cats) + 1).to(device)
    shared = {"batch_size": options.batch_size, "layouts": LAYOUTS, "sizes": dataset.sizes()}
    train(model, DataLoader(dataset, shuffle=True, worst_first=True, **shared), options.steps, device)
    evaluate(model, islice(DataLoader(dataset, **shared), options.eval_batches), dataset.coco, device)


if __name__ == "__main__":
    main()
