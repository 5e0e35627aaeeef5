"""Paddle's loader with anybatch's collator, and anybatch's loader, against PaddleDetection's PadBatch + PadGT."""

import time
from functools import partial

import numpy as np
import paddle
from ppdet.data.reader import BatchCompose

import anybatch as ab
from benchmarks._harness import interleave, main, shape_table, table

LAYOUTS = {
    "image": ab.Pad(axes=(1, 2), multiple_of=32),
    "gt_bbox": ab.Pad(axes=0, mask="pad_gt_mask"),
    "gt_class": ab.Pad(fill=0),
    "is_crowd": ab.Pad(fill=0),
}
BATCH = 8


class Detections(paddle.io.Dataset):
    """Decoded samples with COCO's sizes and box counts, so that only batching and transport are timed."""

    def __init__(self, count, shrink):
        coco = shape_table("coco_val2017")
        # Paddle's shared memory fails on a batch with no box, so PadGT could not finish with empty images.
        rows = np.random.default_rng(0).choice(np.flatnonzero(coco["objects"]), count)
        self.rows = [
            (coco["height"][r] // shrink, coco["width"][r] // shrink, coco["objects"][r]) for r in rows
        ]
        self.pixels = np.ones(3 * 640 * 640, "float32")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        height, width, boxes = self.rows[index]
        return {
            "image": self.pixels[: 3 * height * width].reshape(3, height, width),
            "gt_bbox": np.ones((boxes, 4), "float32"),
            "gt_class": np.ones((boxes, 1), "int32"),
            "is_crowd": np.zeros((boxes, 1), "int32"),
            "im_id": np.array([index]),
            "im_shape": np.array([height, width], "float32"),
            "scale_factor": np.ones(2, "float32"),
        }


class Broken(Detections):
    def __getitem__(self, index):
        raise OSError(time.monotonic())


def drain(loader):
    """Seconds up to the last batch. Paddle's own iterator often sleeps a second after it, which is left out."""
    start = time.perf_counter()
    for _ in loader:
        end = time.perf_counter()
    return end - start


def copy_once(dataset):
    out = np.ones((BATCH, dataset.pixels.size), "float32")
    start = time.perf_counter()
    for index in range(len(dataset)):
        image = dataset[index]["image"]
        out[index % BATCH, : image.size] = image.reshape(-1)
    return time.perf_counter() - start


def compare(dataset, workers):
    options = {"batch_size": BATCH, "num_workers": workers}
    theirs = BatchCompose([{"PadBatch": {"pad_to_stride": 32}}, {"PadGT": {}}])
    work = {
        "theirs": partial(drain, paddle.io.DataLoader(dataset, collate_fn=theirs, **options)),
        "collator": partial(drain, paddle.io.DataLoader(dataset, collate_fn=ab.Collate(LAYOUTS), **options)),
        "loader": partial(drain, ab.paddle.DataLoader(dataset, layouts=LAYOUTS, **options)),
        "copy": partial(copy_once, dataset),
    }
    seconds = {name: [] for name in work}
    interleave({name: lambda name=name: seconds[name].append(work[name]()) for name in work}, rounds=4)
    rate = {name: len(dataset) / np.median(times[1:]) for name, times in seconds.items()}
    ours = [f"{rate[name]:,.0f} ({rate[name] / rate['theirs']:.2f}x)" for name in ("collator", "loader")]
    return [workers, f"{rate['theirs']:,.0f}", *ours, f"{rate['copy']:,.0f}"]


def error_delay(workers):
    """Milliseconds from a dataset raising to the loop receiving the error."""
    try:
        next(iter(ab.paddle.DataLoader(Broken(8, 1), num_workers=workers, probe=0)))
    except OSError as error:
        return 1000 * (time.monotonic() - error.args[0])
    raise AssertionError("the error did not arrive")


def run(scale):
    cases = [
        ("COCO sizes", Detections(160 * scale, 1)),
        ("an eighth of each side", Detections(640 * scale, 8)),
    ]
    rows = [[name, *compare(dataset, workers)] for name, dataset in cases for workers in (0, 2)]
    header = [
        "Images",
        "Workers",
        "PadBatch + PadGT",
        "`ab.Collate`",
        "`ab.paddle.DataLoader`",
        "One plain copy",
    ]
    return (
        "## Paddle loader\n\n"
        f"Samples a second, for float32 images with COCO's box counts in batches of {BATCH}, padded to multiples of "
        "32, on the CPU. The first two columns of figures use `paddle.io.DataLoader` with shared memory. "
        "Starting the workers is included.\n\n"
        f"{table(header, rows)}\n\n"
        f"An error in the dataset reaches the loop after {error_delay(0):.0f} ms without workers, and after "
        f"{error_delay(2):.0f} ms with two."
    )


if __name__ == "__main__":
    main(run)
