"""What `Resize` costs over the bare resize of the library that it calls."""

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from anybatch.geometry import Resize, resized_size
from benchmarks._harness import DATA, interleave, main, table

LIMITS = {"short": 600, "long": 1024}
BARE, ANNOTATED = Resize(**LIMITS), Resize(**LIMITS, boxes="boxes", record="geometry")
BOXES = np.random.default_rng(0).uniform(0, 200, (7, 4)).astype(np.float32)


def row(name: str, work: dict, count: int) -> list:
    seconds = interleave(work, rounds=41)
    bare = seconds.pop("bare")
    return [name, f"{1e3 * bare / count:.2f}", *(f"{each / bare:.2f}" for each in seconds.values())]


def eager(name: str, images: list, sizes: list, bare, boxes) -> list:
    """The bare call is given its size for free. Each result is dropped before the next is made."""

    def each(resize):
        return lambda: all(resize(image, size) is not None for image, size in zip(images, sizes))

    work = {
        "bare": each(bare),
        "image": each(lambda image, _: BARE({"image": image})),
        "annotated": each(lambda image, _: ANNOTATED({"image": image, "boxes": boxes})),
    }
    return row(name, work, len(images))


def graph(name: str, arrays: list) -> list:
    import tensorflow as tf

    def bare(sample: dict) -> dict:
        size, image = tf.shape(sample["image"]), sample["image"]
        target = tf.where(size[0] < size[1], [600, 1024], [1024, 600])
        return {
            **sample,
            "image": tf.cast(tf.image.resize(image, target, preserve_aspect_ratio=True), image.dtype),
        }

    signature = {"image": tf.TensorSpec((None, None, 3), arrays[0].dtype), "boxes": tf.TensorSpec((None, 4))}
    samples = tf.data.Dataset.from_generator(
        lambda: ({"image": array, "boxes": BOXES} for array in arrays), output_signature=signature
    ).cache()

    def drain(resize):
        dataset = samples.map(resize)
        return tf.function(
            lambda: dataset.reduce(0, lambda total, out: total + tf.size(out["image"])), autograph=False
        )

    return row(name, {"bare": drain(bare), "image": drain(BARE), "annotated": drain(ANNOTATED)}, len(arrays))


def run(scale: int) -> str:
    torch.set_num_threads(1)
    pictures = [
        Image.open(path).convert("RGB") for path in sorted((DATA / "coco" / "images").iterdir())[:25]
    ] * scale
    sizes = [resized_size(picture.size[::-1], **LIMITS) for picture in pictures]
    arrays = [np.array(picture) for picture in pictures]
    tensors = [torch.from_numpy(array).permute(2, 0, 1) for array in arrays]
    boxes = torch.from_numpy(BOXES)

    def pillow(picture, size):
        return picture.resize(size[::-1], Image.Resampling.BILINEAR)

    rows = [
        eager("Pillow", pictures, sizes, pillow, BOXES),
        eager(
            "NumPy uint8, through Pillow",
            arrays,
            sizes,
            lambda a, s: np.array(pillow(Image.fromarray(a), s)),
            BOXES,
        ),
        eager("torchvision uint8, as decoded", tensors, sizes, functional.resize, boxes),
        eager(
            "torchvision uint8, planar", [t.contiguous() for t in tensors], sizes, functional.resize, boxes
        ),
        eager(
            "torchvision float32", [t.contiguous() / 255 for t in tensors], sizes, functional.resize, boxes
        ),
        graph("`tf.data` uint8", arrays),
        graph("`tf.data` float32", [array.astype(np.float32) for array in arrays]),
    ]
    header = ["Library", "Bare resize (ms)", "`Resize`, image alone", "With boxes and record"]
    return f"""## Resizing

{len(pictures)} COCO photographs resized to 600/1024. The last two columns are the time of `Resize` over that
of the library's own bilinear resize to the same size and dtype.

{table(header, rows)}"""


if __name__ == "__main__":
    main(run)
