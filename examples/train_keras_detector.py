"""Train and evaluate a small Keras detector on COCO-format data, in batches and without distortion.

    python examples/train_keras_detector.py path/to/images path/to/instances.json

Each cell of a stride-32 grid predicts whether a box is centred in it, that box's size, and its class.
Evaluation runs padded batches through `exact`, so its AP is that of batch size 1.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import anybatch as ab
from anybatch.geometry import Resize, from_coco, restore

STRIDE = 32
RESIZE = Resize(short=600, long=1024, boxes="boxes", box_format="cxcywh", record="geometry")
LAYOUTS = {
    "image": ab.Pad(fill=0, axes=(0, 1), multiple_of=STRIDE, mask="real"),
    "boxes": ab.Pad(axes=0),
    "labels": ab.Pad(fill=-1),
}


def samples(folder, truth):
    def annotations():
        for image in truth.imgs.values():
            objects = [item for item in truth.imgToAnns[image["id"]] if not item.get("iscrowd")]
            arrays = from_coco(objects, box_format="cxcywh")
            yield image["id"], str(Path(folder, image["file_name"])), arrays["boxes"], arrays["labels"]

    def decode(image_id, file, boxes, labels):
        image = tf.io.decode_image(tf.io.read_file(file), channels=3, expand_animations=False)
        return {"id": image_id, "image": image, "boxes": boxes, "labels": labels}

    kinds = ((), tf.int64), ((), tf.string), ((None, 4), tf.float32), ((None,), tf.int64)
    listed = tf.data.Dataset.from_generator(
        annotations, output_signature=tuple(tf.TensorSpec(*k) for k in kinds)
    )
    return listed.shuffle(len(truth.imgs), seed=0).map(decode).map(RESIZE)


def evaluation_batches(dataset, batch_size):
    return ab.tensorflow.batch(dataset, batch_size, layouts=LAYOUTS, bucket_by="image", with_sizes=True)


def exact_predictor(model):
    """A function of padded images and their sizes, which gives each image the outputs that it gets alone."""
    fast = ab.tensorflow.exact(model)

    @tf.function(reduce_retracing=True)
    def predict(images, sizes):
        # Alone too, an image is padded with zeros to a multiple of the stride. The model is to see that much.
        multiples = tf.constant([STRIDE, STRIDE, 1], sizes.dtype)
        return fast(images, -(-sizes // multiples) * multiples, training=False)

    return predict


def with_targets(batch):
    """For each cell: whether it is real, whether it holds a centre, the box there, and its label."""
    real = tf.cast(batch["real"][:, ::STRIDE, ::STRIDE, None], tf.float32)
    present = tf.where(batch["labels"] >= 0)
    boxes = tf.gather_nd(batch["boxes"], present) / STRIDE
    labels = tf.cast(tf.gather_nd(batch["labels"], present), tf.float32)[:, None]
    grid = tf.shape(real, tf.int64)[:3]
    cells = tf.clip_by_value(tf.cast(boxes[:, 1::-1], tf.int64), 0, grid[1:] - 1)
    offsets, sizes = boxes[:, :2] % 1, tf.math.log(boxes[:, 2:] + 1e-3)
    objects = tf.tensor_scatter_nd_update(
        tf.zeros(tf.concat([grid, [6]], 0)),
        tf.concat([present[:, :1], cells], 1),
        tf.concat([tf.ones_like(labels), offsets, sizes, labels], 1),
    )
    return batch["image"], tf.concat([real, objects], -1)


def detection_loss(targets, outputs):
    real, centre, labels = targets[..., 0], targets[..., 1], tf.cast(targets[..., 6], tf.int32)
    found = tf.nn.sigmoid_cross_entropy_with_logits(centre, outputs[..., 0])
    box = tf.reduce_sum(tf.abs(targets[..., 2:6] - outputs[..., 1:5]), -1)
    kind = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs[..., 5:])
    return tf.reduce_sum(real * found + centre * (box + kind)) / tf.maximum(tf.reduce_sum(centre), 1)


def small_detector(classes):
    return keras.Sequential(
        [
            keras.Input((None, None, 3)),
            keras.layers.Rescaling(1 / 127.5, offset=-1),
            keras.layers.Conv2D(16, 8, strides=8, activation="relu"),
            keras.layers.Conv2D(32, 4, strides=4, activation="relu"),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(5 + classes, 1, bias_initializer=keras.initializers.Constant(-1)),
        ]
    )


def detect(predict, batches):
    """The best boxes of each image in its own pixels, as COCO results."""
    results = []
    for batch, sizes in batches:
        outputs = predict(batch["image"], sizes["image"]).numpy()
        rows, columns = np.indices(outputs.shape[1:3])
        centres = outputs[..., 1:3] + np.stack([columns, rows], -1)
        boxes = STRIDE * np.concatenate([centres, np.exp(outputs[..., 3:5])], -1)
        boxes = restore(batch["geometry"], boxes=boxes, to_format="xywh", clip=True)["boxes"]
        real = batch["real"].numpy()[:, ::STRIDE, ::STRIDE]
        for image_id, own, output, keep in zip(batch["id"].numpy().tolist(), boxes, outputs, real):
            own, scores, labels = own[keep], output[keep][:, 0], output[keep][:, 5:].argmax(1)
            for at in scores.argsort()[-20:]:
                found = {"bbox": own[at].tolist(), "category_id": int(labels[at]), "score": float(scores[at])}
                results.append({"image_id": image_id, **found})
    return results


def average_precision(results, truth):
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.params.imgIds = sorted({result["image_id"] for result in results})
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images")
    parser.add_argument("annotations")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="in each epoch")
    parser.add_argument("--eval-batch-size", type=int, default=8)
    parser.add_argument("--eval-batches", type=int, default=-1, help="by default, all")
    options = parser.parse_args(arguments)

    keras.utils.set_random_seed(0)
    truth = COCO(options.annotations)
    dataset = samples(options.images, truth)
    batches = ab.tensorflow.batch(dataset, options.batch_size, layouts=LAYOUTS, bucket_by="image")
    model = small_detector(max(truth.cats) + 1)
    model.compile(keras.optimizers.Adam(3e-3), detection_loss, jit_compile=False)
    training = batches.map(with_targets).repeat()
    model.fit(training, epochs=options.epochs, steps_per_epoch=options.steps, shuffle=False, verbose=2)
    evaluated = evaluation_batches(dataset, options.eval_batch_size).take(options.eval_batches)
    average_precision(detect(exact_predictor(model), evaluated), truth)


if __name__ == "__main__":
    main()
