"""`anybatch.tensorflow.batch` against `padded_batch`, on images of real COCO sizes."""

import numpy as np
import tensorflow as tf

import anybatch as ab
from anybatch.geometry import resized_size
from benchmarks._harness import interleave, main, shape_table, table

BATCH_SIZE = 8
HELD, REPEATS = 256, 6
FILLS = {"image": np.uint8(0), "boxes": np.float32(0), "classes": np.int32(-1)}


def detection(rows: np.ndarray, channels: int = 3) -> tf.data.Dataset:
    """One sample for each height, width and number of objects."""
    return tf.data.Dataset.from_tensor_slices(rows).map(
        lambda row: {
            "image": tf.fill((row[0], row[1], channels), np.uint8(7)),
            "boxes": tf.ones((row[2], 4)),
            "classes": tf.ones((row[2],), tf.int32),
        }
    )


def pipelines(samples: tf.data.Dataset, sizes: dict) -> dict:
    def ours(mask: str | None = None, **options) -> tf.data.Dataset:
        layouts = {"image": ab.Pad(axes=(0, 1), fill=0, mask=mask), "classes": ab.Pad(fill=-1)}
        return ab.tensorflow.batch(samples, BATCH_SIZE, layouts=layouts, with_sizes=True, **options)

    static = {"bucket_by": "image", "max_shapes": 8, "sizes": sizes}
    return {
        "`padded_batch`": samples.padded_batch(BATCH_SIZE, padding_values=FILLS),
        "anybatch, in order": ours(),
        "anybatch, `bucket_by`": ours(bucket_by="image"),
        "anybatch, 8 static shapes": ours(**static),
        "anybatch, 8 static shapes and a mask": ours("mask", **static),
    }


def drain(dataset: tf.data.Dataset) -> None:
    for _ in dataset:
        pass


def measure(rows: np.ndarray, timed: int, rounds: int) -> list:
    """Padding over all rows, from images with no channels, and time over the first few, held in memory."""
    sizes = {"image": rows[:, :2], "boxes": rows[:, 2], "classes": rows[:, 2]}
    samples = detection(rows[:timed]).cache()
    drain(samples)
    work = pipelines(samples.repeat(REPEATS), sizes)
    seconds = interleave({name: lambda one=one: drain(one) for name, one in work.items()}, rounds=rounds)
    lines = []
    for name, dataset in list(pipelines(detection(rows, channels=0), sizes).items()):
        shapes = dataset.map(lambda batch, *sizes: tf.shape(batch["image"], tf.int64)[:3]).batch(len(rows))
        shapes = shapes.get_single_element().numpy()
        padding = 1 - rows[:, :2].prod(axis=1).sum() / shapes.prod(axis=1).sum()
        ratio = seconds[name] / seconds["`padded_batch`"]
        each = seconds[name] / timed / REPEATS * 1e6
        lines.append([name, f"{each:.0f}", f"{ratio:.2f}", f"{padding:.1%}", len(np.unique(shapes, axis=0))])
    return lines


def run(scale: int) -> str:
    coco = shape_table("coco_val2017")
    rows = np.random.default_rng(0).permutation(np.c_[coco["height"], coco["width"], coco["objects"]])
    resized = np.c_[resized_size(rows[:, :2], short=600, long=1024), rows[:, 2]]
    header = ["Pipeline", "Microseconds a sample", "Time / `padded_batch`", "Padding", "Image shapes"]
    parts = [
        f"## tf.data\n\nuint8 images with boxes and classes, cached in memory, in batches of {BATCH_SIZE}. anybatch "
        f"also returns sizes. Times are for a pass of {HELD * scale * REPEATS:,} samples, from its start. "
        f"Padding is over all {len(rows):,} COCO val2017 sizes and counts filler rows. "
        "Page faults on fresh batch buffers can double the time of a pass, in any of these pipelines. "
        f"TensorFlow {tf.__version__}."
    ]
    for title, chosen in ("Original sizes", rows), ("Resized to 600/1024", resized):
        parts.append(f"### {title}\n\n{table(header, measure(chosen, HELD * scale, 9))}")
    return "\n\n".join(parts)


if __name__ == "__main__":
    main(run)
