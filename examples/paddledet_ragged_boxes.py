"""PaddleDetection: "all input arrays must have the same shape" on a COCO set, and then a hang.

Images have different numbers of boxes, and the reader stacks them. This shows the failure, gives the
batches that `PadBatch` and `PadGT` would, fixed shapes for calibration, and a fix for the reader itself.

    python examples/paddledet_ragged_boxes.py
"""

import json
import tempfile
from pathlib import Path

from PIL import Image
from ppdet.data.reader import BatchCompose, Compose, EvalReader
from ppdet.data.source import COCODataSet

import anybatch as ab

TRANSFORMS = [
    {"Decode": {}},
    {"Resize": {"target_size": [96, 160], "keep_ratio": True}},
    {"NormalizeImage": {"is_scale": True}},
    {"Permute": {}},
]

LAYOUTS = {
    "image": ab.Pad(axes=(1, 2), multiple_of=32),
    "gt_bbox": ab.Pad(axes=0, mask="pad_gt_mask"),
    "gt_class": ab.Pad(fill=0),
    "is_crowd": ab.Pad(fill=0),
}


def fixed_layouts(side, boxes):
    """One shape for every batch. A sample that does not fit raises: nothing is cut off."""
    rows = {"axes": 0, "shapes": [boxes], "fill": 0}
    return {
        "image": ab.Pad(axes=(1, 2), shapes=[(side, side)]),
        "gt_bbox": ab.Pad(**rows, mask="pad_gt_mask"),
        "gt_class": ab.Pad(**rows),
        "is_crowd": ab.Pad(**rows),
    }


def write_data(root):
    images, annotations = [], []
    for at, (height, width, count) in enumerate([(60, 80, 2), (80, 50, 5), (64, 64, 1), (48, 90, 0)] * 2):
        Image.new("RGB", (width, height), (30 * at, 90, 200)).save(root / f"{at}.jpg")
        images.append({"id": at, "file_name": f"{at}.jpg", "height": height, "width": width})
        for box in range(count):
            fields = {"bbox": [box, 2 * box, 20, 10], "area": 200, "iscrowd": 0, "category_id": 1 + box % 2}
            annotations.append({"id": len(annotations) + 1, "image_id": at, **fields})
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (root / "instances.json").write_text(json.dumps(coco))


def open_dataset(root, image_dir=""):
    fields = ["image", "gt_bbox", "gt_class", "is_crowd"]
    dataset = COCODataSet(str(root), image_dir, "instances.json", fields, allow_empty=True)
    dataset.parse_dataset()
    dataset.set_transform(Compose(TRANSFORMS))
    dataset.set_kwargs()
    return dataset


def show_the_failure(dataset):
    """Inside Paddle's loader this error ends a thread, and the loop waits for ever. Ours raises it."""
    only_images = BatchCompose([{"PadBatch": {"pad_to_stride": 32}}])
    try:
        list(ab.paddle.DataLoader(dataset, batch_size=2, collate_fn=only_images))
    except ValueError as error:
        print("PadBatch alone:", error)


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        dataset = open_dataset(folder)
        show_the_failure(dataset)

        for batch in ab.paddle.DataLoader(dataset, batch_size=2, layouts=LAYOUTS):
            # PaddleDetection's heads take this mask as float32 [B, boxes, 1].
            batch["pad_gt_mask"] = batch["pad_gt_mask"].astype("float32").unsqueeze(-1)
            # In NumPy, because Paddle 2.6 cannot sum the empty mask of a batch with no boxes.
            real = int(batch["pad_gt_mask"].numpy().sum())
            print(
                f"padded: image {list(batch['image'].shape)}, gt_bbox {list(batch['gt_bbox'].shape)}, {real} real"
            )

        most = int(ab.find_sizes(dataset, all_fields=True)["gt_bbox"][:, 0].max())
        loader = ab.paddle.DataLoader(dataset, batch_size=2, drop_last=True, layouts=fixed_layouts(160, most))
        print("calibration:", {(tuple(b["image"].shape), tuple(b["gt_bbox"].shape)) for b in loader})

        # A script that builds its loader from a config can be given a dataset that pads itself.
        reader = EvalReader(TRANSFORMS, batch_size=2)(ab.paddle.Padded(dataset, fill=0), worker_num=0)
        print("EvalReader, boxes a batch:", [batch["gt_bbox"].shape[1] for batch in reader])


if __name__ == "__main__":
    main()
