"""PaddleSeg's and PaddleDetection's own evaluation under `--eval-batch-size 8`, against batch size 1."""

import io
import logging
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddleseg.core
from paddleseg import models, transforms
from PIL import Image
from ppdet.engine import Trainer

import anybatch as ab
from benchmarks._harness import DATA, interleave, main, table
from tests.toolkits import detection, segmentation

BATCH = 8
PP_YOLOE_S = {
    "YOLOv3": {
        "backbone": "CSPResNet",
        "neck": "CustomCSPPAN",
        "yolo_head": "PPYOLOEHead",
        "post_process": None,
    },
    "CSPResNet": {"return_idx": [1, 2, 3], "use_large_stem": True},
    "CustomCSPPAN": {"out_channels": [768, 384, 192], "spp": True, "act": "swish"},
    # A new head scores every box 0.01. Under that threshold there are boxes to sort out, as after training.
    "PPYOLOEHead": {
        "nms": {"name": "MultiClassNMS", "nms_top_k": 10, "keep_top_k": 100, "score_threshold": 0.005}
    },
    "depth_mult": 0.33,
    "width_mult": 0.5,
    "num_classes": 80,
}


def under(eval_batch_size, work):
    with (
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        ab.patch(eval_batch_size=eval_batch_size),
    ):
        return work()


def speed_row(name, work, images):
    seconds = interleave({size: partial(under, size, work) for size in (None, BATCH)}, rounds=3)
    return (
        name,
        f"{images / seconds[None]:.1f}",
        f"{images / seconds[BATCH]:.1f}",
        f"{seconds[None] / seconds[BATCH]:.2f}",
    )


def segmentation_speeds(folder):
    lines = []
    for file in sorted((DATA / "coco" / "images").iterdir()):
        with Image.open(file) as image:
            Image.new("L", image.size).save(folder / f"{file.stem}.png")
        lines.append(f"{file}|{file.stem}.png\n")
    (folder / "coco.txt").write_text("".join(lines))
    model = models.PPLiteSeg(2, models.backbones.STDC1())
    for name, steps in (
        ("at their own sizes", []),
        ("at 512 x 512", [transforms.Resize((512, 512))]),
        ("at 128 x 128", [transforms.Resize((128, 128))]),
    ):
        dataset = paddleseg.datasets.Dataset(
            transforms=[*steps, transforms.Normalize()],
            dataset_root=str(folder),
            num_classes=2,
            mode="val",
            val_path=str(folder / "coco.txt"),
            separator="|",
        )

        def work(dataset=dataset):
            return paddleseg.core.evaluate(model, dataset, print_detail=False)

        yield speed_row(f"PP-LiteSeg {name}", work, len(dataset))


def speed_on_many_sizes(folder):
    """Few of these images have one shape, so this is the gain from `exact`."""
    folder = folder / "many"
    folder.mkdir()
    path = segmentation.write_project(folder)
    segmentation.write_pairs(folder, "val", np.random.default_rng(0).integers(32, 97, (400, 2)).tolist())
    model, dataset = models.PPLiteSeg(2, models.backbones.STDC1()), segmentation.build(path)[1].val_dataset

    def work():
        return paddleseg.core.evaluate(model, dataset, print_detail=False)

    return speed_row("PP-LiteSeg on 400 synthetic images of 32 to 96 pixels a side", work, len(dataset))


def detection_speeds(folder):
    stride = {"PadBatch": {"pad_to_stride": 32}}
    for name, size, keep_ratio in (
        ("at 384/640, aspect kept", [384, 640], True),
        ("at 640 x 640", [640, 640], False),
        ("at 192 x 192", [192, 192], False),
    ):
        reader = detection.reader({"Resize": {"target_size": size, "keep_ratio": keep_ratio}}, 1, stride)
        config = detection.load(detection.write_project(folder, EvalReader=reader, **PP_YOLOE_S))
        vars(config["EvalDataset"]).update(
            dataset_dir=str(DATA / "coco"), image_dir="images", anno_path="instances.json"
        )
        trainer = under(None, partial(Trainer, config, mode="eval"))
        yield speed_row(f"PP-YOLOE-s {name}", trainer.evaluate, len(trainer.dataset))


def segmentation_scores(folder):
    path = segmentation.write_project(folder, iters=60)
    model, dataset = under(None, partial(segmentation.train, path)), segmentation.build(path)[1].val_dataset
    alone, batched = (
        under(size, lambda: paddleseg.core.evaluate(model, dataset)[0]) for size in (None, BATCH)
    )
    return "PaddleSeg, mIoU", alone, batched, under(None, partial(segmentation.padded_miou, model, dataset))


def detection_scores(folder):
    weights = under(None, partial(detection.train, detection.write_project(folder, epoch=40)))

    def average_precision(readers_batch_size):
        reader = detection.reader(
            detection.KEEP_RATIO, readers_batch_size, {"PadBatch": {"pad_to_stride": 8}}
        )
        return detection.evaluate(detection.write_project(folder, EvalReader=reader), weights)[0]

    cases = ((None, 1), (BATCH, 1), (None, BATCH))
    return "PaddleDetection, AP", *(under(size, partial(average_precision, own)) for size, own in cases)


def run(scale):
    logging.disable()
    paddle.seed(0)
    np.random.seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scores = [segmentation_scores(folder), detection_scores(folder)]
        speeds = [*segmentation_speeds(folder), speed_on_many_sizes(folder), *detection_speeds(folder)]
    score_rows = [(name, *(f"{score:.4f}" for score in rest)) for name, *rest in scores]
    return f"""
## Evaluation in PaddleSeg and PaddleDetection

Each toolkit's own evaluation, in Paddle {paddle.__version__}. The scores are those of two small models, trained
on synthetic images of mixed sizes:

{table(["Score", "Batch size 1", f"`--eval-batch-size {BATCH}`", f"Padded batches of {BATCH}"], score_rows)}

Images a second from file to score, with untrained weights. The images are 50 of COCO's, unless others are named:

{table(["Model", "Batch size 1", f"`--eval-batch-size {BATCH}`", "Ratio"], speeds)}
"""


if __name__ == "__main__":
    main(run)
