"""Batch images in tf.data after a resize that keeps their aspect ratio.

Run it with `python examples/tensorflow_aspect_resize.py`. It needs TensorFlow and downloads nothing.
"""

import numpy as np
import tensorflow as tf

import anybatch as ab
from anybatch.geometry import Resize, renormalize, restore

SIZES = [(400, 500), (500, 333), (480, 640), (640, 427), (375, 500), (500, 375), (427, 640), (612, 612)]
BOXES = np.array([[0.1, 0.2, 0.5, 0.9], [0.0, 0.0, 1.0, 1.0], [0.4, 0.3, 0.8, 0.6]], np.float32)


def decode(index, size):
    """Stands in for a TFRecord parser: an image, and up to three boxes as normalised yxyx."""
    count = index % 4
    return {
        "id": index,
        "image": tf.ones((size[0], size[1], 3), tf.uint8),
        "boxes": tf.constant(BOXES)[:count],
        "classes": tf.range(count),
    }


def onto_canvas(batch):
    """Boxes as fractions of the padded batch, which is what a detector is trained on."""
    canvas = tf.shape(batch["image"])[1:3]
    return {**batch, **renormalize(batch["geometry"], canvas=canvas, boxes=batch["boxes"])}


def main():
    resize = Resize(
        short=600, long=1024, boxes="boxes", box_format="yxyx", normalized=True, record="geometry"
    )
    samples = tf.data.Dataset.from_tensor_slices(SIZES).enumerate().map(decode).map(resize)
    try:
        next(iter(samples.map(lambda sample: sample["image"]).batch(2)))
    except tf.errors.InvalidArgumentError as error:
        print("Dataset.batch fails:", error.message.rpartition("}} ")[2])

    batches = ab.tensorflow.batch(
        samples,
        batch_size=2,
        bucket_by="image",
        layouts={
            "image": ab.Pad(axes=(0, 1), fill=0, mask="pixel_mask"),
            "boxes": ab.Pad(axes=0, mask="box_mask"),
            "classes": ab.Pad(fill=-1),
        },
    ).map(onto_canvas)

    real = total = boxes = error = 0
    for batch in batches:
        print("anybatch gives", batch["image"].shape, "for images", batch["id"].numpy().tolist())
        real, total = real + batch["pixel_mask"].numpy().sum(), total + batch["pixel_mask"].numpy().size
        # A perfect detector would return these boxes. They go back to each image's own pixels.
        found = restore(batch["geometry"], boxes=batch["boxes"], canvas=batch["image"].shape[1:3])["boxes"]
        for index, own, present in zip(batch["id"].numpy(), found.numpy(), batch["box_mask"].numpy()):
            truth = BOXES[: index % 4] * np.tile(SIZES[index], 2)
            boxes, error = boxes + present.sum(), max(error, np.abs(own[present] - truth).max(initial=0))
    print(
        f"Real pixels: {real / total:.0%}, against {real / len(SIZES) / 1024**2:.0%} on a 1024 x 1024 canvas"
    )
    print(f"{boxes} boxes restored to within {error:.2f} pixels")


if __name__ == "__main__":
    main()
